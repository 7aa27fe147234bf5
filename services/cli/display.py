"""A running job in the terminal."""

import json
from types import TracebackType
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table
from rich.text import Text

from paceline.protocol.records import EvalRecord, Event, JobStatus, SampleRecord, StepMetrics
from paceline.services.cli.text import plain
from paceline.services.run.journal import Observer

TABLE_EVERY = 10
_GROUPS = 3
_TURNS = 9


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
        if record.samples > 1:
            figures |= {f"pass@{k}": record.pass_at.get(k) for k in (1, record.samples)}
        name, *others = [name for name, value in figures.items() if value is not None] or ["reward"]
        rest = "".join(f", {other} {figures[other]:.3f}" for other in others)
        counts = ", ".join([f"{record.prompts} prompts", *_without_reward(record)])
        rows = "held-out" if record.held_out else "training-set"
        line = f"{rows} {name} at step {record.step}: {number(figures[name])}{rest} ({counts})"
        self._evaluation = plain(line, "bold green")
        if record.reward_stderr is not None:
            self._evaluation += plain(f", standard error {record.reward_stderr:.3f}", "dim")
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


def sample_table(samples: list[SampleRecord]) -> Table:
    """Shows the best and the worst sample of the groups that differ most, as the step learns from those."""
    groups: dict[tuple[int, int], list[SampleRecord]] = {}
    for sample in samples:
        groups.setdefault((sample.epoch, sample.row), []).append(sample)
    columns = list(samples[0].columns)
    table = Table(
        *(Column(plain(name), overflow="fold") for name in ("prompt", *columns, "completion", "expected")),
        *(Column(name, justify="right") for name in ("reward", "advantage")),
        box=box.SIMPLE_HEAD,
    )
    has_advantages = any(sample.advantage is not None for sample in samples)  # A student has none.

    def scores(sample: SampleRecord) -> tuple[Text, str]:
        return _rewards(sample), number(sample.advantage, "+.2f") if has_advantages else ""

    by_signal = sorted(groups.values(), key=lambda group: -sum(abs(s.advantage or 0) for s in group))
    for group in by_signal[:_GROUPS]:
        ranked = sorted(group, key=lambda sample: sample.advantage or 0)
        prompt = group[0].prompt if isinstance(group[0].prompt, str) else group[0].prompt[-1]["content"]
        best, worst = ranked[-1], ranked[0]
        table.add_row(
            plain(prompt, limit=160),
            *(plain(_as_text(best.columns.get(name)), limit=40) for name in columns),
            _transcript(best),
            plain(best.answer or "", limit=40),
            *scores(best),
        )
        if len(group) > 1:
            table.add_row("", *("" for _ in columns), _transcript(worst), "", *scores(worst))
    return table


def number(value: float | None, form: str = ".3f") -> str:
    return "unscored" if value is None else format(value, form)


def _transcript(sample: SampleRecord) -> Text:
    if sample.turns is None:
        return Text("\n").join(_reply(sample.completion))
    lines: list[Text] = []
    for turn in sample.turns[-_TURNS:]:
        if turn["role"] != "assistant":
            lines.append(
                plain(f"{turn['role']}: ", "bold green") + plain(turn["content"], "green", limit=120)
            )
            continue
        lines += _reply(turn["content"], "model: ") if turn["content"].strip() else []
        for call in (each["function"] for each in turn.get("tool_calls", ())):
            arguments = ", ".join(f"{key}={value!r}" for key, value in call["arguments"].items())
            lines.append(
                plain("call: ", "bold cyan") + plain(f"{call['name']}({arguments})", "cyan", limit=120)
            )
    if len(sample.turns) > _TURNS:
        lines.insert(0, plain(f"{len(sample.turns) - _TURNS} earlier turns", "dim"))
    return Text("\n").join(lines)


def _reply(text: str, speaker: str = "") -> list[Text]:
    reasoning, closed, reply = text.rpartition("</think>")
    thought = reasoning.strip().removeprefix("<think>").strip()
    lines = [plain(f"thinks: {thought}", "dim italic", limit=160)] if thought else []
    if closed and not reply.strip():
        return lines
    return [*lines, plain(speaker, "bold") + plain(reply.strip() if closed else reply, limit=240)]


def _rewards(sample: SampleRecord) -> Text:
    parts = sample.rewards if len(sample.rewards) > 1 else {}
    named = (plain(f"{name} {number(value, '.2f')}", "dim", limit=40) for name, value in parts.items())
    failure = [plain("failed", "red")] if sample.error else []
    return Text("\n").join([plain(number(sample.reward)), *failure, *named])


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
