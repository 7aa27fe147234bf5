"""Readers hand over rows in blocks, which can be checked a column at a time and stored unparsed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from paceline.services.data.readers.records import Record, Records

_Item = TypeVar("_Item")
_CHUNK_CHARACTERS = 2**24


class Columns:
    """Gives a block's values by column. A row that lacks a column has None there."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self.names: tuple[str, ...] = tuple(sorted(set().union(*records)))

    def values(self, name: str) -> list[Any]:
        return [record.get(name) for record in self._records]

    def types(self, name: str) -> set[type]:
        return set(map(type, self.values(name)))


class Block(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, place: int) -> tuple[str, Record]:
        """Returns the record with its place in the file. The caller may change it."""

    @abstractmethod
    def columns(self) -> Columns | None:
        """Returns None if `record` might refuse a row."""

    @abstractmethod
    def content(self) -> bytes:
        """These bytes change with the rows, and not with their file's name."""

    def records(self, places: Sequence[int] | None = None) -> Records:
        return map(self.record, range(len(self)) if places is None else places)


Blocks = Iterator[Block]


@dataclass
class ParsedBlock(Block):
    rows: list[tuple[str, Record]]

    def __len__(self) -> int:
        return len(self.rows)

    def record(self, place: int) -> tuple[str, Record]:
        where, record = self.rows[place]
        return where, type(record)(record)

    def columns(self) -> Columns:
        return Columns([record for _, record in self.rows])

    def content(self) -> bytes:
        return json.dumps([record for _, record in self.rows], default=str).encode()


def in_blocks(records: Records, characters_read: Callable[[], int] = lambda: 0) -> Blocks:
    return map(ParsedBlock, chunks(records, 64, characters_read))


def chunks(
    items: Iterable[_Item], size: int, characters_read: Callable[[], int] = lambda: 0
) -> Iterator[list[_Item]]:
    """A chunk of long items ends early, so that it fits in memory.

    The items before a fault are still handed over, since the caller may want no more than those.
    """
    chunk, end = [], _CHUNK_CHARACTERS
    try:
        for item in items:
            chunk.append(item)
            if len(chunk) == size or characters_read() > end:
                yield chunk
                chunk, end = [], characters_read() + _CHUNK_CHARACTERS
    except Exception:
        if chunk:
            yield chunk
        raise
    if chunk:
        yield chunk
