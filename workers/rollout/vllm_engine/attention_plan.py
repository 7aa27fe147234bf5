"""Cutting a burst's attention into pieces, so that a shared prefix is read once and the whole GPU is busy.

A piece is a range of tokens and the rows of the batch that attend to it. Each piece gives each of its rows a
partial result, and a second kernel merges a row's partial results.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PIECE_HEADER = 3  # its first token, its end, and its number among its rows' pieces
_SHORTEST_PIECE = 64


class Prefix(NamedTuple):
    """Leading tokens that a request has in common with others. Equal last blocks mean equal tokens."""

    last_block: int
    tokens: int


@dataclass(frozen=True)
class Tiling:
    """What the attention kernels are compiled for."""

    rows_per_piece: int
    tokens_per_tile: int
    even_pieces: int  # as many pieces of equal length as fill the GPU
    stages: int = 3  # of the pipeline that loads tiles

    def most_pieces(self, rows: int) -> int:
        """Each row and each shared prefix may end in a short piece."""
        return self.even_pieces + rows + rows // 2

    def most_pieces_of_a_row(self, rows: int) -> int:
        """A small batch fills the GPU only if its rows are cut finely."""
        return min(32, max(4, 1 << (4 * self.even_pieces // rows).bit_length()))


def plan_attention(
    starts: Sequence[int], ends: Sequence[int], prefixes: Sequence[Prefix | None], tiling: Tiling, rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Row i attends to tokens from `starts[i]` to at most `ends[i]`. The batch is padded to `rows`.

    Returns the pieces, [most_pieces, PIECE_HEADER + rows_per_piece] padded with -1, and each row's count.
    """
    sharing: dict[Prefix, list[int]] = defaultdict(list)
    for row, prefix in enumerate(prefixes):
        if prefix:
            sharing[prefix].append(row)
    own_starts, ranges = list(starts), list[tuple[int, int, list[int]]]()
    for prefix, members in sharing.items():
        for first in range(0, len(members), tiling.rows_per_piece):
            if len(readers := members[first : first + tiling.rows_per_piece]) > 1:
                ranges.append((0, prefix.tokens, readers))
                for row in readers:
                    own_starts[row] = prefix.tokens
    ranges += [(start, end, [row]) for row, (start, end) in enumerate(zip(own_starts, ends, strict=True))]

    longest = max(
        _SHORTEST_PIECE, _divide_up(sum(end - start for start, end, _ in ranges), tiling.even_pieces)
    )
    most_cuts, tile = tiling.most_pieces_of_a_row(rows) // 2, tiling.tokens_per_tile
    pieces, counts = [], [0] * rows
    for start, end, readers in ranges:
        cuts = min(most_cuts, _divide_up(end - start, longest))
        length = _divide_up(end - start, cuts * tile) * tile
        padded = readers + [-1] * (tiling.rows_per_piece - len(readers))
        for first in range(start, end, length):
            pieces.append([first, min(first + length, end), counts[readers[0]], *padded])
            for row in readers:
                counts[row] += 1
    pieces.sort(key=lambda piece: piece[0] - piece[1])  # The longest start first, so that all end together.
    table = np.full((tiling.most_pieces(rows), PIECE_HEADER + tiling.rows_per_piece), -1, np.int32)
    table[: len(pieces)] = pieces
    return table, np.array(counts, np.int32)


def _divide_up(size: int, part: int) -> int:
    return -(-size // part)
