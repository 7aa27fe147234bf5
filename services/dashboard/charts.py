"""A run's charts, which the dashboard and `paceline report` draw."""

import threading
from functools import lru_cache
from typing import Literal

from pydantic import BaseModel, Field

from paceline.protocol.records import StepMetrics
from paceline.services.dashboard.curves import Curves, Key, Total
from paceline.services.dashboard.layout import Place, place_of, rank_of, standard_error_of
from paceline.services.run.folder import RunFolder

_ZOOMS = 4  # Several people may look at one run.


class Series(BaseModel):
    name: str
    figure: str = Field(description="Its key in the records, after `eval/` for an evaluation's.")
    points: list[tuple[float, float, float, float]] = Field(
        description="Step, mean, least and greatest value. In a long run a point stands for several steps."
    )
    gaps: list[float] = Field(description="The steps that have no value.")
    errors: list[float | None] = Field(description="Each point's standard error, if the figure has one.")


class Chart(BaseModel):
    key: str
    section: str
    title: str
    unit: str
    description: str
    kind: Literal["lines", "stacked"]
    held_out: bool
    series: list[Series]


class Charts(BaseModel):
    charts: list[Chart] = Field(description="Those for which the job has values.")
    totals: dict[str, Total] = Field(description="By figure, always over the whole run.")


class _Figures:
    """Joins the curves of a run's steps with those of its evaluations."""

    def __init__(self, folder: RunFolder, steps: tuple[int, int] | None = None) -> None:
        self.training, self.held_out = Curves(folder.metrics, steps), Curves(folder.evals, steps)

    def update(self) -> list[Key]:
        self.training.update()
        self.held_out.update()
        return [*self.training.figures(), *(("eval", *key) for key in self.held_out.figures())]

    def total(self, key: Key) -> Total:
        curves, own = self._find(key)
        return curves.total(own)

    def series(self, key: Key, place: Place) -> Series:
        curves, own = self._find(key)
        points = curves.points_with_zeros(own) if place.is_stacked else curves.points(own)
        errors = []
        if error := standard_error_of(key):
            by_step = {step: mean for step, mean, _, _ in curves.points(error[1:])}
            errors = [by_step.get(step) for step, *_ in points]
        gaps = [] if place.is_stacked else curves.gaps(own)
        return Series(name=place.series, figure="/".join(key), points=points, gaps=gaps, errors=errors)

    def _find(self, key: Key) -> tuple[Curves, Key]:
        return (self.held_out, key[1:]) if key[0] == "eval" else (self.training, key)


class RunCharts:
    def __init__(self, folder: RunFolder) -> None:
        self._whole = _Figures(folder)
        self._zoomed = lru_cache(_ZOOMS)(lambda steps: _Figures(folder, steps))
        self._lock = threading.Lock()

    def read(self, steps: tuple[int, int] | None = None) -> Charts:
        """If the whole run is thinned, a range of steps is read again in more detail."""
        with self._lock:
            keys, shown = self._whole.update(), self._whole
            if steps and self._whole.training.width > 1:
                (shown := self._zoomed(steps)).update()
            charts: dict[str, Chart] = {}
            for key in sorted(keys, key=rank_of):
                if place := place_of(key):
                    chart = charts.setdefault(place.chart, _empty_chart(key, place))
                    chart.series.append(shown.series(key, place))
            return Charts(
                charts=list(charts.values()),
                totals={"/".join(key): self._whole.total(key) for key in keys},
            )


def _empty_chart(key: Key, place: Place) -> Chart:
    field = StepMetrics.model_fields.get(key[0])
    return Chart(
        key=place.chart,
        section=place.section,
        title=place.title,
        unit=place.unit,
        description=" ".join((field.description or "").split()) if field else "",
        kind="stacked" if place.is_stacked else "lines",
        held_out=key[0] == "eval",
        series=[],
    )
