"""One Triton launch takes the checksums of many tensors. A launch each would outlast the sync itself."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

_ROWS, _COLUMNS = 8, 256
_PROGRAMS = {"cuda": 512, "cpu": 2}  # per tensor
_GRID_LIMIT = 65535  # of a launch's second axis


@triton.jit
def _checksums_kernel(
    Table: Array, RowKeys: Array, ColumnKeys: Array, Totals: Array, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    entry = Table + tl.program_id(1) * 6
    address, itemsize = tl.load(entry), tl.load(entry + 1)
    height, width = tl.load(entry + 2), tl.load(entry + 3)
    row_keys, column_keys = RowKeys + tl.load(entry + 4), ColumnKeys + tl.load(entry + 5)
    total = tl.zeros([ROWS], tl.int64)
    for first_row in range(tl.program_id(0) * ROWS, height, tl.num_programs(0) * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        sums = tl.zeros([ROWS, COLUMNS], tl.int64)
        for first_column in range(0, width, COLUMNS):
            columns = first_column + tl.arange(0, COLUMNS)
            cells = rows[:, None] * width + columns[None, :]
            exists = (rows < height)[:, None] & (columns < width)[None, :]
            if itemsize == 2:
                bits = tl.load(address.to(tl.pointer_type(tl.int16)) + cells, mask=exists, other=0).to(
                    tl.int64
                )
            else:
                bits = tl.load(address.to(tl.pointer_type(tl.int32)) + cells, mask=exists, other=0).to(
                    tl.int64
                )
            sums += bits * tl.load(column_keys + columns, mask=columns < width, other=0)[None, :]
        total += tl.sum(sums, 1) * tl.load(row_keys + rows, mask=rows < height, other=0)
    tl.atomic_add(Totals + tl.program_id(1), tl.sum(total))


def keyed_sums(blocks: Sequence[tuple[torch.Tensor, tuple[int, int]]], keys: torch.Tensor) -> list[int]:
    """Each block is a matrix with its offset. It is contiguous, or its transpose is."""
    count, entries = keys.shape[1], []
    for matrix, (row, column) in blocks:
        height, width = matrix.shape
        # The column keys follow the row keys in memory, so each table's pointer reaches the other too.
        place = (
            (height, width, row, column)
            if matrix.is_contiguous()
            else (width, height, count + column, row - count)
        )
        entries.append((matrix.data_ptr(), matrix.itemsize, *place))
    table, totals = keys.new_tensor(entries), keys.new_zeros(len(blocks))
    for rows, sums in zip(table.split(_GRID_LIMIT), totals.split(_GRID_LIMIT), strict=True):
        _checksums_kernel[_PROGRAMS[keys.device.type], len(rows)](rows, *keys, sums, _ROWS, _COLUMNS)
    return totals.tolist()
