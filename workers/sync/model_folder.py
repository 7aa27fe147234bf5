"""A replica without a trainer reads its weights from a model folder, and is verified against that folder."""

from collections.abc import Iterator

import torch
from safetensors import safe_open

from paceline.protocol.config.job import Precision
from paceline.protocol.messages import Checksum, FolderWeights, ModelSource, TensorSpec
from paceline.workers.hf.files import model_folder
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.stored_tensors import stored_tensors
from paceline.workers.sync.buckets import BucketPlan, Slot
from paceline.workers.sync.checksums import whole_checksums

_BUCKET_BYTES = 2**27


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


def describe_folder(
    model: ModelSource, precision: Precision, probe_ids: list[int]
) -> tuple[FolderWeights, dict[str, Checksum]]:
    """The checksums come from a read of their own, so a fault on the way into the engine cannot hide."""
    from transformers import AutoConfig  # It is slow to import, and few users of this module need it.

    folder = model_folder(model)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    stored, shape = stored_tensors(folder, config), ModelShape.of(config)
    weights = FolderWeights(
        tensors=[TensorSpec(name=s.name, shape=s.shape, keeps_float32=s.keeps_float32) for s in stored],
        files={each.name: each.file for each in stored},
        precision=precision,
        bucket_bytes=_BUCKET_BYTES,
        probe_ids=probe_ids,
    )
    plan, sums = BucketPlan(weights), dict[str, Checksum]()
    for slots in plan.slots:
        sums |= whole_checksums({slot.name: _read(weights, slot) for slot in slots}, plan.dtype)
    if shape.tied:  # It is stored once, but the engine must show it in both places.
        sums[shape.head] = sums[next(each.name for each in stored if each.tensor == shape.embedding)]
    return weights, sums


def _read(weights: FolderWeights, slot: Slot) -> torch.Tensor:
    # A file larger than the host's memory cannot be mapped.
    with safe_open(weights.files[slot.name], "pt", backend="pread") as file:
        return file.get_tensor(slot.name).to(slot.dtype)
