"""A job's rows, read once and checked, then kept in a temporary file with a few numbers each in memory."""

import hashlib
import json
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, overload

from protocol.algorithms.base import RowKind
from protocol.data import SourceSpec
from protocol.errors import JobFailed
from services.data.conventions import standardise
from services.data.examples import Example, to_example
from services.data.outlines import outline_of_example, outline_of_row
from services.data.rows import row_fields, to_row
from services.data.sources import read_sources

Placed = tuple[str, Any]  # a place, and a `Row` or an `Example`
# Rows are pickled in blocks: that is quicker than one by one, and a block is still quick to fetch.
_BLOCK_ROWS, _BLOCK_BYTES = 32, 2**16
_IN_MEMORY_BYTES = 2**23


class RowStore(Sequence[Placed]):
    """A copy, so the user's files may change or go while the job runs."""

    def __init__(
        self,
        sources: Sequence[SourceSpec],
        kind: RowKind | None,
        *,
        chat: bool,
        held_out: bool = False,
        limit: int | None = None,
        verbatim: bool = False,
    ) -> None:
        """`verbatim` leaves out the conventions of other trainers, as stored runs may have."""
        self.sources, self.kind, self._chat, self._verbatim = sources, kind, chat, verbatim
        self.source_ends: list[int] = []
        self.keys = bytearray()  # 8 bytes of a hash of each row's text
        self.forms = array("q")  # hashes, good in this process only
        self.prompt_bytes, self.row_bytes = array("i"), array("i")
        self.marks = bytearray()  # whether a label is true, or a pair's sides are the same
        self.form_digest, self.answer_digest = hashlib.sha256(), hashlib.sha256()
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._first_rows, self._offsets = array("q"), array("q")  # of each block
        self._latest: tuple[int, list[Placed]] = (-1, [])
        for source in sources:
            records = read_sources([source], held_out=held_out)
            self._read(islice(records, None if limit is None else limit - len(self)))
            self.source_ends.append(len(self))

    def __len__(self) -> int:
        return len(self.forms)

    @overload
    def __getitem__(self, index: int) -> Placed: ...
    @overload
    def __getitem__(self, index: slice) -> list[Placed]: ...
    def __getitem__(self, index: int | slice) -> Placed | list[Placed]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        if (block := bisect_right(self._first_rows, row) - 1) != self._latest[0]:
            self._file.seek(self._offsets[block])
            self._latest = block, pickle.load(self._file)
        where, fields = self._latest[1][row - self._first_rows[block]]
        return where, Example(*fields) if self.kind else to_row(*fields)

    def _read(self, records: Iterator[Placed]) -> None:
        """This loop is the start-up time of a large file."""
        kind = self.kind
        fields: Any
        block: list[Placed] = []
        forms, block_bytes = [], 0
        for where, record in records:
            if not self._verbatim:
                standardise(record, kind, where)
            if kind is None:
                fields = row_fields(record, where)
                text, form, prompt_bytes, row_bytes = outline_of_row(*fields)
            else:
                fields = tuple(to_example(record, kind, self._chat, where))
                text, form, prompt_bytes, row_bytes = outline_of_example(*fields)
                self.marks.append(fields[1][0] == fields[1][1] if kind == "pair" else bool(fields[2]))
            self.keys += hashlib.blake2b(text, digest_size=8).digest()
            self.prompt_bytes.append(prompt_bytes)
            self.row_bytes.append(row_bytes)
            forms.append(form)
            block.append((where, fields))
            if (block_bytes := block_bytes + len(text)) > _BLOCK_BYTES or len(block) == _BLOCK_ROWS:
                self._write(block, forms)
                block, forms, block_bytes = [], [], 0
        if block:
            self._write(block, forms)

    def _write(self, block: list[Placed], forms: list[str]) -> None:
        self._first_rows.append(len(self))
        self._offsets.append(self._file.tell())
        self.forms.extend(map(hash, forms))
        # Digests must not depend on where blocks end.
        self.form_digest.update(("\n".join(forms) + "\n").encode())
        answers = [fields[2] if self.kind else fields[1:] for _, fields in block]
        self.answer_digest.update(json.dumps(answers, sort_keys=True, default=str)[1:-1].encode() + b", ")
        try:
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise JobFailed(
                f"cannot keep a copy of the rows in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None
