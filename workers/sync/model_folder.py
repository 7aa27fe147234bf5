"""A replica without a trainer reads its weights from a model folder, and is verified against that folder."""

from collections.abc import Iterator

import torch
from safetensors import safe_open

from paceline.protocol.messages import Checksum, FolderWeights
from paceline.workers.sync.buckets import BucketPlan, Slot
from paceline.workers.sync.checksums import whole_checksums


class FolderInlet:
    """It fills the buckets that a trainer would send, so the engine loads both kinds in one way."""

    def __init__(self, weights: FolderWeights, plan: BucketPlan, device: torch.device) -> None:
        self._weights, self._plan = weights, plan
        self._buffer = torch.empty(max(plan.sizes), dtype=torch.uint8, device=device)

    def incoming(self) -> Iterator[torch.Tensor]:
        """Each bucket is valid until the next is asked for."""
        for slots, size in zip(self._plan.slots, self._plan.sizes, strict=True):
            for slot in slots:
                slot.view(self._buffer).copy_(_read(self._weights, slot))
            yield self._buffer[:size]


def folder_checksums(weights: FolderWeights, plan: BucketPlan) -> dict[str, Checksum]:
    """The files are read anew, so a fault on the way into the engine cannot hide on both sides."""
    sums: dict[str, Checksum] = {}
    for slots in plan.slots:
        sums |= whole_checksums({slot.name: _read(weights, slot) for slot in slots}, plan.dtype)
    return sums


def _read(weights: FolderWeights, slot: Slot) -> torch.Tensor:
    # A file larger than the host's memory cannot be mapped.
    with safe_open(weights.files[slot.name], "pt", backend="pread") as file:
        return file.get_tensor(slot.name).to(slot.dtype)
