"""A checkpoint's weights are read without a trainer: on the CPU, a few tensors at a time, from any layout."""

import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate, groupby, repeat
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import LoraSetup
from paceline.workers.engine.models.lora import merged_weight
from paceline.workers.engine.state.storage import load_stored, plain_errors
from paceline.workers.engine.state.weights import NamedTensors, load_starting_adapter
from paceline.workers.hf.lora_tensors import factor_names, peft_names, to_peft, trained_shapes
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.stored_tensors import Stored

_PREFIX = "weight/"
_READERS = 4  # One thread reads about 1 GB a second into new memory, which is slower than most disks.
_VALUES_AT_ONCE = 2**27  # A batch has at most this many values beyond its first tensor.


class SavedWeights:
    """It yields what the trainer's `Weights` did at that step.

    A checkpoint holds only what was trained. The rest comes from the base model, rounded to `computed_in`
    as the trainer held it.
    """

    def __init__(
        self,
        folder: Path,
        shape: ModelShape,
        stored: list[Stored],
        lora: LoraSetup | None,
        computed_in: torch.dtype,
    ) -> None:
        self._shape, self._lora, self._computed_in = shape, lora, computed_in
        # Every load would warn, and `catch_warnings` is not safe on several threads.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        self._folder, self._reader = folder, _Reader(folder)
        self._shapes = shape.shapes | (trained_shapes(shape, lora) if lora else {})
        self._parts = {name: list(parts) for name, parts in groupby(stored, lambda part: part.tensor)}
        keys = self._reader.read_metadata().state_dict_metadata
        self._trained = {key.removeprefix(_PREFIX) for key in keys if key.startswith(_PREFIX)}
        if unknown := self._trained.difference(self._shapes):
            raise BadInput(f"{folder} holds {min(unknown)}, which the model does not have")

    def merged(self, dtype: torch.dtype) -> NamedTensors:
        """Yields each stored tensor, with any adapter merged in."""
        with ThreadPoolExecutor(_READERS) as threads:
            for batch in self._batches():
                for name, tensor in zip(batch, threads.map(self._merged, batch, repeat(dtype)), strict=True):
                    yield from ((part.name, part.of(tensor)) for part in self._parts[name])

    def adapter(self) -> NamedTensors:
        """Yields the tensors of a PEFT adapter."""
        assert self._lora is not None
        for key, name in peft_names(self._shape, self._lora).items():
            yield key, to_peft(name, self._whole(name).float())

    def _batches(self) -> Iterator[list[str]]:
        """Yields the names of the tensors that are read side by side."""
        sizes = (math.prod(self._shapes[name]) for name in self._parts)
        ends = dict(zip(self._parts, accumulate(sizes), strict=True))
        return (list(names) for _, names in groupby(ends, lambda name: ends[name] // _VALUES_AT_ONCE))

    def _merged(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        wanted = torch.float32 if self._parts[name][0].keeps_float32 else dtype
        if self._lora and factor_names(name)[0] in self._trained:
            return merged_weight(name, self._whole, self._shape, self._lora, wanted)
        return self._whole(name, wanted).to(wanted)

    def _whole(self, name: str, trained_as: torch.dtype = torch.float32) -> torch.Tensor:
        if name in self._trained:
            state = {_PREFIX + name: torch.empty(self._shapes[name], dtype=trained_as)}
            with plain_errors(f"cannot read {self._folder}"):
                dcp.load(state, storage_reader=self._reader, no_dist=True)
            return state[_PREFIX + name]
        parts = self._parts[name]
        is_exact = parts[0].keeps_float32 or name in self._shape.buffers
        tensor = torch.empty(self._shapes[name], dtype=torch.float32 if is_exact else self._computed_in)
        load_stored({name: tensor}, parts)
        if self._lora and name in self._shape.buffers:  # PEFT saves a module's buffers too.
            load_starting_adapter({name: tensor}, self._shape, self._lora)
        return tensor


class _Reader(dcp.FileSystemReader):
    """Every load asks for the metadata, which lists each shard of each tensor."""

    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        return self._metadata

    @cached_property
    def _metadata(self) -> Any:
        return super().read_metadata()
