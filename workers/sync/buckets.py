"""Where each tensor lies in the flat buckets of bytes that carry it. Both ends derive this from the link."""

import math
from typing import NamedTuple

import torch

from paceline.protocol.messages import UpdateGroupSetup

_ALIGNMENT = 128  # bytes; aligned tensors copy at full speed


class Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int

    def view(self, bucket: torch.Tensor) -> torch.Tensor:
        size = math.prod(self.shape) * self.dtype.itemsize
        return bucket[self.start : self.start + size].view(self.dtype).view(self.shape)


class BucketPlan:
    def __init__(self, link: UpdateGroupSetup) -> None:
        self.dtype: torch.dtype = getattr(torch, link.precision)  # of all that do not keep float32
        self.slots: list[list[Slot]] = []
        self.sizes: list[int] = []
        self._views: dict[tuple[int, int], list[torch.Tensor]] = {}
        dtypes = [torch.float32 if tensor.keeps_float32 else self.dtype for tensor in link.tensors]
        sizes = [_padded(tensor.shape, dtype) for tensor, dtype in zip(link.tensors, dtypes, strict=True)]
        capacity = max(link.bucket_bytes, *sizes)
        for tensor, dtype, size in zip(link.tensors, dtypes, sizes, strict=True):
            if not self.sizes or self.sizes[-1] + size > capacity:
                self.slots.append([])
                self.sizes.append(0)
            self.slots[-1].append(Slot(tensor.name, tensor.shape, dtype, self.sizes[-1]))
            self.sizes[-1] += size

    def new_buffers(self, device: torch.device) -> torch.Tensor:
        """[2, capacity]: one is filled or read while the other is in transit."""
        return torch.empty(2, max(self.sizes), dtype=torch.uint8, device=device)

    def views(self, index: int, bucket: torch.Tensor) -> list[torch.Tensor]:
        """One per slot of that bucket. They are kept, since making a view takes longer than filling it."""
        key = index, bucket.data_ptr()
        if key not in self._views:
            self._views[key] = [slot.view(bucket) for slot in self.slots[index]]
        return self._views[key]


def _padded(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
