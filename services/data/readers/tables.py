"""CSV and TSV as spreadsheets save them. Every cell stays text.

The first lines give the header and the delimiter. A table that can be read in two ways is refused.
"""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import NamedTuple, TextIO

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.blocks import Block, Blocks, Columns, chunks
from paceline.services.data.readers.columns import LEADING_NAMES
from paceline.services.data.readers.records import BlankLines, Cells, Record, repeated, too_long

_BLOCK_ROWS = 128
HEADER_LINES, TOP_CHARACTERS = 50, 2**18  # how far down the header may be
_DELIMITERS = ",;\t|"
_KNOWN = (*LEADING_NAMES, "answer", "completion", "rejected")
_INDEX = re.compile(r"(unnamed: \d+(\.\d+)?)?")  # what pandas and R call the row numbers that they add
_QUOTED = re.compile(r'(?<![^,;\t|\n]) *"(?:[^"]|"")*+(?:" *(?![^,;\t|\n])|\Z)')
# Decoded text holds no surrogates, so these can stand for the delimiters and line ends within quotes.
_HIDE = str.maketrans(_DELIMITERS + "\n", "\ud800\ud801\ud802\ud803\ud804")
_SHOW = {hidden: shown for shown, hidden in _HIDE.items()}


class Header(NamedTuple):
    line: int  # its last, from 1
    delimiter: str
    cells: list[str]
    is_spaced: bool  # A space follows every delimiter, the header's too, and so is no part of a cell.


class _TopLine(NamedTuple):
    line: int  # its last, from 1
    text: str  # with what quotes hold hidden
    delimiter: str
    familiar: int  # how many known names it holds

    def cells(self, delimiter: str) -> list[str]:
        return [cell.translate(_SHOW) for cell in self.text.split(delimiter)]

    @property
    def names(self) -> list[str]:
        return list(filter(None, column_names(self.cells(self.delimiter))))

    def is_spaced(self, delimiter: str) -> bool:
        return all(cell.startswith(" ") for cell in self.cells(delimiter)[1:])


def column_names(cells: list[str]) -> list[str]:
    """The name is empty for a column that has none."""
    names = (cell.strip().strip('\ufeff"').strip().lower() for cell in cells)
    return ["" if _INDEX.fullmatch(name) else name for name in names]


def find_header(top: str, name: str, usual: str, wanted: Collection[str]) -> Header:
    """Finds the first row that names a known or `wanted` column. `usual` is the suffix's delimiter."""
    known = {*_KNOWN, *wanted}
    rows = list(_rows(top, usual, known))
    if not (filled := [row for row in rows if row.names]):
        raise BadInput(f"{name} has no rows, or no header in its first {HEADER_LINES} lines")
    # Without a known name, the rows' own check says which column is missing.
    header = next(_candidates(filled), None) or next((row for row in filled if row.names[1:]), filled[0])
    above, below = rows[: rows.index(header)], rows[rows.index(header) + 1 :]
    if header.familiar:
        _check_delimiter(header, known, name)
        _check_above(header, above, name)
        _check_below(header, below, name)
    delimiter = header.delimiter
    is_spaced = delimiter in header.text and all(row.is_spaced(delimiter) for row in (header, *below[:1]))
    cells = next(csv.reader([header.text.translate(_SHOW)], delimiter=delimiter, skipinitialspace=is_spaced))
    return Header(header.line, delimiter, cells, is_spaced)


def _rows(top: str, usual: str, known: set[str]) -> Iterator[_TopLine]:
    """Reads each line with the delimiter that gives it a known name, and then the most cells."""
    line = 0
    for text in _QUOTED.sub(lambda cell: cell[0].translate(_HIDE), top).split("\n", HEADER_LINES):
        if line >= HEADER_LINES:
            return
        line += 1 + text.translate(_SHOW).count("\n")
        readings = (_read(line, text, delimiter, known) for delimiter in usual + _DELIMITERS)
        yield max(readings, key=lambda row: (row.familiar > 0, row.text.count(row.delimiter)))


