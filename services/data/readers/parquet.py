"""Parquet files, in batches that fit in memory however well the file is packed."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow
import pyarrow.compute
from pyarrow.parquet import ColumnChunkMetaData, ParquetFile, RowGroupMetaData

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.arrow import ARROW_FAULTS, BATCH_ROWS, read_batches, without_dictionaries
from paceline.services.data.readers.blocks import Blocks
from paceline.services.data.readers.records import too_long
from paceline.services.data.readers.unpacking import PARQUET_RATIO, UnpackingBudget

_BATCH_BYTES = 2**27
_VALUE_BYTES = 8  # A value takes about this much in memory, even if a run of them takes nothing in the file.


def read_parquet(path: Path, longest: int, budget: UnpackingBudget) -> Blocks:
    try:
        with path.open("rb") as file:
            reader = _Reader(file, path)
            reader.check_declared_sizes(longest)
            yield from read_batches(reader.batches(reader.batch_rows(longest), budget), str(path), longest)
    except ARROW_FAULTS as error:
        raise BadInput(f"{path} is not a readable parquet file: {error}") from None


class _Reader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        # Without a buffer, a whole row group is read at once.
        self._parquet = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        metadata = self._parquet.metadata
        self._groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]

    def check_declared_sizes(self, longest: int) -> None:
        """A page is unpacked whole, so these must be checked before one is read."""
        budget, first = UnpackingBudget(), 1
        for group in self._groups:
            chunks = _chunks(group)
            packed = sum(chunk.total_compressed_size for chunk in chunks)
            unpacked = group.total_byte_size + _VALUE_BYTES * sum(chunk.num_values for chunk in chunks)
            budget.charge(self._path, PARQUET_RATIO, packed=packed, unpacked=unpacked, rows=group.num_rows)
            if unpacked > max(_BATCH_BYTES, longest * group.num_rows):
                raise too_long(f"{self._path}, from row {first}", longest, "bytes")
            first += group.num_rows

    def batch_rows(self, longest: int) -> int:
        """Batches shrink where rows are large, so that one past the limit is met before memory runs out."""
        stored = max((group.total_byte_size // max(1, group.num_rows) for group in self._groups), default=0)
        usual = max(1, min(BATCH_ROWS, longest // max(1, stored)))
        repeated = max(map(self._repeated_bytes, range(len(self._groups))), default=0)
        if (safe := _BATCH_BYTES // max(1, repeated)) >= usual:
            return usual
        if not safe:
            raise BadInput(
                f"{self._path}: a row may unpack to {repeated:,} bytes, and {longest:,} are the limit; "
                "remove the longest values, or store it as JSON lines"
            )
        # The bound is loose, and small batches are slow. So they are kept only if rows are that large.
        most = _BATCH_BYTES // math.ceil(usual / safe)
        return safe if any(batch.nbytes > most for batch in self.batches(safe, UnpackingBudget())) else usual

    def batches(self, rows: int, budget: UnpackingBudget) -> Iterator[pyarrow.RecordBatch]:
        row_bytes = self._path.stat().st_size / max(1, self._parquet.metadata.num_rows)
        for batch in map(without_dictionaries, self._parquet.iter_batches(rows, use_threads=False)):
            packed = row_bytes * len(batch)
            budget.charge(self._path, PARQUET_RATIO, packed=packed, unpacked=batch.nbytes, rows=len(batch))
            yield batch

    def _repeated_bytes(self, index: int) -> int:
        """Bounds a row group's average row, as if each value were the longest in its column's dictionary."""
        group, total = self._groups[index], 0
        for chunk in _chunks(group):
            if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and group.num_rows:
                longest = chunk.total_uncompressed_size
                # Most dictionaries are too small to be worth reading.
                if longest * chunk.num_values * BATCH_ROWS > _BATCH_BYTES * group.num_rows:
                    longest = self._longest_in_dictionary(index, chunk.path_in_schema)
                total += longest * chunk.num_values
        return total // max(1, group.num_rows)

    def _longest_in_dictionary(self, group: int, column: str) -> int:
        """A column that is read as a dictionary brings all of that with its first row."""
        options = {"metadata": self._parquet.metadata, "buffer_size": 2**20, "pre_buffer": False}
        parquet = ParquetFile(self._file, read_dictionary=[column], **options)
        first = next(parquet.iter_batches(1, [group], [column], use_threads=False))
        return max(map(_longest_entry, first.columns), default=0)


def _chunks(group: RowGroupMetaData) -> list[ColumnChunkMetaData]:
    return [group.column(index) for index in range(group.num_columns)]


def _longest_entry(array: pyarrow.Array) -> int:
    if isinstance(array, pyarrow.DictionaryArray):
        return pyarrow.compute.max(pyarrow.compute.binary_length(array.dictionary)).as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return max(map(_longest_entry, array.flatten()), default=0)
    return _longest_entry(array.values) if pyarrow.types.is_nested(array.type) else 0
