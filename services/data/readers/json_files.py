"""JSON lines and JSON arrays, a few records in memory at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, TextIO

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.blocks import Block, Blocks, Columns, in_blocks
from paceline.services.data.readers.records import (
    MAX_NESTING,
    BlankLines,
    Record,
    Records,
    WrittenNumber,
    is_too_deep,
    repeated,
    too_deep,
    too_long,
)

_CHUNK = 2**16
# Joined files carry a byte-order mark in the middle; old Windows tools end with Ctrl-Z.
_MARKS = "\ufeff\x1a"
_FILLER = re.compile(rf"[\s{_MARKS}]*")
_WRAPPERS = ("data", "rows", "records", "items", "examples")


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    if len(record := dict(pairs)) < len(pairs):
        raise KeyError(repeated(key for key, _ in pairs))
    return record


_DECODER = json.JSONDecoder(parse_float=WrittenNumber, object_pairs_hook=_without_repeats, strict=False)


def _decode(text: str, start: int, where: str) -> tuple[Any, int]:
    """Returns one value and its end. A `JSONDecodeError` is left to the caller, who knows the text."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        own = text[start:end]
        if own.count("[") + own.count("{") > MAX_NESTING and is_too_deep(value):
            raise too_deep(where)
        _refuse_half_characters(own, value)
    except json.JSONDecodeError:
        raise
    except KeyError as error:
        raise BadInput(f"{where}: the key '{error.args[0]}' is given twice") from None
    except RecursionError:
        raise too_deep(where) from None
    except UnicodeError:
        raise BadInput(f"{where}: a \\u escape holds half of a character") from None
    except ValueError:
        raise BadInput(f"{where}: a number is too long to read; put it in quotes") from None
    return value, end


def _refuse_half_characters(text: str, value: Any) -> None:
    if "\\ud" in text or "\\uD" in text:
        json.dumps(value, ensure_ascii=False).encode()


def parse_json(text: str, where: str) -> Any:
    """`text` is stripped, and all of it is one value."""
    value, end = _decode(text, 0, where)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def describe_syntax(error: json.JSONDecodeError) -> str:
    return f"{error.msg.removesuffix(' at')} near {error.doc[max(0, error.pos - 20) : error.pos + 20]!r}"


@dataclass
class _Lines(Block):
    name: str
    numbers: Sequence[int]
    lines: list[str]

    def __len__(self) -> int:
        return len(self.lines)

    def record(self, place: int) -> tuple[str, Record]:
        where = f"{self.name}, line {self.numbers[place]}"
        return where, _parse_line(self.lines[place], where)

    def columns(self) -> Columns | None:
        """One call of the parser reads all lines."""
        try:
            records = _DECODER.decode(text := f"[{','.join(self.lines)}]")
            _refuse_half_characters(text, records)
        except (ValueError, KeyError, RecursionError):
            return None
        if len(records) != len(self) or {line[0] + line[-1] for line in self.lines} != {"{}"}:
            return None
        if text.count("[") + text.count("{") > len(self) + MAX_NESTING:
            for line, record in zip(self.lines, records, strict=True):
                if line.count("[") + line.count("{") > MAX_NESTING and is_too_deep(record):
                    return None
        return Columns(records)

    def content(self) -> bytes:
        return "".join(self.lines).encode()


def read_json_lines(file: TextIO, name: str, longest: int) -> Blocks:
    # An array, or objects that are spread over lines, under the name of JSON lines.
    is_spread = re.match(rf"[\s{_MARKS}]*(\[|\{{ *\n)", file.read(_CHUNK))
    file.seek(0)
    if is_spread:
        yield from read_json(file, name, longest)
        return
    first, blanks = 1, BlankLines()
    while text := file.read(_CHUNK) + file.readline(longest + 1):
        lines = text.removesuffix("\n").split("\n")
        if max(map(len, lines)) > longest:
            number = next(number for number, line in enumerate(lines, first) if len(line) > longest)
            raise too_long(f"{name}, line {number}", longest)
        numbers: Sequence[int] = range(first, first + len(lines))
        first += len(lines)
        if not all(lines := [line.strip().strip(_MARKS).strip() for line in lines]):
            blanks.add(lines.count(""), first - 1, f"{name}, line {first - 1}")
            numbers, lines = list(compress(numbers, lines)), list(filter(None, lines))
        if lines:
            yield _Lines(name, numbers, lines)


