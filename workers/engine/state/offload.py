"""Offloading frees GPU memory for another role. The bytes wait on the host, and no reference changes."""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor

from paceline.workers.engine.parallel.shards import local


class Offload:
    def __init__(self) -> None:
        self._copies: dict[torch.UntypedStorage, torch.Tensor] = {}

    def move_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Until `move_back`, they may be reached through `view` only."""
        for tensor in tensors:
            storage = local(tensor).untyped_storage()
            if storage.nbytes():
                copy = torch.empty(
                    storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda"
                )
                copy.untyped_storage().copy_(storage)
                self._copies[storage] = copy
                storage.resize_(0)

    def move_back(self) -> None:
        while self._copies:
            storage, copy = self._copies.popitem()
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage())

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns `tensor`, or its bytes on the host, to read or write."""
        shard = local(tensor)
        if (copy := self._copies.get(shard.untyped_storage())) is None:
            return tensor.detach()
        shard = copy.view(shard.dtype).as_strided(shard.shape, shard.stride(), shard.storage_offset())
        if isinstance(tensor, DTensor):  # `from_local` would move it to the mesh's device.
            return DTensor(shard, tensor._spec, requires_grad=False)
        return shard
