"""Reading part of a file of records, in a time that does not grow with the file. The job may be writing."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from paceline.protocol.records import Record
from paceline.services.run.files import Kind, parse_record

_TAIL_BYTES = 2**16


class Line(NamedTuple):
    text: bytes
    end: int  # the offset of the next


class _OfStep(Record):
    step: int


def lines_from(path: Path, offset: int) -> Iterator[Line]:
    """Whole lines that start at or after the offset."""
    if path.exists():
        with path.open("rb") as file:
            yield from _lines(file, offset)


def records_from(path: Path, kind: type[Kind], offset: int) -> Iterator[tuple[Kind, int]]:
    """Each with the offset of the next."""
    return ((_parse(path, line, kind), line.end) for line in lines_from(path, offset))


def records_after(path: Path, kind: type[Kind], step: int) -> Iterator[Kind]:
    return (record for record, _ in records_from(path, kind, end_of_step(path, step)))


def end_of_step(path: Path, step: int) -> int:
    """The offset after the last whole line of this step or an earlier one, by bisection."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        low, high = 0, file.seek(0, 2)
        while low < high:
            middle = (low + high) // 2
            line = next(_lines(file, middle), None)
            if line is None or _parse(path, line, _OfStep).step > step:
                high = middle
            else:
                low = line.end
        return low


def last_step(path: Path) -> int | None:
    size, span = path.stat().st_size if path.exists() else 0, _TAIL_BYTES
    while not (lines := list(lines_from(path, max(0, size - span)))) and span < size:
        span *= 4
    return _parse(path, lines[-1], _OfStep).step if lines else None


def _lines(file: BinaryIO, offset: int) -> Iterator[Line]:
    if offset >= file.seek(0, 2):
        return
    file.seek(max(0, offset - 1))
    if offset and not file.readline().endswith(b"\n"):
        return
    end = file.tell()
    for text in file:
        if not text.endswith(b"\n"):
            return
        end += len(text)
        if text.strip():
            yield Line(text, end)


def _parse(path: Path, line: Line, kind: type[Kind]) -> Kind:
    return parse_record(line.text, kind, f"{path}, at byte {line.end - len(line.text):,},")