def _read(line: int, text: str, delimiter: str, known: set[str]) -> _TopLine:
    row = _TopLine(line, text, delimiter, 0)
    return row._replace(familiar=len(known.intersection(row.names)))


def _candidates(filled: list[_TopLine]) -> Iterator[_TopLine]:
    """A title may hold a known name, such as "Question". The header under it is too wide to be its row."""
    for number, row in enumerate(filled):
        width = max(place for place, name in enumerate(column_names(row.cells(row.delimiter)), 1) if name)
        wider = (each for each in filled[number + 1 :] if "".join(each.cells(row.delimiter)[width:]).strip())
        # A title that is padded with empty cells may have further such lines under it.
        is_padded = width == 1 and len(row.cells(row.delimiter)) > 1
        following = next(wider, None)
        is_title = (
            following
            and following.familiar >= row.familiar
            and (is_padded or following is filled[number + 1])
        )
        if row.familiar and not is_title:
            yield row


def _check_delimiter(header: _TopLine, known: set[str], name: str) -> None:
    present = [delimiter for delimiter in _DELIMITERS if delimiter in header.text]
    fitting = [each for each in present if _read(header.line, header.text, each, known).familiar]
    if len(fitting) > 1:
        raise BadInput(
            f"{name}, line {header.line}: both {fitting[0]!r} and {fitting[1]!r} could be the delimiter; "
            "put quotes around the column names"
        )


def _check_above(header: _TopLine, above: list[_TopLine], name: str) -> None:
    """What is skipped as a title must not be the top of a table whose own header has no known name."""
    if fence := next((row for row in above if row.text.startswith("```")), None):
        raise BadInput(f"{name}, line {fence.line}: remove the Markdown fence around the table")
    adjoining = [
        row for row in takewhile(lambda row: row.names, above[::-1]) if not row.text.startswith("# ")
    ]
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in header.text]
    if delimiters:
        filling = [row for row in above if any(_is_alike(row, header, each) for each in delimiters)]
        # Above an empty row, pairs of a label and a value are a title. Several wider lines are a table.
        is_table = len(filling) > 1 and len(header.names) > 2
        alike = [row for row in filling[::-1] if row in adjoining or (is_table and row.text[:2] != "# ")]
    else:  # Any line could be a row of one column. Only a single line of several words is taken for a title.
        alike = adjoining[1:] or [row for row in adjoining if len(row.text.split()) == 1]
    if alike:
        raise _ambiguous_header(name, alike[-1], header, "name its columns in data.columns")


def _is_alike(row: _TopLine, header: _TopLine, delimiter: str) -> bool:
    """A spreadsheet pads a title with empty cells, and a typed one has a space after each comma."""
    cells = row.cells(delimiter)
    is_prose = row.is_spaced(delimiter) and not header.is_spaced(delimiter)
    names = column_names(header.cells(delimiter))
    last = max((place for place, name in enumerate(names) if name), default=-1)  # A line may end in a comma.
    return len(cells) == len(names) and bool(column_names(cells)[last]) and not is_prose


def _check_below(header: _TopLine, below: list[_TopLine], name: str) -> None:
    """A better header that opens the rows, or follows an empty one, may stand under a title."""
    for before, row in zip([header, *below], below, strict=False):
        if row.familiar > header.familiar and (before is header or not before.names):
            raise _ambiguous_header(name, header, row, f"move the row in line {row.line} further down")


def _ambiguous_header(name: str, first: _TopLine, second: _TopLine, advice: str) -> BadInput:
    return BadInput(
        f"{name}: the header could be line {first.line} or line {second.line}; if it is line {first.line}, "
        f"{advice}, and otherwise remove the lines above line {second.line}"
    )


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
    """Drops blank rows, and the headers that joined files repeat."""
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
    """Reads the rows below the header. It feeds the parser itself, to bound a row that spans lines."""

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
