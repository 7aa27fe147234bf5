"""Where each tensor lies in the flat buckets that carry it. Both ends derive this from the link."""

import math
from typing import NamedTuple

import torch

from protocol.messages import SyncLink

_ALIGNMENT = 64  # elements; aligned tensors copy at full speed


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    start: int

    def view(self, bucket: torch.Tensor) -> torch.Tensor:
        return bucket[self.start : self.start + math.prod(self.shape)].view(self.shape)


class BucketPlan:
    def __init__(self, link: SyncLink) -> None:
        self.dtype: torch.dtype = getattr(torch, link.precision)
        self.slots: list[list[Slot]] = []
        self.sizes: list[int] = []  # elements
        largest = max(_padded(tensor.shape) for tensor in link.tensors)
        capacity = max(link.bucket_bytes // self.dtype.itemsize, largest)
        for tensor in link.tensors:
            if not self.sizes or self.sizes[-1] + _padded(tensor.shape) > capacity:
                self.slots.append([])
                self.sizes.append(0)
            self.slots[-1].append(Slot(tensor.name, tensor.shape, self.sizes[-1]))
            self.sizes[-1] += _padded(tensor.shape)

    def new_buffers(self, device: torch.device) -> torch.Tensor:
        """[2, capacity]: one is filled or read while the other is in transit."""
        return torch.empty(2, max(self.sizes), dtype=self.dtype, device=device)


def _padded(shape: tuple[int, ...]) -> int:
    return math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT
