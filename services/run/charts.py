"""A run's curves, thinned to what a screen can show. The dashboard and `paceline report` draw them."""

import threading
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from paceline.services.run.curves import PHASES, FileCurves
from paceline.services.run.folder import RunFolder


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
