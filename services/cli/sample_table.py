"""A few of a step's samples, as a table."""

import json
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from paceline.protocol.records import SampleRecord
from paceline.services.cli.text import plain

_GROUPS = 3
_TURNS = 9


def sample_table(samples: list[SampleRecord]) -> Table:
    """The best and the worst sample of the groups that differ most: what the step learns from."""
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
    by_signal = sorted(groups.values(), key=lambda group: -sum(abs(s.advantage or 0) for s in group))
    for group in by_signal[:_GROUPS]:
        ranked = sorted(group, key=lambda sample: sample.advantage or 0)
        prompt = group[0].prompt if isinstance(group[0].prompt, str) else group[0].prompt[-1]["content"]
        for sample, is_first in ((ranked[-1], True), (ranked[0], False))[: len(group)]:
            table.add_row(
                plain(prompt * is_first, limit=160),
                *(plain(_as_text(sample.columns.get(name)) * is_first, limit=40) for name in columns),
                _transcript(sample),
                plain((sample.answer or "") * is_first, limit=40),
                _rewards(sample),
                number(sample.advantage, "+.2f") if has_advantages else "",
            )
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
    earlier = len(sample.turns) - _TURNS
    return Text("\n").join([plain(f"{earlier} earlier turns", "dim")] * (earlier > 0) + lines)


def _reply(text: str, speaker: str = "") -> list[Text]:
    reasoning, closed, reply = text.rpartition("</think>")
    thought = reasoning.strip().removeprefix("<think>").strip()
    lines = [plain(f"thinks: {thought}", "dim italic", limit=160)] * bool(thought)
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
