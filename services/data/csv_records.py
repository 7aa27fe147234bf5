"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from protocol.errors import BadInput
from protocol.text_files import open_text
from services.data.records import BlankLines, Cells, Records, repeated, too_long

_HEADER_LINES = 50  # how far down the header may be
_INDEX = re.compile(r"(unnamed: \d+(\.\d+)?)?")  # what pandas and R call the row numbers that they add


class _Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]


def read_table(path: Path, longest: int, delimiter: str, known: Collection[str]) -> Records:
    """The header is the first line with a `known` name. `delimiter` is the one to try first."""
    csv.field_size_limit(max(csv.field_size_limit(), longest))
    with open_text(path) as file:
        top = file.read(2**18).split("\n")[:_HEADER_LINES]
    if (header := _find_header(top, delimiter, known)) is None:
        header = _Header(0, delimiter, [])  # Nothing but blank lines can follow.
    names = _names(header.cells)
    if name := repeated(filter(None, names)):
        raise BadInput(f"{path}, line {header.line + 1}: the column '{name}' is given twice")
    width = max((place for place, name in enumerate(names, 1) if name), default=0)
    leading = next((place for place, name in enumerate(names) if name), 0)
    unnamed = [place for place in range(leading, width) if not names[place]]
    blanks = BlankLines()
    with open_text(path) as file:
        rows = _Rows(file, str(path), longest, header)
        for where, cells in rows.read(is_spaced=_is_spaced(top[header.line :], header.delimiter)):
            if not any(map(str.strip, cells)):
                blanks.add(rows.line, where)
                continue
            if len(cells) != width or unnamed:
                _check_cells(cells, names[:width], unnamed, header, where)
            # Joined files repeat their header.
            if cells[width - 1].strip().lower() != names[width - 1] or _names(cells) != names:
                record = Cells(zip(names, cells, strict=False))
                record.pop("", None)
                yield where, record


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
        self.line = 0

    def read(self, *, is_spaced: bool) -> Iterator[tuple[str, list[str]]]:
        lines, delimiter = self._lines(), self._header.delimiter
        for _ in islice(lines, self._header.line + 1):
            pass
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        while True:
            self._first_line, self._size = self.line + 1, 0
            where = f"{self._name}, line {self._first_line}"
            try:
                cells = next(reader, None)
            except csv.Error as error:
                cells = self._unquoted(where, error)
            if cells is None:
                return
            yield where, cells

    def _unquoted(self, where: str, error: csv.Error) -> list[str]:
        """Many tools write TSV without quoting, so a cell there may just begin with a quotation."""
        is_unclosed = "end of data" in str(error)
        if self._header.delimiter == "\t" and self.line == self._first_line and not is_unclosed:
            return self._latest.rstrip("\n").split("\t")
        if is_unclosed:
            raise BadInput(f'{where}: a quote opens in this row and never closes; write "" for one in a cell')
        raise BadInput(
            f"{where}: text follows a cell's closing quote in line {self.line}: {self._latest[:80]!r}; "
            'put the whole cell in quotes, and write "" for each quote in it'
        )

    def _lines(self) -> Iterator[str]:
        while line := self._file.readline(self._longest + 1):
            self.line, self._size = self.line + 1, self._size + len(line)
            if self._size > self._longest:
                raise too_long(f"{self._name}, line {self._first_line}", self._longest)
            self._latest = line.rstrip("\x1a")  # Old Windows tools end with Ctrl-Z.
            yield self._latest.lstrip("\ufeff") if self.line == self._first_line else self._latest
