"""Arrow batches, as parquet files and `datasets` give them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.ipc

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.blocks import Block, Blocks, Columns
from paceline.services.data.readers.json_files import parse_json
from paceline.services.data.readers.records import MAX_NESTING, Record, Records, repeated, too_deep, too_long

BATCH_ROWS, _BLOCK_BYTES = 1024, 2**19
_ROWS_PER_CALL = 16  # Converting this many rows takes about as long as calling for one.
ARROW_FAULTS = (pyarrow.ArrowException, ValueError, OverflowError)


@dataclass
class _Batch(Block):
    name: str
    first: int
    rows: int
    stream: bytes  # A pickled slice would carry all of the table that it is cut from.

    def __len__(self) -> int:
        return self.rows

    def record(self, place: int) -> tuple[str, Record]:
        return next(self.records([place]))

    def records(self, places: Sequence[int] | None = None) -> Records:
        places = range(self.rows) if places is None else places
        start, stop = min(places), max(places) + 1
        if stop - start > _ROWS_PER_CALL * len(places):
            return map(self.record, places)
        return self._records(self._batch()[start:stop], places, start)

    def columns(self) -> Columns | None:
        batch = self._batch()
        return None if any(_holds_json(field.type) for field in batch.schema) else _BatchColumns(batch)

    def content(self) -> bytes:
        return self.stream

    def _batch(self) -> pyarrow.RecordBatch:
        return pyarrow.ipc.open_stream(self.stream).read_next_batch()

    def _records(self, batch: pyarrow.RecordBatch, places: Sequence[int], start: int) -> Records:
        names, columns = batch.schema.names, []
        for name, column in zip(names, batch.columns, strict=True):
            try:
                columns.append(_values(column))
            except ARROW_FAULTS as error:
                raise BadInput(
                    f"{self.name}, from row {self.first + start}, column '{name}': {error}"
                ) from None
        json_columns = [(field.name, field.type) for field in batch.schema if _holds_json(field.type)]
        for place in places:
            where = f"{self.name}, row {self.first + place}"
            record = {name: column[place - start] for name, column in zip(names, columns, strict=True)}
            for name, kind in json_columns:
                record[name] = _decoded(record[name], kind, f"{where}, column '{name}'")
            yield where, record


class _BatchColumns(Columns):
    def __init__(self, batch: pyarrow.RecordBatch) -> None:
        self._batch, self.names = batch, tuple(batch.schema.names)

    def values(self, name: str) -> list[Any]:
        return _values(self._batch[name])

    def types(self, name: str) -> set[type]:
        """One value tells the type of all."""
        column = self._batch[name]
        types = set(map(type, _values(column.drop_null()[:1])))
        return types | {type(None)} if column.null_count else types


def read_batches(batches: Iterable[pyarrow.RecordBatch], name: str, longest: int, first: int = 1) -> Blocks:
    for number, whole in enumerate(batches):
        if number == 0:
            _check_schema(whole.schema, name)
        whole.validate(full=True)
        for batch in _halved(without_dictionaries(whole), min(longest, _BLOCK_BYTES)):
            if batch.nbytes > longest:
                raise too_long(f"{name}, row {first}", longest, "bytes")
            with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), batch.schema) as writer:
                writer.write_batch(batch)
            yield _Batch(name, first, len(batch), sink.getvalue().to_pybytes())
            first += len(batch)


def _halved(batch: pyarrow.RecordBatch, size: int) -> Iterator[pyarrow.RecordBatch]:
    """Halves a batch until each part is within `size` bytes, or is one row."""
    if len(batch) > 1 and batch.nbytes > size:
        yield from _halved(batch[: len(batch) // 2], size)
        yield from _halved(batch[len(batch) // 2 :], size)
    elif len(batch):
        yield batch


def without_dictionaries(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
    """Each slice of a categorical column would count, and store, all of its categories."""
    columns = [c.dictionary_decode() if pyarrow.types.is_dictionary(c.type) else c for c in batch.columns]
    return pyarrow.record_batch(columns, names=batch.schema.names)


def _check_schema(schema: pyarrow.Schema, name: str) -> None:
    if twice := repeated(schema.names):
        raise BadInput(f"{name}: the column '{twice}' is given twice")
    for field in schema:
        if _depth(field.type) >= MAX_NESTING:
            raise too_deep(f"{name}, column '{field.name}'")


def _values(column: pyarrow.Array) -> list[Any]:
    # Widened directly, a float32 of 0.1 becomes 0.10000000149, which no completion matches.
    return (column.cast("string").cast("float64") if column.type == pyarrow.float32() else column).to_pylist()


def _children(kind: pyarrow.DataType) -> Iterator[pyarrow.DataType]:
    return (kind.field(place).type for place in range(kind.num_fields))


def _depth(kind: pyarrow.DataType) -> int:
    return max((1 + _depth(child) for child in _children(kind)), default=0)


def _holds_json(kind: pyarrow.DataType) -> bool:
    return isinstance(kind, pyarrow.JsonType) or any(map(_holds_json, _children(kind)))


def _decoded(value: Any, kind: pyarrow.DataType, where: str) -> Any:
    """`datasets` stores values of mixed shapes, such as turns with tool calls, in Arrow's JSON type."""
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type, where) for key, item in value.items()}
    if isinstance(value, list) and not pyarrow.types.is_map(kind):
        return [_decoded(item, kind.value_type, where) for item in value]
    if value is None or not isinstance(kind, pyarrow.JsonType):
        return value
    try:
        return parse_json(value.strip(), where)
    except json.JSONDecodeError:
        raise BadInput(f"{where}: {value[:40]!r} is no JSON, though its type says so") from None
