"""A running job in the terminal."""

from types import TracebackType
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from paceline.protocol.records import EvalRecord, Event, JobStatus, SampleRecord, StepMetrics
from paceline.services.cli.sample_table import number, sample_table
from paceline.services.cli.text import plain
from paceline.services.run.journal import Observer

TABLE_EVERY = 10


class Display(Observer):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            disable=not console.is_terminal,
        )
        self._bar = self._progress.add_task("starting", total=None)
        self._steps: int | None = None
        self._evaluation: Text | None = None  # It waits for its step's line, which comes later.

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._progress.stop()

    def on_status(self, status: JobStatus) -> None:
        if self._steps is None:  # Steps done before a resume say nothing about speed.
            self._progress.reset(self._bar, completed=status.step)
        self._steps = status.steps
        self._progress.update(self._bar, description=status.state, completed=status.step, total=status.steps)

    def on_event(self, event: Event) -> None:
        if event.level == "warning":
            self._console.print(plain(f"warning: {event.message}", "yellow"), soft_wrap=True)
        elif event.level == "info":  # An error is printed once, on the way out.
            self._console.print(plain(event.message, "dim"), soft_wrap=True)

    def on_eval(self, record: EvalRecord) -> None:
        figures = {
            "reward": record.reward_mean,
            "loss": record.loss,
            "accuracy": record.metrics.get("accuracy"),
        }
        (name, value), *others = [item for item in figures.items() if item[1] is not None] or [
            ("reward", None)
        ]
        rest = "".join(f", {other} {figure:.3f}" for other, figure in others)
        counts = ", ".join([f"{record.prompts} prompts", *_without_reward(record)])
        rows = "held-out" if record.held_out else "training-set"
        line = f"{rows} {name} at step {record.step}: {number(value)}{rest} ({counts})"
        self._evaluation = plain(line, "bold green")
        if record.step == 0:
            self._print_evaluation()

    def on_samples(self, samples: list[SampleRecord]) -> None:
        step = samples[0].step
        if step in (1, self._steps) or step % TABLE_EVERY == 0:
            self._console.print(sample_table(samples))

    def on_metrics(self, metrics: StepMetrics) -> None:
        self._console.print(step_line(metrics, len(str(self._steps))), soft_wrap=True)
        self._print_evaluation()

    def _print_evaluation(self) -> None:
        if self._evaluation:
            self._console.print(self._evaluation)
        self._evaluation = None


def step_line(metrics: StepMetrics, width: int = 1) -> Text:
    values = {"reward": metrics.reward_mean, "entropy": metrics.entropy, "kl": metrics.kl}
    if metrics.no_signal_share is None:  # A policy gradient's loss says little; the others' says most.
        values = {
            "loss": metrics.loss,
            "accuracy": metrics.accuracy,
            "margin": metrics.reward_margin,
        } | values
    values |= {"explained variance": metrics.explained_variance, "turns": metrics.turns}
    figures = [f"{name} {value:.3f}" for name, value in values.items() if value is not None]
    shown = "  ".join([*figures, *_without_reward(metrics)])
    phases = ", ".join(
        f"{name} {seconds:.1f}" for name, seconds in metrics.phase_seconds.items() if name != "eval"
    )
    line = plain(f"step {metrics.step:>{width}}  {shown}  {metrics.step_seconds:.1f} s ")
    return line + plain(f"({phases})", "dim")


def _without_reward(record: StepMetrics | EvalRecord) -> list[str]:
    counts = {"failed": record.failed, "unscored": record.unscored}
    return [f"{count} {name}" for name, count in counts.items() if count]
