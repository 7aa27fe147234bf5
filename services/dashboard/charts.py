"""A run's curves, thinned to what a screen can show. The dashboard and `paceline report` draw them.

Arrow and numpy do the work, as they let go of the GIL: a long run must not stall the server's other replies.
"""

import io
import threading
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json
from pydantic import BaseModel, Field

from paceline.protocol.errors import BadInput
from paceline.services.run.folder import RunFolder

MAX_POINTS = 400
PHASES = "phase_seconds/"
_BLOCK_BYTES = 2**23
_TAIL_BYTES = 2**12
Point = tuple[float, float, float, float]  # step, mean, least, greatest


class Series(BaseModel):
    name: str
    points: list[tuple[float, float, float, float]] = Field(
        description="Step, mean, least and greatest value. In a long run a point stands for several steps."
    )


class Chart(BaseModel):
    key: str
    title: str
    unit: str
    kind: Literal["lines", "stacked"]
    series: list[Series]


class Charts(BaseModel):
    charts: list[Chart] = Field(description="Those for which the job has values.")


class _Recipe(NamedTuple):
    title: str
    unit: str
    series: dict[str, str]  # names by key; a key that ends in "/" stands for all below it
    kind: Literal["lines", "stacked"] = "lines"


_RECIPES = {
    "reward": _Recipe("Reward", "", {"reward_mean": "total", "rewards/": ""}),
    "evaluation": _Recipe(
        "Evaluation",
        "",
        {"eval/reward_mean": "reward", "eval/loss": "loss", "eval/metrics/accuracy": "accuracy"},
    ),
    "kl": _Recipe("KL", "nats", {"kl": "from the reference", "divergence": "from the teacher"}),
    "entropy": _Recipe("Entropy", "nats", {"entropy": "entropy"}),
    "logprob_gap": _Recipe("Log-prob gap", "nats", {"logprob_gap": "samples", "probe_gap": "probe"}),
    "length": _Recipe("Completion length", "tokens", {"completion_length": "mean"}),
    "time": _Recipe("Time by phase", "s", {PHASES: ""}, "stacked"),
    "loss": _Recipe("Loss", "", {"loss": "policy", "value_loss": "critic"}),
    "grad_norm": _Recipe("Gradient norm", "", {"grad_norm": "policy", "value_grad_norm": "critic"}),
    "preference": _Recipe("Preference", "", {"accuracy": "accuracy", "reward_margin": "margin"}),
}
_WANTED = {key.removeprefix("eval/").partition("/")[0] for each in _RECIPES.values() for key in each.series}


class RunCharts:
    def __init__(self, folder: RunFolder) -> None:
        self._files = {"": FileCurves(folder.metrics, _WANTED), "eval/": FileCurves(folder.evals, _WANTED)}
        self._lock = threading.Lock()

    def read(self) -> Charts:
        with self._lock:
            points = {
                own + key: each for own, file in self._files.items() for key, each in file.read().items()
            }
        if len(parts := [key for key in points if key.startswith("rewards/")]) == 1:
            del points[parts[0]]  # It would repeat the total.
        charts = [
            Chart(key=key, title=each.title, unit=each.unit, kind=each.kind, series=_series(each, points))
            for key, each in _RECIPES.items()
        ]
        return Charts(charts=[chart for chart in charts if chart.series])


def _series(recipe: _Recipe, points: dict[str, Any]) -> list[Series]:
    return [
        Series(name=name or key.removeprefix(wanted), points=points[key])
        for wanted, name in recipe.series.items()
        for key in points
        if key == wanted or (wanted.endswith("/") and key.startswith(wanted))
    ]


class FileCurves:
    """Reads only what was appended since the last time. A key is a column, or `column/name` within one."""

    _end: int
    _tail: bytes  # the last bytes that were read, which show whether a resume has rewritten the file

    def __init__(self, path: Path, columns: Collection[str]) -> None:
        self._path, self._columns = path, columns
        self._forget()

    def read(self) -> dict[str, list[Point]]:
        for block in self._new_blocks():
            try:
                self._add(arrow_json.read_json(io.BytesIO(block), arrow_json.ReadOptions(False, len(block))))
            except (pa.ArrowException, KeyError) as error:
                raise BadInput(f"{self._path} is damaged after byte {self._end:,}: {error}") from None
            self._end, self._tail = self._end + len(block), block[-_TAIL_BYTES:]
        return {key: self._points(key) for key in self._buckets if key != "step" and len(self._buckets[key])}

    def _forget(self) -> None:
        self._end, self._tail, self._width = 0, b"", 1
        # Rows of: bucket, count, sum of steps, sum of values, least, greatest. A bucket spans `_width` steps.
        self._buckets: dict[str, np.ndarray] = defaultdict(lambda: np.empty((0, 6)))

    def _new_blocks(self) -> Iterator[bytes]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._end - len(self._tail))
            if file.read(len(self._tail)) != self._tail:  # A resume has rewound it.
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
    """Null becomes NaN."""
    return column.cast(pa.float64(), safe=False).to_numpy()


def _merged(rows: np.ndarray) -> np.ndarray:
    if not len(rows):
        return rows
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    buckets, starts = np.unique(rows[:, 0], return_index=True)
    ends = (ufunc.reduceat(rows[:, place], starts) for ufunc, place in ((np.minimum, 4), (np.maximum, 5)))
    return np.column_stack([buckets, np.add.reduceat(rows[:, 1:4], starts), *ends])
