"""Tensors travel in flat buckets of bytes. Both ends derive the same plan from the list of tensors."""

import math
from typing import NamedTuple

import torch

from paceline.protocol.messages import WeightManifest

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
    def __init__(self, manifest: WeightManifest) -> None:
        self.dtype: torch.dtype = getattr(torch, manifest.precision)  # of all that do not keep float32
        self.slots: list[list[Slot]] = []
        self.sizes: list[int] = []
        self._views: dict[tuple[int, int], list[torch.Tensor]] = {}
        dtypes = [torch.float32 if tensor.keeps_float32 else self.dtype for tensor in manifest.tensors]
        sizes = [_padded(tensor.shape, dtype) for tensor, dtype in zip(manifest.tensors, dtypes, strict=True)]
        capacity = max(manifest.bucket_bytes, *sizes)
        for tensor, dtype, size in zip(manifest.tensors, dtypes, sizes, strict=True):
            if not self.sizes or self.sizes[-1] + size > capacity:
                self.slots.append([])
                self.sizes.append(0)
            self.slots[-1].append(Slot(tensor.name, tensor.shape, dtype, self.sizes[-1]))
            self.sizes[-1] += size

    def new_buffers(self, device: torch.device) -> torch.Tensor:
        """Returns two buffers, so that one is filled or read while the other is in transit."""
        return torch.empty(2, max(self.sizes), dtype=torch.uint8, device=device)

    def views(self, index: int, bucket: torch.Tensor) -> list[torch.Tensor]:
        """Returns one view per slot. They are cached, since making a view takes longer than filling it."""
        key = index, bucket.data_ptr()
        if key not in self._views:
            self._views[key] = [slot.view(bucket) for slot in self.slots[index]]
        return self._views[key]


def _padded(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
