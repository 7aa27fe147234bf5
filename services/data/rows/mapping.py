"""A source's column mapping, prompt template and system prompt."""

import json
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from paceline.protocol.config.data import SourceSpec, template_columns, template_parts
from paceline.protocol.errors import BadInput, suggestion
from paceline.services.data.media.markers import COLUMNS
from paceline.services.data.readers.columns import (
    as_text,
    find_column,
    get_column,
    is_scalar,
    remove_column,
    set_column,
)
from paceline.services.data.readers.records import Record
from paceline.services.data.readers.written_values import decoded
from paceline.services.data.rows.turns import is_plain_turn

Parts = list[tuple[str, str | None]]
_OUR_COLUMNS = (
    "prompt",
    "answer",
    "completion",
    "messages",
    "chosen",
    "rejected",
    "label",
    *COLUMNS,
)


class Mapping:
    def __init__(self, source: SourceSpec) -> None:
        self._columns, template = source.columns or {}, source.template or []
        self._text = template_parts(template) if isinstance(template, str) else None
        turns = [] if isinstance(template, str) else template
        self._turns = [(turn.role, template_parts(turn.content)) for turn in turns]
        self._in_template, self._system = template_columns(template), source.system

    @property
    def names(self) -> set[str]:
        """These name the columns that it reads, in lower case."""
        paths = [path.strip().lower() for path in (*self._columns.values(), *self._in_template) if path]
        return {*paths, *(path.partition(".")[0] for path in paths)}

    def applied(self, where: str, record: Record) -> tuple[str, Record]:
        """It changes `record`. The template sees the mapped columns, and those that they came from."""
        # All are read before any is written, so two columns can trade names.
        values = {
            ours: _look_up(record, path, where, "columns") for ours, path in self._columns.items() if path
        }
        for ours in self._columns:
            remove_column(record, ours)
        record.update(values)
        if self._in_template:
            set_column(record, "prompt", self._prompt(record, where))
        if self._system and not get_column(record, "system", where):
            set_column(record, "system", self._system)
        return where, record

    def _prompt(self, record: Record, where: str) -> str | list[dict[str, str]]:
        texts = {path: _written(record, path, where) for path in self._in_template}
        if not any(map(str.strip, texts.values())):
            raise BadInput(f"{where}: every column of the template is empty: {', '.join(texts)}")

        def filled(parts: Parts) -> str:
            return "".join([text + texts[path] if path else text for text, path in parts])

        if self._text is not None:
            return filled(self._text)
        return [{"role": role, "content": filled(parts)} for role, parts in self._turns]


def misspelt_names(sources: Iterable[SourceSpec]) -> Iterator[str]:
    """These are only warnings, as a reward or a template may read a column of any name."""
    for name in dict.fromkeys(
        name for each in sources for name, path in (each.columns or {}).items() if path
    ):
        nearest = get_close_matches(name.lower(), _OUR_COLUMNS, n=1, cutoff=0.8)
        if nearest and nearest[0] != name.lower():
            yield f"'columns' makes a column '{name}'; did you mean '{nearest[0]}'?"


def _look_up(record: Record, path: str, where: str, setting: str) -> Any:
    """`meta.answer` reaches into a column, and `choices.0` into a list."""
    if path in record:
        return record[path]
    if (whole := find_column(record, path.strip().lower(), where)) is not None:
        return record[whole]
    value: Any = record
    for step in path.split("."):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            value = decoded(value, f"{where}, column '{path}'")
        if value is None:
            return None
        if isinstance(value, list) and step.isdecimal() and len(step) < 10 and int(step) < len(value):
            value = value[int(step)]
            continue
        keys = value if isinstance(value, dict) else {}
        if (key := step if step in keys else find_column(keys, step.strip().lower(), where)) is None:
            raise BadInput(
                f"{where}: '{setting}' names '{path}', which this row lacks; {suggestion(step, keys):.300}"
            )
        value = keys[key]
    return value


def _written(record: Record, path: str, where: str) -> str:
    value = _look_up(record, path, where, "template")
    if isinstance(value, list) and any(map(is_plain_turn, value)):
        raise BadInput(f"{where}: '{path}' is a conversation; name a turn's text, as in {{{path}.0.content}}")
    if value is None or is_scalar(value):
        return as_text(value, where) or ""
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    )
