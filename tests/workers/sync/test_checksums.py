import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.protocol.messages import ExpectedWeights
from paceline.workers.sync.checksum_kernel import keyed_sums
from paceline.workers.sync.checksums import mismatches, shard_checksums, whole_checksums
from paceline.workers.sync.transfer import SyncError
from paceline.workers.sync.verification import verify_weights


def matrix(shape=(12, 10), dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def checksum(tensor):
    return whole_checksums({"w": tensor}, tensor.dtype)["w"]


@given(row=st.integers(0, 11), column=st.integers(0, 9), bit=st.integers(0, 14))
def test_any_flipped_bit_shows(row, column, bit):
    changed = matrix()
    changed.view(torch.int16)[row, column] ^= 1 << bit
    assert checksum(changed) != checksum(matrix())


def test_swapped_rows_columns_and_signs_show():
    tensor = matrix((10, 10))
    variants = [tensor, tensor.flip(0), tensor.flip(1), tensor.T.contiguous(), -tensor]
    assert len({checksum(variant) for variant in variants}) == len(variants)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("axis", [0, 1])
def test_shards_add_up_only_in_their_right_places(device, dtype, axis):
    tensor = matrix(dtype=dtype, device=device)
    first, second = (part.contiguous() for part in tensor.chunk(2, axis))
    offset = (6, 0) if axis == 0 else (0, 5)
    expected = {"w": checksum(tensor.cpu())}
    assert mismatches(expected, shard_checksums([("w", first, (0, 0)), ("w", second, offset)])) == []
    assert mismatches(expected, shard_checksums([("w", second, (0, 0)), ("w", first, offset)])) == ["w"]


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_any_number_of_axes_is_summed(device, shape):
    tensor = matrix(shape, device=device)
    changed = tensor.clone()
    changed.view(-1)[-1] *= 2
    assert checksum(tensor.cpu()) == checksum(tensor) != checksum(changed)


def test_stacked_matrices_add_up_from_transposed_copies(device):
    stacked = matrix((3, 4, 5), device=device)
    shards = [("w", part.T, (4 * index, 0)) for index, part in enumerate(stacked.mT.contiguous())]
    assert mismatches({"w": checksum(stacked)}, shard_checksums(shards)) == []


def test_a_wider_or_narrower_copy_is_verified_exactly():
    def is_verified(sent, held, precision=torch.bfloat16):
        return not mismatches(whole_checksums({"w": sent}, precision), shard_checksums([("w", held, (0, 0))]))

    narrow, wide = matrix(), matrix(dtype=torch.float32)
    assert is_verified(narrow, narrow.float())
    assert not is_verified(narrow, narrow.float() * (1 + 2**-20))
    assert is_verified(wide, wide) and is_verified(wide, wide.bfloat16())
    assert not is_verified(wide, wide.bfloat16().float())  # It had room for all the bits.
    assert not is_verified(wide, wide.bfloat16() * (1 + 2**-7))
    assert not is_verified(wide, wide.bfloat16(), precision=torch.float32)


def test_the_kernel_wraps_around_like_exact_arithmetic(device):
    keys = torch.randint(-(2**62), 2**62, (2, 400), generator=torch.Generator().manual_seed(0))
    blocks = [(matrix((37, 300)), (3, 50)), (matrix((5, 1), torch.float32), (0, 0)), (matrix(), (9, 0))]
    blocks.append((matrix((300, 11)).T, (7, 60)))

    def exact(values, offset):
        bits = values.view({2: torch.int16, 4: torch.int32}[values.itemsize]).numpy().astype(object)
        rows, columns = (
            keys[axis, offset[axis] :][: bits.shape[axis]].numpy().astype(object) for axis in (0, 1)
        )
        return rows @ bits @ columns % 2**64

    sums = keyed_sums([(values.to(device), offset) for values, offset in blocks], keys.to(device))
    assert [value % 2**64 for value in sums] == [exact(*block) for block in blocks]


def test_every_copy_of_a_replicated_tensor_must_agree():
    good, bad = ("w", matrix(), (0, 0)), ("w", matrix() * 2, (0, 0))
    assert mismatches({"w": checksum(matrix())}, shard_checksums([good, good])) == []
    assert mismatches({"w": checksum(matrix())}, shard_checksums([good, bad])) == ["w"]


def test_a_tensor_that_either_side_lacks_is_named():
    assert mismatches({"a": 1}, shard_checksums([("b", matrix(), (0, 0))])) == ["a", "b"]


@pytest.mark.parametrize("probe", [[-1.0, -2.1], [-1.0, float("nan")]])
def test_right_weights_with_a_wrong_forward_pass_fail_verification(probe):
    expected = ExpectedWeights(version=3, checksums={"w": checksum(matrix())}, probe_logprobs=[-1.0, -2.0])
    shards = shard_checksums([("w", matrix(), (0, 0))])
    assert verify_weights(expected, shards, [-1.0, -2.0], "float32").probe_gap == 0
    with pytest.raises(SyncError, match="version 3 has the trainer's weights, but"):
        verify_weights(expected, shards, probe, "float32")
