"""Exact checksums that add up over shards.

A matrix's checksum is the sum of bits[i, j] * row_key[i] * column_key[j], modulo 2**64. Keys are odd, so
a change to any one element always shows; they differ by position, so a shard in the wrong place shows too.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from protocol.messages import ShardChecksum

Shard = tuple[str, torch.Tensor, tuple[int, int]]  # name, values, offset in the whole tensor
_INTEGERS = {2: torch.int16, 4: torch.int32}


def checksum(tensor: torch.Tensor, offset: tuple[int, int] = (0, 0)) -> torch.Tensor:
    """Of a shard that starts at `offset` in its whole tensor. A vector counts as one column."""
    bits = tensor.detach().view(_INTEGERS[tensor.itemsize]).reshape(len(tensor), -1)
    row_keys = _keys(0, offset[0], bits.shape[0], bits.device)
    column_keys = _keys(1, offset[1], bits.shape[1], bits.device)
    if bits.is_cuda:
        from workers.sync.checksum_kernel import keyed_sum

        return keyed_sum(bits, row_keys, column_keys)
    # einsum widens a buffer at a time, which stays in the cache.
    return (torch.from_numpy(np.einsum("ij,j->i", bits.numpy(), column_keys.numpy())) * row_keys).sum()


def read_back(checksums: Iterable[torch.Tensor]) -> list[int]:
    """One wait for the device, however many there are."""
    return [value % 2**64 for value in torch.stack(list(checksums)).tolist()]


def shard_checksums(shards: Sequence[Shard]) -> list[ShardChecksum]:
    values = read_back(checksum(tensor, offset) for _, tensor, offset in shards)
    return [
        ShardChecksum(name=name, offset=offset, value=value)
        for (name, _, offset), value in zip(shards, values, strict=True)
    ]


def mismatches(expected: Mapping[str, int], shards: Iterable[ShardChecksum]) -> list[str]:
    """Names whose shards do not add up, or whose copies of one shard disagree, or that one side lacks."""
    copies: dict[str, dict[tuple[int, int], set[int]]] = defaultdict(lambda: defaultdict(set))
    for shard in shards:
        copies[shard.name][shard.offset].add(shard.value)

    def matches(name: str) -> bool:
        values = copies[name].values()
        agree = bool(values) and all(len(same_shard) == 1 for same_shard in values)
        return agree and sum(map(sum, values)) % 2**64 == expected.get(name)

    return [name for name in {**expected, **copies} if not matches(name)]


@functools.cache
def _keys(axis: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    keys = np.random.PCG64(axis).advance(start).random_raw(count) | np.uint64(1)
    return torch.from_numpy(keys.view(np.int64)).to(device)
