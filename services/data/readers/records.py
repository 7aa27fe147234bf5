"""What every format's reader yields, and the limits that they share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from paceline.protocol.errors import BadInput

MAX_NESTING = 32
MAX_BLANK_LINES = 2**20  # a spreadsheet's height
Record = dict[str, Any]
Turns = list[dict[str, Any]]
Records = Iterator[tuple[str, Record]]  # each with its place, as in "train.jsonl, line 3", for messages


class Cells(dict[str, Any]):
    """Marks a record from CSV or TSV, where a conversation can only be written out as text."""


class WrittenNumber(float):
    """This JSON number remembers its digits, so that the answer 1.10 does not become 1.1."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text


class BlankLines:
    """Bounds the lines that are skipped, so that a small archive of nothing cannot take hours."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, count: int, line_number: int, where: str) -> None:
        self._count += count
        if self._count > MAX_BLANK_LINES + 8 * (line_number - self._count):
            raise BadInput(f"{where}: more than {MAX_BLANK_LINES:,} lines are blank")


def too_long(where: str, longest: int, unit: str = "characters") -> BadInput:
    return BadInput(f"{where}: longer than a row may be ({longest:,} {unit})")


def too_deep(where: str) -> BadInput:
    return BadInput(f"{where}: nested deeper than {MAX_NESTING} levels")


def is_too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(is_too_deep(item, levels - 1) for item in items)


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, times in Counter(names).items() if times > 1), None)


def plain_values(value: Any) -> Any:
    """Replaces each `WrittenNumber`, which the processes that get a row do not import."""
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain_values(item) for item in value]
    return float(value) if isinstance(value, WrittenNumber) else value
