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

from paceline.protocol.records import CallRecord, EvalRecord, Event, JobStatus, SampleRecord, StepMetrics
from paceline.services.cli.text import plain
from paceline.services.run.logger import Observer

TABLE_EVERY = 10
_GROUPS = 3
_TURNS = 9
_CALLS = 5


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
    """Shows the best and the worst sample of the groups that differ most, as the step learns from those.

    A failed sample has no rank, so the first one is shown too.
    """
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

    def add_row(sample: SampleRecord, *, with_prompt: bool) -> None:
        prompt = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1]["content"]
        of_row = [
            plain(prompt, limit=160),
            *(plain(_as_text(sample.columns.get(name)), limit=40) for name in columns),
        ]
        table.add_row(
            *(of_row if with_prompt else [""] * len(of_row)),
            _transcript(sample),
            plain(sample.answer or "", limit=40) if with_prompt else "",
            _rewards(sample),
            number(sample.advantage, "+.2f") if has_advantages else "",
        )

    shows_failure = False
    by_signal = sorted(groups.values(), key=lambda group: -sum(abs(s.advantage or 0) for s in group))
    for group in by_signal[:_GROUPS]:
        ranked = sorted(group, key=lambda sample: sample.advantage or 0)
        best, worst = ranked[-1], ranked[0]
        add_row(best, with_prompt=True)
        if len(group) > 1:
            add_row(worst, with_prompt=False)
        shows_failure |= bool(best.error or worst.error)
    if not shows_failure and (failed := next((sample for sample in samples if sample.error), None)):
        add_row(failed, with_prompt=True)
    return table


def number(value: float | None, form: str = ".3f") -> str:
    return "unscored" if value is None else format(value, form)


def _transcript(sample: SampleRecord) -> Text:
    if sample.turns is None:
        lines = _reply(sample.completion)
    elif sample.calls and (sample.branches > 1 or any(call.branch is None for call in sample.calls)):
        lines = _calls(sample.calls, sample.branches)
    else:
        lines = [line for turn in sample.turns[-_TURNS:] for line in _turn(turn)]
        if len(sample.turns) > _TURNS:
            lines.insert(0, plain(f"{len(sample.turns) - _TURNS} earlier turns", "dim"))
    if sample.error:
        lines.append(plain("error: ", "bold red") + plain(sample.error, "red", limit=240))
    return Text("\n").join(lines)


def _calls(calls: list[CallRecord], branches: int) -> list[Text]:
    """Shows the last calls of an episode that is more than one conversation, each with its last message."""
    lines = [plain(f"{len(calls)} calls in {branches} {'branch' if branches == 1 else 'branches'}", "dim")]
    for index, call in list(enumerate(calls))[-_CALLS:]:
        origin = "begins anew" if call.parent is None else f"follows {call.parent}"
        branch = "not trained" if call.branch is None else f"branch {call.branch}"
        lines.append(plain(f"#{index} {origin}, {branch}", "dim"))
        lines += [line for turn in (*call.messages[-1:], call.reply) for line in _turn(turn)]
    return lines


def _turn(turn: dict[str, Any]) -> list[Text]:
    if turn["role"] != "assistant":
        return [
            plain(f"{turn['role']}: ", "bold green") + plain(_as_text(turn["content"]), "green", limit=120)
        ]
    lines = _reply(turn["content"], "model: ") if turn["content"].strip() else []
    for call in (each["function"] for each in turn.get("tool_calls", ())):
        arguments = call["arguments"]
        if isinstance(arguments, dict):
            arguments = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        lines.append(plain("call: ", "bold cyan") + plain(f"{call['name']}({arguments})", "cyan", limit=120))
    return lines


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
