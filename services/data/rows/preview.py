"""Rows as plain dictionaries, for people to look at."""

from collections.abc import Iterator, Sequence
from typing import Any

from paceline.protocol.config.data import DataSource
from paceline.services.data.readers.columns import get_column, remove_column
from paceline.services.data.readers.records import Record, plain_values
from paceline.services.data.readers.sources import read_sources
from paceline.services.data.rows.conventions import standardise
from paceline.services.data.rows.examples import Example, to_example
from paceline.services.data.rows.prompt_rows import row_fields, with_system
from paceline.services.data.rows.turns import as_turns


def preview(sources: Sequence[DataSource], kind: str, *, chat: bool) -> Iterator[Record]:
    """`kind` is an offline algorithm's, `prompt` for online ones, or `auto` to go by each row's columns."""
    for where, record in read_sources(sources):
        own: Any = _kind_of(record, where) if kind == "auto" else kind
        standardise(record, None if own == "prompt" else own, where)
        if own == "prompt":
            prompt, answer, columns, written = with_system(row_fields(record, where), chat=chat)
            answer = written.get("answer") if answer is None else answer
            if chat:
                prompt = as_turns(prompt)
            yield plain_values({"prompt": prompt, "answer": answer} | columns)
        else:
            shown = _example_columns(to_example(record, own, chat, where))
            for name in (*shown, "conversations"):
                remove_column(record, name)
            yield shown | plain_values(record)


def _kind_of(record: Record, where: str) -> str:
    def has(*names: str) -> bool:
        return any(get_column(record, name, where) is not None for name in names)

    if has("chosen") and has("rejected"):
        return "pair"
    if has("completion") and isinstance(get_column(record, "label", where), bool):
        return "labelled"
    if has("prompt", "question", "problem", "instruction", "answer"):
        return "prompt"
    return "completion" if has("text") and not has("messages", "conversations", "conversation") else "prompt"


def _example_columns(example: Example) -> Record:
    names = (
        ["chosen", "rejected"]
        if len(example.completions) == 2
        else ["completion" if example.prompt else "text"]
    )
    columns: Record = {"prompt": example.prompt or None, **dict(zip(names, example.completions, strict=True))}
    others = {"label": example.label, "tools": example.tools}
    return columns | {name: value for name, value in others.items() if value is not None}
