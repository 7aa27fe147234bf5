"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.blocks import Block, Blocks, Columns, chunks
from paceline.services.data.readers.records import BlankLines, Cells, Record, repeated, too_long
from paceline.services.data.readers.table_header import TOP_CHARACTERS, Header, column_names, find_header

_BLOCK_ROWS = 128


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


def read_table(file: TextIO, name: str, longest: int, delimiter: str, wanted: Collection[str]) -> Blocks:
    """`delimiter` is the one to try first, and `wanted` are further names by which the header is known."""
    csv.field_size_limit(max(csv.field_size_limit(), longest, TOP_CHARACTERS))
    header = find_header(file.read(TOP_CHARACTERS), name, delimiter, wanted)
    if twice := repeated(filter(None, names := column_names(header.cells))):
        raise BadInput(f"{name}, line {header.line}: the column '{twice}' is given twice")
    file.seek(0)
    rows = _Rows(file, name, longest, header)
    for chunk in chunks(_under_header(rows.read(), header, name), _BLOCK_ROWS, lambda: rows.characters):
        yield _Table(name, names, chunk)


def _under_header(
    rows: Iterator[tuple[int, list[str]]], header: Header, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Without blank rows, and the headers that joined files repeat."""
    names, blanks = column_names(header.cells), BlankLines()
    if not (named := [place for place, column in enumerate(names) if column]):
        raise BadInput(f"{name}, line {header.line}: the header names no column")
    last, unnamed = named[-1], [place for place in range(named[0], named[-1]) if not names[place]]
    for row in rows:
        line, cells = row
        if len(names) == 1 and len(cells) > 1:  # Such a header shows no delimiter, so this one may be text.
            raise _stray_cell(cells, 1, header, f"{name}, line {line}")
        if not any(map(str.strip, cells)):
            blanks.add(1, line, f"{name}, line {line}")
            continue
        if len(cells) != last + 1 or unnamed:
            _check_cells(cells, names[: last + 1], unnamed, header, f"{name}, line {line}")
        if names[last] not in cells[last].lower() or column_names(cells) != names:
            yield row
        elif _without_mark(cells) != _without_mark(header.cells):
            raise BadInput(
                f"{name}, line {line}: this could be a row, or the header in line {header.line} again; "
                "remove it, or rename a column and map that in data.columns"
            )


def _without_mark(cells: list[str]) -> list[str]:
    """A joined file brings its byte-order mark, behind which the parser sees no quotes."""
    return [cells[0][1:].strip('"'), *cells[1:]] if cells[0].startswith("\ufeff") else cells


def _check_cells(cells: list[str], names: list[str], unnamed: list[int], header: Header, where: str) -> None:
    if len(cells) < len(names):
        raise BadInput(
            f"{where}, column {len(cells) + 1}: the row ends before '{names[-1]}', with {len(cells)} of the "
            f"header's {len(names)} cells; put quotes around text that holds a line break"
        )
    for place in chain(unnamed, range(len(names), len(cells))):
        if cells[place].strip():
            raise _stray_cell(cells, place, header, where)


def _stray_cell(cells: list[str], place: int, header: Header, where: str) -> BadInput:
    return BadInput(
        f"{where}, column {place + 1}: {cells[place][:40]!r} is under no name of the header in line "
        f"{header.line}; name the column, or quote text that holds {header.delimiter!r}"
    )


class _Rows:
    """The rows below the header. It feeds the parser itself, to bound a row that spans lines."""

    def __init__(self, file: TextIO, name: str, longest: int, header: Header) -> None:
        self._file, self._name, self._longest, self._header = file, name, longest, header
        self._first_line, self._size, self._latest = 1, 0, ""
        self._line, self._is_at_end = 0, False
        self.characters = 0  # of the rows so far

    def read(self) -> Iterator[tuple[int, list[str]]]:
        lines, delimiter = self._lines(), self._header.delimiter
        for _ in islice(lines, self._header.line):
            pass
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=self._header.is_spaced, strict=True)
        while True:
            self._first_line, self._size = self._line + 1, 0
            try:
                cells = next(reader, None)
            except csv.Error:
                cells = self._unquoted()
            if cells is None:
                return
            self.characters += self._size
            yield self._first_line, cells

    def _unquoted(self) -> list[str]:
        """Many tools write TSV without quoting, so a cell there may just begin with a quotation."""
        where = f"{self._name}, line {self._first_line}"
        if self._is_at_end:
            raise BadInput(f'{where}: a quote opens in this row and never closes; write "" for one in a cell')
        if self._header.delimiter == "\t" and self._line == self._first_line:
            return self._latest.rstrip("\n").split("\t")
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
        self._is_at_end = True
