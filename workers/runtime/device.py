"""These helpers copy to a device and wait for it, on a GPU or the CPU alike."""

from typing import Any

import numpy as np
import torch

from paceline.workers.runtime.hardware import is_failed_host_allocation


def to_device(values: Any, device: torch.device) -> torch.Tensor:
    """A copy from unpinned memory would wait for all queued kernels."""
    tensor = torch.tensor(values) if isinstance(values, np.ndarray) else torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or is_failed_host_allocation(error)
