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


def checksums(shards: Sequence[Shard]) -> list[int]:
    """The shards lie on one device. A vector counts as one column."""
    blocks = [(tensor.detach().contiguous().view(len(tensor), -1), offset) for _, tensor, offset in shards]
    reach = max(
        start + size for matrix, offset in blocks for start, size in zip(offset, matrix.shape, strict=True)
    )
    keys = _keys(2 ** reach.bit_length(), blocks[0][0].device)
    if keys.is_cuda:
        from workers.sync.checksum_kernel import keyed_sums

        sums = keyed_sums(blocks, keys)
    else:
        sums = [_keyed_sum(matrix, offset, keys.numpy()) for matrix, offset in blocks]
    return [value % 2**64 for value in sums]


def shard_checksums(shards: Sequence[Shard]) -> list[ShardChecksum]:
    return [
        ShardChecksum(name=name, offset=offset, value=value)
        for (name, _, offset), value in zip(shards, checksums(shards), strict=True)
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


def _keyed_sum(matrix: torch.Tensor, offset: tuple[int, int], keys: np.ndarray) -> int:
    bits = matrix.view(_INTEGERS[matrix.itemsize]).numpy()
    row_keys, column_keys = (keys[axis, offset[axis] :][: bits.shape[axis]] for axis in (0, 1))
    # einsum widens a buffer at a time, which stays in the cache.
    return int(np.einsum("ij,j->i", bits, column_keys) @ row_keys)


@functools.cache
def _keys(count: int, device: torch.device) -> torch.Tensor:
    """[2, count]: of rows and of columns. A longer table begins with a shorter one."""
    keys = np.stack([np.random.PCG64(axis).random_raw(count) for axis in (0, 1)]) | np.uint64(1)
    return torch.from_numpy(keys.view(np.int64)).to(device)
