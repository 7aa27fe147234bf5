"""Offloading frees GPU memory for another role. The bytes wait on the host, and no reference changes."""

from collections.abc import Iterable, Iterator

import torch
from torch.distributed.tensor import DTensor

from paceline.workers.engine.parallel.shards import local

_ALIGNMENT = 64


def host_buffers(sizes: list[int], *, is_pinned: bool) -> list[torch.Tensor]:
    """torch rounds each pinned block up to a power of two, so the buffers share blocks of such sizes.

    `sizes` are in bytes, the largest first. `pinned_max_round_threshold_mb` cannot stand in for this: torch
    2.13 would then reuse a cached block for a larger request of the same power of two.
    """
    padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    left, buffers, tails = sum(padded), [], list[torch.Tensor]()
    for size, room in zip(sizes, padded, strict=True):
        index = next((index for index, tail in enumerate(tails) if len(tail) >= room), len(tails))
        if index == len(tails):
            block = max(1 << (left.bit_length() - 1), 1 << (room - 1).bit_length())
            tails.append(torch.empty(block, dtype=torch.uint8, pin_memory=is_pinned))
        buffers.append(torch.from_numpy(tails[index][:size].numpy()))  # It gets a storage of its own size.
        tails[index], left = tails[index][room:], left - room
    return buffers


def _with_host_buffers(
    sizes: dict[torch.UntypedStorage, int],
) -> Iterator[tuple[torch.UntypedStorage, torch.Tensor]]:
    filled = sorted(filter(sizes.get, sizes), key=lambda each: -sizes[each])
    is_pinned = any(storage.device.type == "cuda" for storage in filled)
    return zip(filled, host_buffers([sizes[each] for each in filled], is_pinned=is_pinned), strict=True)


class Offload:
    def __init__(self) -> None:
        self._copies: dict[torch.UntypedStorage, torch.Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def move_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """Until `move_back`, they may be reached through `view` only."""
        storages = {local(tensor).untyped_storage() for tensor in tensors}
        for storage, copy in _with_host_buffers({storage: storage.nbytes() for storage in storages}):
            copy.untyped_storage().copy_(storage)
            self._copies[storage] = copy
            storage.resize_(0)

    def zeros_like(self, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Returns zeros that are moved out from the start, so the device needs room for only one of them."""
        zeros, sizes = [], {}
        for tensor in tensors:
            zeros.append(torch.empty_like(tensor))
            storage = local(zeros[-1]).untyped_storage()
            sizes[storage] = storage.nbytes()
            storage.resize_(0)
        self._copies |= {storage: copy.zero_() for storage, copy in _with_host_buffers(sizes)}
        return zeros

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
