"""Parquet files, and the Arrow tables of `datasets`."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from protocol.errors import BadInput
from services.data.json_records import parse_json
from services.data.records import MAX_NESTING, Records, repeated, too_deep, too_long

BATCH_ROWS = 256
_FAULTS = (pyarrow.ArrowException, ValueError, OverflowError)


def read_parquet(path: Path, longest: int) -> Records:
    try:
        with path.open("rb") as file:
            # Without a buffer, a whole row group is read at once.
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from read_batches(parquet.iter_batches(BATCH_ROWS, use_threads=False), str(path), longest)
    except _FAULTS as error:
        raise BadInput(f"{path} is not a readable parquet file: {error}") from None


def read_batches(batches: Iterable[pyarrow.RecordBatch], name: str, longest: int, first: int = 1) -> Records:
    schema, json_columns = None, []
    for batch in batches:
        if batch.schema != schema:
            schema = batch.schema
            _check_schema(schema, name)
            json_columns = [field for field in schema if _holds(field.type, _is_json)]
        if batch.nbytes > longest:
            for place in range(len(batch)):
                if batch.slice(place, 1).nbytes > longest:
                    raise too_long(f"{name}, row {first + place}", longest, "bytes")
        columns = [_values(column) for column in batch.columns]
        names = batch.schema.names
        for number, values in enumerate(zip(*columns, strict=True), first):
            where, record = f"{name}, row {number}", dict(zip(names, values, strict=True))
            for field in json_columns:
                record[field.name] = _decoded(
                    record[field.name], field.type, f"{where}, column '{field.name}'"
                )
            yield where, record
        first += len(batch)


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


def _holds(kind: pyarrow.DataType, test: Callable[[pyarrow.DataType], bool]) -> bool:
    return test(kind) or any(_holds(child, test) for child in _children(kind))


def _is_json(kind: pyarrow.DataType) -> bool:
    return isinstance(kind, pyarrow.JsonType)


def _decoded(value: Any, kind: pyarrow.DataType, where: str) -> Any:
    """`datasets` stores values of mixed shapes, such as turns with tool calls, in Arrow's JSON type."""
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type, where) for key, item in value.items()}
    if isinstance(value, list) and not pyarrow.types.is_map(kind):
        return [_decoded(item, kind.value_type, where) for item in value]
    if value is None or not _is_json(kind):
        return value
    try:
        return parse_json(value.strip(), where)
    except json.JSONDecodeError:
        raise BadInput(f"{where}: {value[:40]!r} is no JSON, though its type says so") from None
