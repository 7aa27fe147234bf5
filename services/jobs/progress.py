"""A job that a script or a notebook runs shows one line of progress, and its warnings above that."""

import sys
from typing import Any

from tqdm import tqdm

from paceline.protocol.records import FINAL_STATES, EvalRecord, Event, JobStatus, StepMetrics
from paceline.services.run.logger import Observer


class ProgressBar(Observer):
    """It is plain text, which needs no widgets and stays in a saved notebook."""

    def __init__(self) -> None:
        # A notebook shows standard error as an alarm.
        self._file = sys.stdout if _is_in_notebook() else sys.stderr
        self._bar: Any = None
        self._figures: dict[str, float | None] = {}

    def on_status(self, status: JobStatus) -> None:
        if self._bar is None:
            self._bar = tqdm(total=status.steps, initial=status.step, unit="step", file=self._file)
        if status.step == self._bar.initial:  # The start of the actors is no part of a step's time.
            self._bar.unpause()
        self._bar.update(status.step - self._bar.n)
        self._bar.set_description(f"{status.name} ({status.state})")
        if status.state in FINAL_STATES:
            self._bar.close()
            self._bar, self._figures = None, {}

    def on_metrics(self, metrics: StepMetrics) -> None:
        self._show({"reward": metrics.reward_mean, "loss": metrics.loss})

    def on_eval(self, record: EvalRecord) -> None:
        self._show({"eval": record.loss if record.reward_mean is None else record.reward_mean})

    def on_event(self, event: Event) -> None:
        if event.level == "warning" or event.kind in ("resumed", "stopping", "succeeded", "cancelled"):
            # A message may quote a model's text, whose escape sequences must not reach a terminal.
            text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in event.message)
            prefix = "" if event.level == "info" else f"{event.level}: "
            tqdm.write(prefix + text, file=self._file)

    def _show(self, figures: dict[str, float | None]) -> None:
        self._figures |= figures
        known = {name: value for name, value in self._figures.items() if value is not None}
        self._bar.set_postfix(known, refresh=False)


def default_observer() -> Observer:
    """A log file gets no bar."""
    return ProgressBar() if _is_in_notebook() or sys.stderr.isatty() else Observer()


def _is_in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")
