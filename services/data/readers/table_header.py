"""Which line of a table is its header, and which delimiter it uses. Real doubt is refused."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import NamedTuple

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.columns import LEADING_NAMES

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


class _Row(NamedTuple):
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
    """Empty for a column that has none."""
    names = (cell.strip().strip('\ufeff"').strip().lower() for cell in cells)
    return ["" if _INDEX.fullmatch(name) else name for name in names]


def find_header(top: str, name: str, usual: str, wanted: Collection[str]) -> Header:
    """The first row of `top` that names a known or `wanted` column. `usual` is the suffix's delimiter."""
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


def _rows(top: str, usual: str, known: set[str]) -> Iterator[_Row]:
    """Each under the delimiter that gives it a known name, and then the most cells."""
    line = 0
    for text in _QUOTED.sub(lambda cell: cell[0].translate(_HIDE), top).split("\n", HEADER_LINES):
        if line >= HEADER_LINES:
            return
        line += 1 + text.translate(_SHOW).count("\n")
        readings = (_read(line, text, delimiter, known) for delimiter in usual + _DELIMITERS)
        yield max(readings, key=lambda row: (row.familiar > 0, row.text.count(row.delimiter)))


def _read(line: int, text: str, delimiter: str, known: set[str]) -> _Row:
    row = _Row(line, text, delimiter, 0)
    return row._replace(familiar=len(known.intersection(row.names)))


def _candidates(filled: list[_Row]) -> Iterator[_Row]:
    """A title may hold a known name, such as "Question". The header under it is too wide to be its row."""
    for row, following in zip(filled, [*filled[1:], None], strict=True):
        width = max(place for place, name in enumerate(column_names(row.cells(row.delimiter)), 1) if name)
        is_title = (
            following and following.familiar and "".join(following.cells(row.delimiter)[width:]).strip()
        )
        if row.familiar and not is_title:
            yield row


def _check_delimiter(header: _Row, known: set[str], name: str) -> None:
    present = [delimiter for delimiter in _DELIMITERS if delimiter in header.text]
    fitting = [each for each in present if _read(header.line, header.text, each, known).familiar]
    if len(fitting) > 1:
        raise BadInput(
            f"{name}, line {header.line}: both {fitting[0]!r} and {fitting[1]!r} could be the delimiter; "
            "put quotes around the column names"
        )


def _check_above(header: _Row, above: list[_Row], name: str) -> None:
    """What is skipped as a title must not be the top of a table whose own header has no known name."""
    if fence := next((row for row in above if row.text.startswith("```")), None):
        raise BadInput(f"{name}, line {fence.line}: remove the Markdown fence around the table")
    adjoining = [
        row for row in takewhile(lambda row: row.names, above[::-1]) if not row.text.startswith("# ")
    ]
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter in header.text]
    if delimiters:
        alike = [row for row in adjoining if any(_is_alike(row, header, each) for each in delimiters)]
    else:  # Any line could be a row of one column, and a single one above the header is taken for a title.
        alike = adjoining[1:]
    if alike:
        raise _doubt(name, alike[-1], header, "name its columns in data.columns")


def _is_alike(row: _Row, header: _Row, delimiter: str) -> bool:
    """A spreadsheet pads a title with empty cells, and a typed one has a space after each comma."""
    cells = row.cells(delimiter)
    is_prose = row.is_spaced(delimiter) and not header.is_spaced(delimiter)
    return len(cells) == len(header.cells(delimiter)) and bool(column_names(cells)[-1]) and not is_prose


def _check_below(header: _Row, below: list[_Row], name: str) -> None:
    """A better header that opens the rows, or follows an empty one, may stand under a title."""
    for before, row in zip([header, *below], below, strict=False):
        if row.familiar > header.familiar and (before is header or not before.names):
            raise _doubt(name, header, row, f"move the row in line {row.line} further down")


def _doubt(name: str, first: _Row, second: _Row, cure: str) -> BadInput:
    return BadInput(
        f"{name}: the header could be line {first.line} or line {second.line}; if it is line {first.line}, "
        f"{cure}, and otherwise remove the lines above line {second.line}"
    )
