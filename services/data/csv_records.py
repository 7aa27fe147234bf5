"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from protocol.errors import BadInput
from protocol.text_files import open_text
from services.data.blocks import Block, Blocks, Columns, chunks
from services.data.records import BlankLines, Cells, Record, repeated, too_long

_HEADER_LINES, _TOP_CHARACTERS = 50, 2**18  # how far down the header may be
_BLOCK_ROWS = 128
_INDEX = re.compile(r"(unnamed: \d+(\.\d+)?)?")  # what pandas and R call the row numbers that they add


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]


@dataclass
class _Table(Block):
    name: str
    names: list[str]  # empty for a column that is left out
    rows: list[tuple[int, list[str]]]  # each with its first line

    def __len__(self) -> int:
        return len(self.rows)

    def record(self, place: int) -> tuple[str, Record]:
        line, cells = self.rows[place]
        record = Cells(zip(self.names, cells, strict=False))
        record.pop("", None)
        return f"{self.name}, line {line}", record

    def columns(self) -> Columns:
        return _TableColumns(self)

    def content(self) -> bytes:
        return "\0".join(chain(self.names, *(cells for _, cells in self.rows))).encode()


class _TableColumns(Columns):
    def __init__(self, table: _Table) -> None:
        self._table, self.names = table, tuple(filter(None, table.names))

    def values(self, name: str) -> list[str]:
        place = self._table.names.index(name)
        return [cells[place] for _, cells in self._table.rows]


def read_table(path: Path, longest: int, delimiter: str, known: Collection[str]) -> Blocks:
    """The header is the first line with a `known` name. `delimiter` is the one to try first."""
    csv.field_size_limit(max(csv.field_size_limit(), longest, _TOP_CHARACTERS))
    with open_text(path) as file:
        top = file.read(_TOP_CHARACTERS).split("\n")[:_HEADER_LINES]
    if (header := _find_header(top, delimiter, known)) is None:
        raise BadInput(f"{path} has no rows, or no header in its first {_HEADER_LINES} lines")
    if name := repeated(filter(None, names := _names(header.cells))):
        raise BadInput(f"{path}, line {header.line + 1}: the column '{name}' is given twice")
    with open_text(path) as file:
        rows = _Rows(file, str(path), longest, header).read(
            is_spaced=_is_spaced(top[header.line :], header.delimiter)
        )
        for chunk in chunks(_under_header(rows, header, path), _BLOCK_ROWS):
            yield _Table(str(path), names, chunk)


def _under_header(
    rows: Iterator[tuple[int, list[str]]], header: _Header, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Without blank rows, and the headers that joined files repeat."""
    names, blanks = _names(header.cells), BlankLines()
    named = [place for place, name in enumerate(names) if name]
    last, unnamed = named[-1], [place for place in range(named[0], named[-1]) if not names[place]]
    for row in rows:
        line, cells = row
        if not any(map(str.strip, cells)):
            blanks.add(1, line, f"{path}, line {line}")
            continue
        if len(cells) != last + 1 or unnamed:
            _check_cells(cells, names[: last + 1], unnamed, header, f"{path}, line {line}")
        if names[last] not in cells[last].lower() or _names(cells) != names:
            yield row


def _names(cells: list[str]) -> list[str]:
    names = (cell.strip().strip('\ufeff"').strip().lower() for cell in cells)
    return ["" if _INDEX.fullmatch(name) else name for name in names]


def _find_header(lines: list[str], usual: str, known: Collection[str]) -> _Header | None:
    def readings(number: int, line: str) -> Iterator[_Header]:
        for delimiter in dict.fromkeys(usual + ",;\t|"):
            yield _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), []))

    def merit(header: _Header) -> tuple[bool, int]:
        names = list(filter(None, _names(header.cells)))
        return any(name in known for name in names), len(names)

    def cells_merit(header: _Header) -> tuple[bool, int]:
        return merit(header)[0], len(header.cells)

    best = [max(readings(*each), key=cells_merit) for each in enumerate(lines)]
    filled = [header for header in best if merit(header)[1]]
    if not (named := [header for header in filled if merit(header)[0]]):
        return next((header for header in filled if merit(header)[1] > 1), filled[0] if filled else None)
    familiar = [
        len({*_names(header.cells)} & {*known, "answer", "completion", "rejected"}) for header in named
    ]
    named = named[familiar.index(max(familiar)) :]
    # A title may be a column's name, such as "Question". The header then is the very next line with text.
    is_title = merit(named[0])[1] == 1 and named[1:2] == filled[filled.index(named[0]) + 1 :][:1]
    return named[1] if is_title and named[1:] and merit(named[1])[1] > 1 else named[0]


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter, the header's too. Otherwise it is part of its cell."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += islice(csv.reader(io.StringIO("\n".join(lines)), delimiter=delimiter), 2)
    later_cells = [cell for row in rows for cell in row[1:]]
    return bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def _check_cells(cells: list[str], names: list[str], unnamed: list[int], header: _Header, where: str) -> None:
    if len(cells) < len(names):
        raise BadInput(
            f"{where}, column {len(cells) + 1}: the row ends before '{names[-1]}', with {len(cells)} of the "
            f"header's {len(names)} cells; put quotes around text that holds a line break"
        )
    for place in (*unnamed, *range(len(names), len(cells))):
        if cells[place].strip():
            raise BadInput(
                f"{where}, column {place + 1}: {cells[place][:40]!r} is under no name of the header in line "
                f"{header.line + 1}; name the column, or quote text that holds {header.delimiter!r}"
            )


class _Rows:
    """The rows below the header. It feeds the parser itself, to bound a row that spans lines."""

    def __init__(self, file: TextIO, name: str, longest: int, header: _Header) -> None:
        self._file, self._name, self._longest, self._header = file, name, longest, header
        self._first_line, self._size, self._latest = 1, 0, ""
        self._line = 0

    def read(self, *, is_spaced: bool) -> Iterator[tuple[int, list[str]]]:
        lines, delimiter = self._lines(), self._header.delimiter
        for _ in islice(lines, self._header.line + 1):
            pass
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        while True:
            self._first_line, self._size = self._line + 1, 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                cells = self._unquoted(error)
            if cells is None:
                return
            yield self._first_line, cells

    def _unquoted(self, error: csv.Error) -> list[str]:
        """Many tools write TSV without quoting, so a cell there may just begin with a quotation."""
        where, is_unclosed = f"{self._name}, line {self._first_line}", "end of data" in str(error)
        if self._header.delimiter == "\t" and self._line == self._first_line and not is_unclosed:
            return self._latest.rstrip("\n").split("\t")
        if is_unclosed:
            raise BadInput(f'{where}: a quote opens in this row and never closes; write "" for one in a cell')
        raise BadInput(
            f"{where}: text follows a cell's closing quote in line {self._line}: {self._latest[:80]!r}; "
            'put the whole cell in quotes, and write "" for each quote in it'
        )

    def _lines(self) -> Iterator[str]:
        while line := self._file.readline(self._longest + 1):
            self._line, self._size = self._line + 1, self._size + len(line)
            if self._size > self._longest:
                raise too_long(f"{self._name}, line {self._first_line}", self._longest)
            self._latest = line.rstrip("\x1a")  # Old Windows tools end with Ctrl-Z.
            yield self._latest
