"""The numbers of a growing file of steps, thinned to a bounded number of points.

Arrow and numpy do the work, as they let go of the GIL: a long run must not stall the server's other replies.
"""

import io
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from paceline.protocol.errors import BadInput

MAX_POINTS = 400
PHASES = "phase_seconds/"
_BLOCK_BYTES = 2**23
_WITNESS_BYTES = 2**12
Point = tuple[float, float, float, float]  # step, mean, least, greatest


class FileCurves:
    """Reads only what was appended since the last time. A key is a column, or `column/name` within one."""

    _end: int
    _witness: bytes  # the last that were read

    def __init__(self, path: Path, columns: Collection[str]) -> None:
        self._path, self._columns = path, columns
        self._forget()

    def read(self) -> dict[str, list[Point]]:
        for block in self._new_blocks():
            try:
                self._add(arrow_json.read_json(io.BytesIO(block), arrow_json.ReadOptions(False, len(block))))
            except (pa.ArrowException, KeyError) as error:
                raise BadInput(f"{self._path} is damaged after byte {self._end:,}: {error}") from None
            self._end, self._witness = self._end + len(block), block[-_WITNESS_BYTES:]
        return {key: self._points(key) for key in self._buckets if key != "step" and len(self._buckets[key])}

    def _forget(self) -> None:
        self._end, self._witness, self._width = 0, b"", 1
        # Rows of: bucket, count, sum of steps, sum of values, least, greatest. A bucket spans `_width` steps.
        self._buckets: dict[str, np.ndarray] = defaultdict(lambda: np.empty((0, 6)))

    def _new_blocks(self) -> Iterator[bytes]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._witness))
            if file.read(len(self._witness)) != self._witness:  # A resume has rewound it.
                self._forget()
                file.seek(0)
            while True:
                block = file.read(_BLOCK_BYTES) + file.readline()
                if (whole := block[: block.rfind(b"\n") + 1]).strip():
                    yield whole
                if not whole.strip() or len(whole) < len(block):
                    return

    def _add(self, table: pa.Table) -> None:
        table = table.select([name for name in table.column_names if name in ("step", *self._columns)])
        steps = _numbers(table["step"])
        columns = {"step": steps}
        for name in set(table.column_names) - {"step"}:
            parts = table[name].flatten() if pa.types.is_struct(kind := table[name].type) else [table[name]]
            keys = [f"{name}/{field.name}" for field in kind] if pa.types.is_struct(kind) else [name]
            columns |= dict(zip(keys, map(_numbers, parts), strict=True))
        factor = 1
        while np.nanmax(steps, initial=0) > MAX_POINTS * self._width * factor:
            factor *= 2
        self._width *= factor
        for key in [*self._buckets, *(key for key in columns if key not in self._buckets)]:
            values = columns.get(key, np.full(len(steps), np.nan))
            rows = np.stack([(steps - 1) // self._width, np.ones(len(steps)), steps, *[values] * 3], 1)
            (old := self._buckets[key])[:, 0] //= factor
            self._buckets[key] = _merged(np.concatenate([old, rows[np.isfinite(rows).all(1)]]))

    def _points(self, key: str) -> list[Point]:
        rows = self._buckets[key]
        if key.startswith(PHASES):  # Layers stack only on the same steps, so one that is missing counts as 0.
            own, rows = rows, self._buckets["step"] * [1, 1, 1, 0, 0, 0]
            places = np.searchsorted(rows[:, 0], own[:, 0])
            rows[places, 3:] = own[:, 3:]
            rows[places[own[:, 1] < rows[places, 1]], 4] = 0
        _, count, steps, total, low, high = rows.T
        return list(zip(*np.stack([steps / count, total / count, low, high]).tolist(), strict=True))


def _numbers(column: pa.ChunkedArray) -> np.ndarray:
    """NaN for null."""
    return column.cast(pa.float64(), safe=False).to_numpy()


def _merged(rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    buckets, starts = np.unique(rows[:, 0], return_index=True)
    ends = (ufunc.reduceat(rows[:, place], starts) for ufunc, place in ((np.minimum, 4), (np.maximum, 5)))
    return np.column_stack([buckets, np.add.reduceat(rows[:, 1:4], starts), *ends])
