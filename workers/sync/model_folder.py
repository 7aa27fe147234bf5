"""A replica without a trainer reads its weights from a model folder, and is verified against that folder."""

from collections.abc import Iterator

import torch

from paceline.protocol.config.engines import Precision
from paceline.protocol.messages import Checksum, FolderWeights, ModelSource, TensorSpec
from paceline.workers.hf.config import read_config
from paceline.workers.hf.files import model_folder
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.stored_tensors import TensorReader, file_tensors, stored_tensors
from paceline.workers.sync.buckets import BucketPlan
from paceline.workers.sync.checksums import whole_checksums

_BUCKET_BYTES = 2**27


class FolderReceiver:
    """It fills the buckets that a trainer would send, so the engine loads both kinds in one way."""

    def __init__(self, weights: FolderWeights, plan: BucketPlan, device: torch.device) -> None:
        self._weights, self._plan = weights, plan
        self._buffer = torch.empty(max(plan.sizes), dtype=torch.uint8, device=device)

    def incoming(self) -> Iterator[torch.Tensor]:
        """Each bucket is valid until the next is asked for."""
        for slots, size, tensors in zip(
            self._plan.slots, self._plan.sizes, _buckets(self._weights, self._plan), strict=True
        ):
            for slot in slots:
                slot.view(self._buffer).copy_(tensors[slot.name])
            yield self._buffer[:size]


def describe_folder(
    model: ModelSource, precision: Precision, probe_ids: list[int]
) -> tuple[FolderWeights, dict[str, Checksum]]:
    """The checksums come from a read of their own, so a fault on the way into the engine cannot hide."""
    folder = model_folder(model)
    config = read_config(model, folder)
    stored, shape = stored_tensors(folder, config), ModelShape.of(config)
    weights = FolderWeights(
        tensors=[TensorSpec(name=s.name, shape=s.shape, keeps_float32=s.keeps_float32) for s in stored],
        folder=folder,
        precision=precision,
        bucket_bytes=_BUCKET_BYTES,
        probe_ids=probe_ids,
    )
    plan, sums = BucketPlan(weights), dict[str, Checksum]()
    for tensors in _buckets(weights, plan):
        sums |= whole_checksums(tensors, plan.dtype)
    if shape.tied:  # It is stored once, but the engine must show it in both places.
        sums[shape.head] = sums[next(each.name for each in stored if each.tensor == shape.embedding)]
    return weights, sums


def _buckets(weights: FolderWeights, plan: BucketPlan) -> Iterator[dict[str, torch.Tensor]]:
    held, reader = file_tensors(weights.folder), TensorReader()
    for slots in plan.slots:
        yield {slot.name: reader.read(held[slot.name]).to(slot.dtype) for slot in slots}
