"""A checkpoint is written and hashed while training goes on. A step waits only for the copy to the host."""

import socket
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from paceline.workers.engine.parallel.shards import local
from paceline.workers.engine.state.storage import save_state
from paceline.workers.runtime.checkpoint_files import file_digest
from paceline.workers.runtime.device import synchronize
from paceline.workers.runtime.hardware import free_host_bytes


class BackgroundSave:
    def __init__(self, device: torch.device) -> None:
        self._device, self._thread = device, ThreadPoolExecutor(1)
        self._copies: dict[str, torch.Tensor] = {}  # kept, as pinning memory takes longer than filling it
        self._writing: Future[None] | None = None
        self._group: dist.ProcessGroup | None = None
        self.digests: dict[str, str] = {}  # of this rank's files in the latest save, by name

    def save(self, state: Mapping[str, torch.Tensor], folder: Path) -> None:
        """It returns once the files are written. Only the hashing goes on."""
        save_state(state, folder)
        self._writing = self._thread.submit(self._hash, folder)

    def begin(self, state: Mapping[str, torch.Tensor], folder: Path) -> None:
        """All ranks must call it together."""
        if self._writing:
            self._writing.result()
        if self._group is None:  # A separate group keeps the writers' collectives apart from a step's.
            self._group = dist.new_group(backend="gloo")
            self._has_room = self._hosts_have_room(sum(local(tensor).nbytes for tensor in state.values()))
        if not self._has_room:
            print("the host has no room for a copy of the state, so training waits for this save", flush=True)
            self.save(state, folder)
            return
        copies = {name: self._copy(name, tensor) for name, tensor in state.items()}
        synchronize(self._device)
        self._writing = self._thread.submit(self._write, copies, folder)

    def is_done(self) -> bool:
        """Raises what the writing raised."""
        if self._writing and self._writing.done():
            writing, self._writing = self._writing, None
            writing.result()
        return self._writing is None

    def _write(self, copies: Mapping[str, torch.Tensor], folder: Path) -> None:
        save_state(copies, folder, self._group)
        self._hash(folder)

    def _hash(self, folder: Path) -> None:
        """The files are still in this host's page cache."""
        own = folder.glob(f"__{dist.get_rank()}_*.distcp")
        self.digests = {path.name: file_digest(path) for path in own}

    def _hosts_have_room(self, own_bytes: int) -> bool:
        """A host needs twice what its ranks copy, as pinned blocks are rounded up to powers of two."""
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (socket.gethostname(), own_bytes, free_host_bytes()), self._group)
        needs = Counter[str]()
        for host, size, _ in ranks:
            needs[host] += size
        return all(2 * needs[host] < free for host, _, free in ranks)

    def _copy(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        shard = local(tensor)
        if name not in self._copies:
            self._copies[name] = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=shard.is_cuda)
        copy = self._copies[name].copy_(shard, non_blocking=True)
        if isinstance(tensor, DTensor):  # `from_local` would move it to the mesh's device.
            return DTensor(copy, tensor._spec, requires_grad=False)
        return copy
