"""A run's curves, thinned to what a screen can show. The dashboard and `paceline report` draw them."""

import math
import threading
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field
from pydantic_core import from_json

from protocol.errors import BadInput
from services.run.folder import RunFolder
from services.run.paging import Line, lines_from

MAX_POINTS = 400
_PHASES = "phase_seconds/"
_NO_PHASE = "no_phase"  # zero at every step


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
    "time": _Recipe("Time by phase", "s", {_PHASES: ""}, "stacked"),
    "loss": _Recipe("Loss", "", {"loss": "policy", "value_loss": "critic"}),
    "grad_norm": _Recipe("Gradient norm", "", {"grad_norm": "policy", "value_grad_norm": "critic"}),
    "preference": _Recipe("Preference", "", {"accuracy": "accuracy", "reward_margin": "margin"}),
}
_WANTED = {key.removeprefix("eval/").partition("/")[0] for each in _RECIPES.values() for key in each.series}


class _Curve:
    """Buckets of equally many values, which merge in pairs whenever there are too many."""

    def __init__(self) -> None:
        self._buckets: list[list[float]] = []  # count, sum of steps, sum of values, least, greatest
        self._width = 1

    def add(self, step: int, value: float) -> None:
        new = [1, step, value, value, value]
        if self._buckets and self._buckets[-1][0] < self._width:
            self._buckets[-1] = _merged(self._buckets[-1], new)
            return
        if len(self._buckets) == MAX_POINTS:
            self._buckets = list(map(_merged, self._buckets[::2], self._buckets[1::2]))
            self._width *= 2
        self._buckets.append(new)

    def points(self) -> list[tuple[float, float, float, float]]:
        return [(steps / count, total / count, low, high) for count, steps, total, low, high in self._buckets]


def _merged(a: list[float], b: list[float]) -> list[float]:
    return [a[0] + b[0], a[1] + b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4])]


class _FileCurves:
    """Reads only what was appended since the last time."""

    def __init__(self, path: Path, prefix: str) -> None:
        self._path, self._prefix = path, prefix
        self._last: Line | None = None
        self._curves: dict[str, _Curve] = defaultdict(_Curve)

    def read(self) -> dict[str, _Curve]:
        last = self._last
        if last and next(lines_from(self._path, last.end - len(last.text)), None) != last:  # It was rewound.
            self._last, self._curves = None, defaultdict(_Curve)
        for line in lines_from(self._path, self._last.end if self._last else 0):
            try:
                record = from_json(line.text)
                self._add(int(record["step"]), self._prefix, {k: record[k] for k in _WANTED if k in record})
            except (ValueError, KeyError, TypeError):
                raise BadInput(f"{self._path}, at byte {line.end - len(line.text):,}, is damaged") from None
            self._last = line
        return self._curves

    def _add(self, step: int, prefix: str, values: dict[str, Any]) -> None:
        for key, value in values.items():
            if f"{prefix}{key}/" == _PHASES:
                self._add_phases(step, dict(value))
            elif isinstance(value, dict):
                self._add(step, f"{prefix}{key}/", value)
            elif value is not None and math.isfinite(value):
                self._curves[prefix + key].add(step, value)

    def _add_phases(self, step: int, seconds: dict[str, float]) -> None:
        """Layers stack only if they have the same steps, so a phase that a step lacks counts as zero."""
        zeros = self._curves[_NO_PHASE]
        for phase in seconds:
            if _PHASES + phase not in self._curves:
                self._curves[_PHASES + phase] = deepcopy(zeros)
        for key, curve in self._curves.items():
            if key.startswith(_PHASES):
                curve.add(step, seconds.get(key.removeprefix(_PHASES)) or 0.0)
        zeros.add(step, 0.0)


class RunCharts:
    def __init__(self, folder: RunFolder) -> None:
        self._files = _FileCurves(folder.metrics, ""), _FileCurves(folder.evals, "eval/")
        self._lock = threading.Lock()

    def read(self) -> Charts:
        with self._lock:
            points = {key: curve.points() for file in self._files for key, curve in file.read().items()}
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
