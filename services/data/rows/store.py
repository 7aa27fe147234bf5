"""A job's rows, checked once, then kept in a temporary file with a few numbers each in memory."""

import hashlib
import pickle
import tempfile
import weakref
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, starmap
from typing import Any, overload

import numpy as np

from paceline.protocol.config.algorithms.base import RowKind
from paceline.protocol.config.data import SourceSpec
from paceline.protocol.errors import JobFailed
from paceline.services.data.media.markers import folder_of_files, media_columns
from paceline.services.data.readers.blocks import Block
from paceline.services.data.readers.columns import spellings
from paceline.services.data.readers.records import Record
from paceline.services.data.readers.sources import read_blocks
from paceline.services.data.rows.conventions import implies_chat, standardise
from paceline.services.data.rows.examples import Example, to_example
from paceline.services.data.rows.length_bounds import (
    FORM_MARKS,
    LengthBound,
    example_bound,
    prompt_bound,
    with_media,
)
from paceline.services.data.rows.prompt_rows import row_fields, to_row, with_system
from paceline.services.data.rows.regular_blocks import regular_examples, regular_prompts
from paceline.services.data.rows.turns import OPTION_COLUMNS, template_options

Placed = tuple[str, Any]  # a place, and a `Row` or an `Example`
_IN_MEMORY_BYTES = 2**23


class RowStore(Sequence[Placed]):
    """It holds a copy, so the user's files may change or go while the job runs."""

    def __init__(
        self,
        sources: Sequence[SourceSpec],
        kind: RowKind | None,
        *,
        chat: bool | None,
        held_out: bool = False,
        limit: int | None = None,  # rows of each source
    ) -> None:
        self.sources, self.kind, self._chat = sources, kind, chat
        self.source_ends: list[int] = []
        self.has_media = False
        self.implies_chat = False  # whether the columns of any row have sent its text to the chat template
        self.keys = bytearray()  # 8 bytes of a hash of each row's text
        self.file_keys = array("q")  # of what a row shows, or 0; good in this process only, like the next
        self.forms = array("q")  # hashes
        self.prompt_bytes, self.row_bytes = array("i"), array("i")
        self.marks = bytearray()  # whether a label is true, or a pair's sides are the same
        self.form_digest, self.content_checksum = hashlib.sha256(), 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._first_rows, self._offsets = array("q"), array("q")  # of each block
        self._latest: tuple[int, Block] | None = None
        for source in sources:
            blocks = read_blocks(source, held_out=held_out)
            end = None if limit is None else len(self) + limit
            while len(self) != end and (block := next(blocks, None)):
                self._add(block, len(block) if end is None else min(len(block), end - len(self)))
            self.source_ends.append(len(self))

    def __len__(self) -> int:
        return len(self.forms)

    @overload
    def __getitem__(self, index: int) -> Placed: ...
    @overload
    def __getitem__(self, index: slice) -> list[Placed]: ...
    def __getitem__(self, index: int | slice) -> Placed | list[Placed]:
        if isinstance(index, slice):
            return list(self.select(range(len(self))[index]))
        return next(self.select([range(len(self))[index]]))

    def __iter__(self) -> Iterator[Placed]:
        return self.select(range(len(self)))

    def row_keys(self) -> np.ndarray:
        """Rows with the same text and files have the same key."""
        return np.frombuffer(self.keys, np.uint64) ^ np.frombuffer(self.file_keys, np.uint64)

    def select(self, rows: Iterable[int]) -> Iterator[Placed]:
        """It is quickest in ascending order, where neighbours are fetched together."""
        for end, together in groupby(map(int, rows), partial(bisect_right, self._first_rows)):
            places = [row - self._first_rows[end - 1] for row in together]
            yield from starmap(self._item, self._block(end - 1).records(places))

    def _block(self, number: int) -> Block:
        if self._latest is None or self._latest[0] != number:
            self._file.seek(self._offsets[number])
            self._latest = number, pickle.load(self._file)
        return self._latest[1]

    def _item(self, where: str, record: Record) -> Placed:
        parsed = self._parsed(where, record)
        return where, parsed if self.kind else to_row(*parsed)

    def _parsed(self, where: str, record: Record) -> Any:
        chat = self._is_chat(record, where)
        standardise(record, self.kind, where)
        if self.kind:
            return to_example(record, self.kind, chat, where)
        return *with_system(row_fields(record, where), chat=chat), chat

    def _is_chat(self, record: Record, where: str) -> bool:
        if self._chat is not None:
            return self._chat
        self.implies_chat |= (chat := implies_chat(record, self.kind, where))
        return chat

    def _add(self, block: Block, count: int) -> None:
        texts, forms, prompt_bytes, row_bytes = zip(*self._length_bounds(block, count), strict=True)
        self._first_rows.append(len(self))
        self._offsets.append(self._file.tell())
        self.keys += b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts])
        self.forms.extend(map(hash, forms))
        self.file_keys.extend([0] * (len(self) - len(self.file_keys)))
        self.prompt_bytes.extend(prompt_bytes)
        self.row_bytes.extend(row_bytes)
        self.form_digest.update(("\n".join(forms) + "\n").translate(FORM_MARKS).encode())
        self.content_checksum = zlib.crc32(block.content(), self.content_checksum)
        try:
            pickle.dump(block, self._file, pickle.HIGHEST_PROTOCOL)
        except OSError as error:
            raise JobFailed(
                f"cannot keep a copy of the rows in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with room for them"
            ) from None

    def _length_bounds(self, block: Block, count: int) -> list[LengthBound]:
        """It checks the block's first `count` rows, and marks them."""
        columns = block.columns() if count == len(block) else None
        names = spellings(columns.names).keys() if columns else set()
        if names & {"system", *OPTION_COLUMNS}:
            columns = None
        # The shortcut takes only blocks whose prompts are all given, so the names of their columns decide.
        chat = columns is not None and self._is_chat(dict.fromkeys(names, True), "a row")
        if self.kind is None and columns and (prompts := regular_prompts(columns)):
            return [prompt_bound(prompt, form=self._form_of_text(chat)) for prompt in prompts]
        parsed = ((where, self._parsed(where, record)) for where, record in block.records(range(count)))
        if self.kind is None:
            return [self._bound_of_prompt(where, *fields) for where, fields in parsed]
        if columns and (examples := regular_examples(columns, self.kind, chat=chat)):
            self._mark(examples)
            return list(map(example_bound, examples))
        placed = list(parsed)
        self._mark([each for _, each in placed])
        return [self._seen(example_bound(each), each.columns or {}, where) for where, each in placed]

    def _bound_of_prompt(
        self, where: str, prompt: Any, answer: Any, others: dict[str, Any], written: Any, chat: bool
    ) -> LengthBound:
        options = template_options(others, where) if chat or not isinstance(prompt, str) else None
        bound = prompt_bound(prompt, others.get("tools"), options, self._form_of_text(chat))
        return self._seen(bound, others, where)

    def _form_of_text(self, chat: bool) -> str:
        """Only where each row decides for itself can the texts of one set differ in this."""
        return "chat" if chat and self._chat is None else ""

    def _mark(self, examples: list[Example]) -> None:
        if self.kind == "pair":
            self.marks.extend([each.completions[0] == each.completions[1] for each in examples])
        else:
            self.marks.extend([bool(each.label) for each in examples])

    def _seen(self, bound: LengthBound, columns: dict[str, Any], where: str) -> LengthBound:
        files = media_columns(columns)
        self.has_media |= bool(files)
        self.file_keys.append(hash((repr([*files.values()]), folder_of_files(files, where))) if files else 0)
        return with_media(bound, files) if files else bound
