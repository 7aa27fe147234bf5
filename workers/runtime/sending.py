"""From the host to a device, without waiting for it."""

from typing import Any

import numpy as np
import torch


def send(values: Any, device: torch.device) -> torch.Tensor:
    """A copy from unpinned memory would wait for all queued kernels."""
    tensor = torch.tensor(values) if isinstance(values, np.ndarray) else torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
