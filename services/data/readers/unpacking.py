"""Bounds on what compressed files unpack to, so that a small one cannot fill the memory or the disk."""

import gzip
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.protocol.errors import BadInput

# Text packs about 4 to 1, and very repetitive rows 50 to 1. Parquet stores a repeated value only once.
GZIP_RATIO, PARQUET_RATIO = 256, 1024
_SPARE_BYTES = 2**26
_ROW_BYTES = 64  # A job keeps about this much of each row in memory, however short the row is.
_READ_AHEAD_BYTES = 2**23


class UnpackingBudget:
    """This token bucket lets any stretch of a source unpack to a multiple of its size, plus 64 MiB."""

    def __init__(self) -> None:
        self._left: float = _SPARE_BYTES

    def charge(self, path: Path, ratio: int, *, packed: float, unpacked: int, rows: int) -> None:
        self._left = min(_SPARE_BYTES, self._left + ratio * packed - unpacked - _ROW_BYTES * rows)
        if self._left < 0:
            raise BadInput(
                f"{path} unpacks to over {ratio:,} times its size, which rows of text do not; "
                "if it is meant to, store it as JSON lines or CSV without compression"
            )


@contextmanager
def open_gzip(path: Path, budget: UnpackingBudget) -> Iterator[gzip.GzipFile]:
    with path.open("rb", buffering=0) as ahead:
        checked = _CheckedFile(path, _checked_offsets(ahead, path, budget))
        with checked, gzip.GzipFile(fileobj=checked) as file:
            yield file


def _checked_offsets(packed: io.FileIO, path: Path, budget: UnpackingBudget) -> Iterator[int]:
    """It unpacks the file and keeps nothing, which is many times faster than reading its rows."""
    with gzip.GzipFile(fileobj=packed) as file:
        start = 0
        while piece := file.read(2**20):
            end = packed.tell()
            budget.charge(path, GZIP_RATIO, packed=end - start, unpacked=len(piece), rows=piece.count(b"\n"))
            yield (start := end)


class _CheckedFile(io.FileIO):
    """The check runs ahead of the reader, so a bomb is refused before any of its rows is parsed or stored.

    It runs only so far ahead, so that the first rows of a large file still come at once.
    """

    def __init__(self, path: Path, checked_offsets: Iterator[int]) -> None:
        super().__init__(path)
        self._offsets, self._checked = checked_offsets, 0.0

    def read(self, size: int | None = -1) -> bytes:
        while self._checked < self.tell() + _READ_AHEAD_BYTES:
            self._checked = next(self._offsets, math.inf)
        return super().read(size)
