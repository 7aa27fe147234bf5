"""The checksum in one Triton launch, with no 64-bit copy of the tensor."""


import torch
import triton
import triton.language as tl

Array = tl.tensor  # a pointer, a block or a scalar
_ROWS, _COLUMNS = 16, 256


@triton.jit(do_not_specialize=["height"])
def _kernel(
    Bits: Array,
    RowKeys: Array,
    ColumnKeys: Array,
    Total: Array,
    height: Array,
    width: Array,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros([ROWS, COLUMNS], tl.int64)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        exists = (rows < height)[:, None] & (columns < width)[None, :]
        bits = tl.load(Bits + rows[:, None] * width + columns[None, :], mask=exists, other=0)
        sums += bits.to(tl.int64) * tl.load(ColumnKeys + columns, mask=columns < width, other=0)[None, :]
    tl.atomic_add(Total, tl.sum(tl.sum(sums, 1) * tl.load(RowKeys + rows, mask=rows < height, other=0)))


def keyed_sum(bits: torch.Tensor, row_keys: torch.Tensor, column_keys: torch.Tensor) -> torch.Tensor:
    total = row_keys.new_zeros(())
    _kernel[(triton.cdiv(len(bits), _ROWS),)](
        bits.contiguous(), row_keys, column_keys, total, *bits.shape, _ROWS, _COLUMNS
    )
    return total
