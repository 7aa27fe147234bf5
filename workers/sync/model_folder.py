"""A replica without a trainer reads its weights from a model folder, and is verified against that folder."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from paceline.protocol.config.engines import Precision
from paceline.protocol.messages import Checksum, FolderWeights, ModelSource, TensorSpec
from paceline.workers.hf.config import read_config
from paceline.workers.hf.files import model_folder
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.stored_tensors import Stored, TensorReader, file_tensors, stored_tensors
from paceline.workers.sync.buckets import BucketPlan, Slot
from paceline.workers.sync.checksums import whole_checksums

_BUCKET_BYTES = 2**27


class FolderReceiver:
    """It fills the buckets that a trainer would send, so the engine loads both kinds in one way."""

    def __init__(self, weights: FolderWeights, plan: BucketPlan, device: torch.device) -> None:
        self._weights, self._plan = weights, plan
        self._buffer = torch.empty(max(plan.sizes), dtype=torch.uint8, device=device)

    def incoming(self) -> Iterator[torch.Tensor]:
        """Each bucket is valid until the next is asked for."""
        held, reader = file_tensors(self._weights.folder), TensorReader()
        for slots, size in zip(self._plan.slots, self._plan.sizes, strict=True):
            tensors = _read(reader, held, slots)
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
    plan, held = BucketPlan(weights), file_tensors(folder)

    def checksums_of(slots: Sequence[Slot]) -> dict[str, Checksum]:
        return whole_checksums(_read(TensorReader(), held, slots), plan.dtype)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:  # One alone sums only 2 GB a second.
        sums = {name: each for part in threads.map(checksums_of, plan.slots) for name, each in part.items()}
    if shape.tied:  # It is stored once, but the engine must show it in both places.
        sums[shape.head] = sums[next(each.name for each in stored if each.tensor == shape.embedding)]
    return weights, sums


def _read(reader: TensorReader, held: Mapping[str, Stored], slots: Sequence[Slot]) -> dict[str, torch.Tensor]:
    return {slot.name: reader.read(held[slot.name]).to(slot.dtype) for slot in slots}
