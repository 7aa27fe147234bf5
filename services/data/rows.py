"""From a job's sources to rows with a prompt and an answer."""

import glob
import math
import os
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from protocol.errors import BadInput
from protocol.job import BUILTIN_DATA
from protocol.messages import Row
from services.data.formats import Records, WrittenNumber, read_records
from services.data.tasks import builtin_rows

Turns = list[dict[str, Any]]


def read_rows(sources: Sequence[str]) -> Iterator[tuple[str, Row]]:
    for where, record in read_sources(sources):
        yield where, _to_row(record, where)


def read_sources(sources: Sequence[str]) -> Records:
    """Each record with its place, as in "train.jsonl, line 3", for messages."""
    for source in sources:
        if source.startswith(BUILTIN_DATA):
            for number, row in enumerate(builtin_rows(source), 1):
                yield f"{source}, row {number}", {"prompt": row.prompt, "answer": row.answer} | row.columns
            continue
        for path in _files(source):
            where = None
            for where, record in read_records(path):
                yield where, record
            if where is None:
                raise BadInput(f"{path} has no rows")


def _files(source: str) -> list[Path]:
    if os.path.isdir(source):  # noqa: PTH112 - pathlib raises on a name that is too long
        raise BadInput(f"{source} is a folder; name its files, as in {source}/*.jsonl")
    if os.path.exists(source):  # noqa: PTH110
        return [Path(source)]
    # A folder that exists is no pattern, even with brackets in its name.
    root = next(folder for folder in Path(source).parents if os.path.isdir(folder))  # noqa: PTH112
    pattern = str(Path(source).relative_to(root))
    matches = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if not matches:
        raise BadInput(f"no file matches {source}" if glob.has_magic(pattern) else f"{source} does not exist")
    return [root / match for match in matches]


def take_column(record: dict[str, Any], name: str, where: str) -> Any:
    """Removes it from `record`."""
    keys = [key for key in record if key.strip().lower() == name]
    if len(keys) > 1:
        raise BadInput(f"{where}: the columns {keys} could each be '{name}'")
    return record.pop(keys[0]) if keys else None


def _to_row(record: dict[str, Any], where: str) -> Row:
    columns, take = ", ".join(record), partial(take_column, record, where=where)
    if (prompt := take("prompt")) is None and (prompt := take("question")) is None:
        raise BadInput(f"{where}: no value for 'prompt' or 'question' (the columns are: {columns:.200})")
    answer = as_text(take("answer"), where)
    if not isinstance(prompt, str):
        prompt = checked_turns(prompt, f"{where}: a prompt")
    elif not prompt.strip():
        raise BadInput(f"{where}: the prompt is empty")
    return Row(prompt=prompt, answer=answer, columns=_plain(record))


def checked_turns(turns: Any, subject: str) -> Turns:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))

    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        raise BadInput(f"{subject} is text, or a list of {{role, content}} with text in both")
    # Parquet gives every turn every key; a template would take a null `tool_calls` for a real one.
    return [{key: value for key, value in _plain(turn).items() if value is not None} for turn in turns]


def as_text(answer: Any, where: str) -> str | None:
    if answer is None or isinstance(answer, str):
        return answer
    if isinstance(answer, bool):
        return str(answer).lower()
    if not isinstance(answer, int | float | Decimal):
        raise BadInput(
            f"{where}: an answer is text or a number, not {answer!r:.60}; use another column for it"
        )
    if isinstance(answer, float) and not math.isfinite(answer):
        return None  # pandas' way to write a missing value
    if isinstance(answer, WrittenNumber) and "e" not in answer.text.lower():
        return answer.text
    return format(Decimal(str(answer)), "f")  # 1e-05 would read as -5


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return float(value) if isinstance(value, WrittenNumber) else value
