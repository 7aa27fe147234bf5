"""These checksums are exact, and add up over shards.

A matrix's checksum is the sum of bits[i, j] * row_key[i] * column_key[j], modulo 2**64. Keys are odd, so
a change to any one element always shows; they differ by position, so a shard in the wrong place shows too.
The bits are those of each value as a float32, so a widened copy has its original's checksum.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from paceline.protocol.messages import Checksum, ShardChecksum, WideChecksum

Shard = tuple[str, torch.Tensor, tuple[int, int]]  # name, values, offset in the whole tensor
_INTEGERS = {2: torch.int16, 4: torch.int32}


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A vector counts as one column. Of more axes, all but the last count as rows."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)


def checksums(shards: Sequence[Shard]) -> list[int]:
    """The shards lie on one device."""
    blocks = [(_as_matrix(tensor), offset) for _, tensor, offset in shards]
    reach = max(
        start + size for matrix, offset in blocks for start, size in zip(offset, matrix.shape, strict=True)
    )
    keys = _keys(2 ** reach.bit_length(), blocks[0][0].device)
    if keys.is_cuda:
        from paceline.workers.sync.checksum_kernel import keyed_sums

        sums = keyed_sums(blocks, keys)
    else:
        sums = [_keyed_sum(matrix, offset, keys.numpy()) for matrix, offset in blocks]
    # A bfloat16 is the upper half of a float32.
    return [
        (value << 8 * (4 - matrix.itemsize)) % 2**64 for value, (matrix, _) in zip(sums, blocks, strict=True)
    ]


def whole_checksums(tensors: Mapping[str, torch.Tensor], precision: torch.dtype) -> dict[str, Checksum]:
    wider = {name: tensor.to(precision) for name, tensor in tensors.items() if tensor.dtype != precision}
    sums = checksums([(name, tensor, (0, 0)) for name, tensor in (*tensors.items(), *wider.items())])
    rounded = dict(zip(wider, sums[len(tensors) :], strict=True))
    return {
        name: WideChecksum(exact, rounded[name]) if name in rounded else exact
        for name, exact in zip(tensors, sums, strict=False)
    }


def shard_checksums(shards: Sequence[Shard]) -> list[ShardChecksum]:
    return [
        ShardChecksum(name=name, offset=offset, value=value, in_bfloat16=tensor.dtype == torch.bfloat16)
        for (name, tensor, offset), value in zip(shards, checksums(shards), strict=True)
    ]


def mismatches(expected: Mapping[str, Checksum], shards: Iterable[ShardChecksum]) -> list[str]:
    """Lists names whose shards do not add up, whose copies of a shard disagree, or that one side lacks."""
    copies: dict[str, dict[tuple[int, int], set[int]]] = defaultdict(lambda: defaultdict(set))
    rounded = set()
    for shard in shards:
        copies[shard.name][shard.offset].add(shard.value)
        if shard.in_bfloat16:
            rounded.add(shard.name)

    def matches(name: str) -> bool:
        values = copies[name].values()
        if name not in expected or not values or any(len(same_shard) > 1 for same_shard in values):
            return False
        whole = expected[name]
        if isinstance(whole, WideChecksum):
            whole = whole.rounded if name in rounded else whole.exact
        return sum(map(sum, values)) % 2**64 == whole

    return [name for name in {**expected, **copies} if not matches(name)]


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in (torch.bfloat16, torch.float32):
        tensor = tensor.float()
    if tensor.ndim != 2:
        tensor = tensor.reshape(matrix_shape(tensor.shape))
    return tensor if tensor.is_contiguous() or tensor.T.is_contiguous() else tensor.contiguous()


def _keyed_sum(matrix: torch.Tensor, offset: tuple[int, int], keys: np.ndarray) -> int:
    bits = np.from_dlpack(matrix.detach().view(_INTEGERS[matrix.itemsize]))  # `numpy()` would bar offloading
    row_keys, column_keys = (keys[axis, offset[axis] :][: bits.shape[axis]] for axis in (0, 1))
    # einsum widens a buffer at a time, which stays in the cache.
    return int(np.einsum("ij,j->i", bits, column_keys) @ row_keys)


@functools.cache
def _keys(count: int, device: torch.device) -> torch.Tensor:
    """Returns row keys and column keys, as [2, count]. A longer table begins with a shorter one."""
    keys = np.stack([np.random.PCG64(axis).random_raw(count) for axis in (0, 1)]) | np.uint64(1)
    return torch.from_numpy(keys.view(np.int64)).to(device)
