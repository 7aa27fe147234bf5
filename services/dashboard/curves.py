"""Every number in a file of records, by step, thinned to what a screen can show.

Arrow and numpy do the work, as they let go of the GIL: a long run must not stall the server's other replies.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pydantic import BaseModel

from paceline.protocol.errors import BadInput
from paceline.services.run.files import end_of_step

MAX_POINTS = 400
_BLOCK_BYTES = 2**23
_TAIL_BYTES = 2**12
Key = tuple[str, ...]  # the names that lead to a number within a record
Point = tuple[float, float, float, float]  # step, mean, least, greatest
_STEP = ("step",)


class Total(BaseModel):
    """Sums up one figure over the steps that have it."""

    steps: int
    sum: float
    least: float
    greatest: float
    first: float
    newest: float


class Curves:
    """Each `update` reads only what was appended since the last. With `steps`, it reads only that range."""

    width: int  # the steps that a point stands for
    _end: int
    _tail: bytes  # the last bytes that were read, which show whether a resume has rewritten the file

    def __init__(self, path: Path, steps: tuple[int, int] | None = None) -> None:
        self._path, self._steps = path, steps
        self._origin = steps[0] if steps else 1
        self._forget()

    def update(self) -> None:
        for block in self._new_blocks():
            try:
                self._add(arrow_json.read_json(io.BytesIO(block), arrow_json.ReadOptions(False, len(block))))
            except (pa.ArrowException, KeyError) as error:
                raise BadInput(f"{self._path} is damaged after byte {self._end:,}: {error}") from None
            self._end, self._tail = self._end + len(block), block[-_TAIL_BYTES:]

    def figures(self) -> list[Key]:
        return [key for key in self._newest if key != _STEP]

    def points(self, key: Key) -> list[Point]:
        return _as_points(self._buckets[key])

    def points_with_zeros(self, key: Key) -> list[Point]:
        """Layers stack only on the same steps, so here a missing value counts as 0."""
        own, rows = self._buckets[key], self._buckets[_STEP] * [1, 1, 1, 0, 0, 0]
        places = np.searchsorted(rows[:, 0], own[:, 0])
        rows[places, 3:] = own[:, 3:]
        rows[places[own[:, 1] < rows[places, 1]], 4] = 0
        return _as_points(rows)

    def gaps(self, key: Key) -> list[float]:
        """Returns the steps that have a record, and no value for this key."""
        every = self._buckets[_STEP]
        missing = every[~np.isin(every[:, 0], self._buckets[key][:, 0])]
        return (missing[:, 2] / missing[:, 1]).tolist()

    def total(self, key: Key) -> Total:
        _, count, _, total, low, high = self._buckets[key].T
        return Total(
            steps=count.sum(),
            sum=total.sum(),
            least=low.min(),
            greatest=high.max(),
            first=self._first[key],
            newest=self._newest[key],
        )

    def _forget(self) -> None:
        self._end = end_of_step(self._path, self._origin - 1) if self._steps else 0
        self._tail, self.width = b"", 1
        self._first: dict[Key, float] = {}
        self._newest: dict[Key, float] = {}
        # Rows of: bucket, count, sum of steps, sum of values, least, greatest. A bucket spans `width` steps.
        self._buckets: dict[Key, np.ndarray] = defaultdict(lambda: np.empty((0, 6)))

    def _new_blocks(self) -> Iterator[bytes]:
        if not self._path.exists():
            return
        stop = end_of_step(self._path, self._steps[1]) if self._steps else self._path.stat().st_size
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._tail))
            if not self._tail or file.read(len(self._tail)) != self._tail:  # A resume may have rewound it.
                self._forget()
                file.seek(self._end)
            while self._end < stop:
                block = file.read(min(_BLOCK_BYTES, stop - self._end - 1)) + file.readline()
                if (whole := block[: block.rfind(b"\n") + 1]).strip():
                    yield whole
                if not whole.strip() or len(whole) < len(block):
                    return

    def _add(self, table: pa.Table) -> None:
        columns = dict(each for name in table.column_names for each in _numbers((name,), table[name]))
        steps = columns[_STEP]
        factor = 1
        while np.nanmax(steps, initial=0) - self._origin >= MAX_POINTS * self.width * factor:
            factor *= 2
        self.width *= factor
        for rows in self._buckets.values():
            rows[:, 0] //= factor
        for key in dict.fromkeys([*self._newest, *columns]):
            values = columns.get(key, np.full(len(steps), np.nan))
            buckets = (steps - self._origin) // self.width
            rows = np.stack([buckets, np.ones(len(steps)), steps, *[values] * 3], 1)
            if len(rows := rows[np.isfinite(rows).all(1)]):
                self._first.setdefault(key, rows[0, 3])
                self._newest[key] = rows[-1, 3]
            self._buckets[key] = _merged(np.concatenate([self._buckets[key], rows]))


def _numbers(key: Key, column: pa.ChunkedArray) -> Iterator[tuple[Key, np.ndarray]]:
    """Yields each column of numbers at any depth. Null becomes NaN."""
    kind = column.type
    if pa.types.is_struct(kind):
        for field, inner in zip(kind, column.flatten(), strict=True):
            yield from _numbers((*key, field.name), inner)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        yield key, column.cast(pa.float64(), safe=False).to_numpy()


def _merged(rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    buckets, starts = np.unique(rows[:, 0], return_index=True)
    ends = (ufunc.reduceat(rows[:, place], starts) for ufunc, place in ((np.minimum, 4), (np.maximum, 5)))
    return np.column_stack([buckets, np.add.reduceat(rows[:, 1:4], starts), *ends])


def _as_points(rows: np.ndarray) -> list[Point]:
    _, count, steps, total, low, high = rows.T
    return list(zip(*np.stack([steps / count, total / count, low, high]).tolist(), strict=True))
