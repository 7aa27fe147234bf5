"""Finding a record's columns in any letter case, and their values as text."""

import functools
import math
from decimal import Decimal
from typing import Any

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.records import Record, WrittenNumber

# Every kind of row that is recognised has one of these.
LEADING_NAMES = (
    "prompt",
    "question",
    "problem",
    "instruction",
    "messages",
    "conversations",
    "conversation",
    "text",
    "chosen",
)


@functools.lru_cache(maxsize=64)  # Nearly all rows of a file have the same keys.
def spellings(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Maps each name, in lower case and without padding, to the keys that spell it."""
    found: dict[str, list[str]] = {}
    for key in keys:
        found.setdefault(key.strip().lower(), []).append(key)
    return found


def find_column(record: Record, name: str, where: str) -> str | None:
    """Returns the key that spells `name`, which is in lower case."""
    if (keys := spellings(tuple(record)).get(name)) is None:
        return None
    if len(keys) > 1:
        raise BadInput(f"{where}: the columns {keys} could each be '{name}'")
    return keys[0]


def get_column(record: Record, name: str, where: str) -> Any:
    return None if (key := find_column(record, name, where)) is None else record[key]


def take_column(record: Record, name: str, where: str) -> Any:
    """Removes the column from `record`."""
    return None if (key := find_column(record, name, where)) is None else record.pop(key)


def set_column(record: Record, name: str, value: Any) -> None:
    """The value replaces every spelling of `name`."""
    remove_column(record, name)
    record[name] = value


def remove_column(record: Record, name: str) -> None:
    for key in spellings(tuple(record)).get(name.strip().lower(), ()):
        del record[key]


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float | Decimal)


def as_text(answer: Any, where: str) -> str | None:
    if answer is None or isinstance(answer, str):
        return answer
    if isinstance(answer, int):
        return str(answer).lower()
    if not is_scalar(answer):
        raise BadInput(
            f"{where}: an answer is text or a number, not {answer!r:.60}; use another column for it"
        )
    if isinstance(answer, WrittenNumber) and "e" not in answer.text.lower():
        return answer.text
    if isinstance(answer, float) and not math.isfinite(answer):
        return None  # pandas' way to write a missing value
    return format(Decimal(str(answer)), "f")  # 1e-05 would read as -5
