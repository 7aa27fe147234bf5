"""Each rank reads and writes only its own shards of models and checkpoints."""

import errno
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from safetensors.torch import save_file

from paceline.workers.engine.parallel.shards import local, region
from paceline.workers.hf.stored_tensors import Stored, TensorReader
from paceline.workers.runtime.checkpoint_files import MOMENTS
from paceline.workers.runtime.flushing import flush_to_disk

EXPORT_SHARD_BYTES = 2**30  # One file is gathered in memory while the one before it is written.


@torch.no_grad()
def load_stored(
    tensors: Mapping[str, torch.Tensor], stored: Iterable[Stored], *, may_lack: bool = False
) -> None:
    """Fill this rank's shards of `tensors` from safetensors files, and read nothing else.

    torch's own readout takes every such file in the folder, also stale ones that the index does not name.
    """
    regions = {name: region(tensor) for name, tensor in tensors.items() if local(tensor).numel()}
    wanted = sorted((part for part in stored if part.tensor in regions), key=lambda part: part.file)
    reader = TensorReader()
    for part in wanted:
        if not may_lack or reader.holds(part):
            _read(reader, part, local(tensors[part.tensor]), regions[part.tensor])


def _read(reader: TensorReader, part: Stored, shard: torch.Tensor, where: tuple[slice, ...]) -> None:
    if part.expert is None:
        in_file = (where[0], where[2], where[1]) if part.is_transposed else where
        _fill(part.of(shard), reader.read(part, in_file))
        return
    experts, rows, _ = where
    first, last = max(rows.start, part.first_row), min(rows.stop, part.first_row + part.shape[0])
    if experts.start <= part.expert < experts.stop and first < last:
        values = reader.read(part, (slice(first - part.first_row, last - part.first_row),))
        _fill(shard[part.expert - experts.start, first - rows.start : last - rows.start], values)


def _fill(target: torch.Tensor, values: torch.Tensor) -> None:
    """torch would widen the values on the host, which is slow and doubles what goes to the GPU."""
    target.copy_(values.to(target.device) if values.itemsize < target.itemsize else values)


def save_state(state: Mapping[str, torch.Tensor], folder: Path, group: Any = None) -> None:
    with plain_errors(f"cannot write to {folder}"):
        dcp.save(dict(state), storage_writer=_Writer(folder), process_group=group)


def load_state(state: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Loads in place, from a checkpoint of any layout."""
    with plain_errors(f"cannot read {folder}"):
        dcp.load(dict(state), checkpoint_id=folder)


def saved_names(folder: Path) -> set[str]:
    return set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def write_safetensors(weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Writes the files that transformers and vLLM load. Each goes to the disk while the next is written."""
    files: dict[str, str] = {}
    flushes: list[Future[None]] = []
    total = 0
    with ThreadPoolExecutor(1) as flusher, ThreadPoolExecutor(1) as writer:

        def save(tensors: dict[str, torch.Tensor], path: Path) -> None:
            _save(tensors, path)
            flushes.append(flusher.submit(flush_to_disk, path))

        writing = writer.submit(lambda: None)
        for number, tensors in enumerate(_in_shards(weights), 1):
            name = f"model-{number:05}.safetensors"
            writing.result()
            writing = writer.submit(save, tensors, folder / name)
            files |= dict.fromkeys(tensors, name)
            total += sum(tensor.nbytes for tensor in tensors.values())
        writing.result()
    for flush in flushes:  # The system reports a failed write only once.
        flush.result()
    if number == 1:
        (folder / name).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_file(weights: Iterable[tuple[str, torch.Tensor]], path: Path) -> None:
    _save({name: _own_copy(tensor) for name, tensor in weights}, path)


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """safetensors makes a file that its owner alone can read, whatever the umask allows."""
    path.touch()
    usual = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write to {path}: {error}") from error
    with suppress(OSError):  # A mounted bucket may have no modes to set.
        path.chmod(usual)


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors refuses tensors that share memory, as experts and tied weights do."""
    return tensor.to("cpu", copy=True).contiguous()


def _in_shards(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in weights:
        if tensors and size + tensor.nbytes > EXPORT_SHARD_BYTES:
            yield tensors
            tensors, size = {}, 0
        tensors[name] = _own_copy(tensor)
        size += tensor.nbytes
    yield tensors


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        """The moments get a file of their own, which an export then need not read or verify."""
        moments = [item for item in plan.items if item.index.fqn.startswith("exp_avg")]
        others = [item for item in plan.items if not item.index.fqn.startswith("exp_avg")]
        written = self._write_file(replace(plan, items=others), planner)
        if moments:
            named = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{MOMENTS}_")
            written += self._write_file(replace(plan, items=moments, storage_data=named), planner)
        (done := torch.futures.Future[Any]()).set_result(written)
        return done

    def _write_file(self, plan: Any, planner: Any) -> list[Any]:
        """When a write fails, torch's zip writer raises "unexpected pos" on top of the system's error."""
        try:
            return super().write_data(plan, planner).wait()
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


@contextmanager
def plain_errors(failure: str) -> Iterator[None]:
    """torch reports a failed save as a `BaseException`, which would take the actor down unexplained."""
    try:
        yield
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(f"{failure}, as its disk is full: {cause.strerror}") from error
        raise OSError(f"{failure}: {type(cause).__name__}: {cause}") from error