def _parse_line(line: str, where: str) -> Record:
    if line[0] != "{":
        hint = "; `jq -c '.[]'` turns a JSON array into such lines" if line[0] == "[" else ""
        raise BadInput(f"{where}: each line must be one JSON object, not {line[:40]!r}{hint}")
    try:
        return parse_json(line, where)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{where}, column {error.colno}: {describe_syntax(error)}; "
            "each line must be one whole JSON object"
        ) from None


def read_json(file: TextIO, name: str, longest: int) -> Blocks:
    """Reads arrays of objects, or objects one after the other, laid out in any way."""
    window = _Window(file, name, longest)
    return in_blocks(_spread_records(window, name), lambda: window.characters)


def _spread_records(window: "_Window", name: str) -> Records:
    while sign := window.peek():
        if sign == "[":
            yield from _array(window)
            continue
        where, record = window.take_object()
        if window.rows == 1 and not window.peek() and (key := _wrapper(record)):
            yield from ((f"{name}, row {n} of '{key}'", row) for n, row in enumerate(record[key], 1))
        else:
            yield where, record


def _wrapper(record: Record) -> str | None:
    """Finds the key of the rows in a file's only object, as in `{"version": 1, "data": [...]}`."""
    if any(key.strip().lower() in ("prompt", "question") for key in record):
        return None
    lists = [key for key in _WRAPPERS if isinstance(record.get(key), list)]
    return lists[0] if len(lists) == 1 and all(isinstance(row, dict) for row in record[lists[0]]) else None


def _array(window: "_Window") -> Iterator[tuple[str, Record]]:
    window.skip_sign()
    while window.peek() != "]":
        yield window.take_object()
        if (sign := window.peek()) == ",":
            window.skip_sign()
        elif sign != "]":
            raise window.unexpected(f"a comma or ] after row {window.rows}")
    window.skip_sign()


class _Window:
    """Holds the part of a file that is being parsed. Python's parser takes whole texts only."""

    def __init__(self, file: TextIO, name: str, longest: int) -> None:
        self._file, self._name, self._longest = file, name, longest
        self._text, self._at = "", 0
        self._line, self._column = 1, 1  # of `_at`
        self.rows = self.characters = 0  # that have been taken

    def peek(self) -> str:
        """Returns the next character that is no white space, or none at the end."""
        skipped = 0
        while True:
            end = _FILLER.match(self._text, self._at).end()  # type: ignore[union-attr]
            if (skipped := skipped + end - self._at) > self._longest:
                raise too_long(f"{self._name}, line {self._line}", self._longest)
            self._move_to(end)
            if end < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip_sign(self) -> None:
        self._move_to(self._at + 1)

    def take_object(self) -> tuple[str, Record]:
        if self.peek() != "{":
            raise self.unexpected("a row, which is a JSON object")
        self.rows += 1
        where = f"{self._name}, row {self.rows} (line {self._line})"
        while True:
            try:
                record, end = _decode(self._text, self._at, where)
                break
            except json.JSONDecodeError as error:
                # The window may end within a string, or within a word such as -Infinity.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and len(self._text) - self._at > self._longest:
                    raise too_long(where, self._longest) from None
                if not (is_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise BadInput(
                        f"{self._name}, row {self.rows} (line {self._line}, column {self._column}): "
                        f"{describe_syntax(error)}"
                    ) from None
        if end - self._at > self._longest:
            raise too_long(where, self._longest)
        self.characters += end - self._at
        self._move_to(end)
        return where, record

    def unexpected(self, wanted: str) -> BadInput:
        found = self._text[self._at : self._at + 40]
        return BadInput(
            f"{self._name}, line {self._line}, column {self._column}: expected {wanted}, "
            f"not {repr(found) if found else 'the end of the file'}"
        )

    def _move_to(self, end: int) -> None:
        if (last_break := self._text.rfind("\n", self._at, end)) < 0:
            self._column += end - self._at
        else:
            self._line += self._text.count("\n", self._at, end)
            self._column = end - last_break
        self._at = end

    def _read_more(self) -> bool:
        """It doubles what is unread, so a long row is parsed only a few times."""
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
