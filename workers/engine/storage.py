"""Tensors to and from disk. Each rank reads and writes only its own shards."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from workers.model_files import weight_files

EXPORT_SHARD_BYTES = 4 * 2**30


@torch.no_grad()
def load_pretrained(parameters: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Fill `parameters` from a model's safetensors.

    torch's own reader takes every such file in the folder, also stale ones that the index does not name.
    """
    missing = set(parameters)
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in missing.intersection(file.keys()):
                local, region = _local_region(parameters[name])
                if local.numel():
                    local.copy_(file.get_slice(name)[region])
                missing.remove(name)
    if missing:
        raise ValueError(f"{folder} lacks {min(missing)}")


def save_state(state: Mapping[str, torch.Tensor], folder: Path) -> None:
    with _plain_errors():
        dcp.save(dict(state), checkpoint_id=folder)


def load_state(state: Mapping[str, torch.Tensor], folder: Path) -> None:
    """In place, from a checkpoint of any layout."""
    with _plain_errors():
        dcp.load(dict(state), checkpoint_id=folder)


def write_safetensors(weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """As transformers and vLLM load them, holding one file's worth at a time."""
    files: dict[str, str] = {}
    total = 0
    for number, tensors in enumerate(_in_shards(weights), 1):
        name = f"model-{number:05}.safetensors"
        save_file(tensors, folder / name, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
    if number == 1:
        (folder / name).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _in_shards(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        if tensors and size + tensor.nbytes > EXPORT_SHARD_BYTES:
            yield tensors
            tensors, size = {}, 0
        tensors[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield tensors


def _local_region(parameter: torch.Tensor) -> tuple[torch.Tensor, tuple[slice, ...]]:
    if not isinstance(parameter, DTensor):
        return parameter, (slice(None),)
    shape, offset = compute_local_shape_and_global_offset(
        parameter.shape, parameter.device_mesh, parameter.placements
    )
    return parameter.to_local(), tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch reports a failed save as a `BaseException`, which would take the actor down unexplained."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(f"{type(cause).__name__}: {cause}") from error
