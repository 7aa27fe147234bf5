"""From a file's name to its reader. Each yields plain dictionaries, with where each came from."""

import gzip
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from protocol.errors import BadInput
from protocol.text_files import is_gzip, open_text
from services.data.blocks import Blocks
from services.data.columns import LEADING_NAMES
from services.data.csv_records import read_table
from services.data.json_records import read_json, read_json_lines
from services.data.records import Records

MAX_ROW_CHARACTERS = 2**24
_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES))
# Text packs about 4 to 1, and very repetitive rows 50 to 1.
_PACKED_BYTES, _UNPACKED_BYTES = 2**18, 2**26


def read_records(path: Path) -> Records:
    return (record for block in read_file(path) for record in block.records())


def read_file(path: Path, wanted: Collection[str] = ()) -> Blocks:
    """`wanted` are further names, in lower case, by which a table's header is known."""
    if not (name := path.name.lower()).endswith(SUFFIXES):
        raise BadInput(
            f"{path}: cannot tell the format from the name; it must end in {', '.join(_TEXT_SUFFIXES)}, "
            "one of those and .gz, or .parquet"
        )
    suffix = name.removesuffix(".gz").rpartition(".")[2]
    try:
        if is_gzip(path):
            _refuse_bomb(path)
        if suffix == "parquet":
            from services.data.arrow_records import read_parquet  # pyarrow is slow to import.

            yield from read_parquet(path, MAX_ROW_CHARACTERS)
        elif suffix in ("csv", "tsv"):
            delimiter = "," if suffix == "csv" else "\t"
            yield from read_table(path, MAX_ROW_CHARACTERS, delimiter, {*LEADING_NAMES, *wanted})
        else:
            yield from (read_json if suffix == "json" else read_json_lines)(path, MAX_ROW_CHARACTERS)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is a damaged or incomplete gzip file: {error}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise BadInput(
            f"{path}{_first_bad_byte(path)} is not UTF-8 or UTF-16 text; save it as UTF-8"
            + ' (in Excel, "CSV UTF-8")' * (suffix == "csv")
        ) from None


def _refuse_bomb(path: Path) -> None:
    with path.open("rb", buffering=0) as packed, gzip.open(packed) as file:
        while packed.tell() <= _PACKED_BYTES and file.read(2**20):
            if file.tell() > _UNPACKED_BYTES:
                raise BadInput(
                    f"{path} unpacks to over {_UNPACKED_BYTES // _PACKED_BYTES} times its size, which rows "
                    "of text do not; if it is meant to, unpack it first"
                )


def _first_bad_byte(path: Path) -> str:
    """The decoder works ahead of the reader, so its error knows no line."""
    line = 1
    try:
        with open_text(path, errors="replace") as file:
            for text in iter(partial(file.readline, MAX_ROW_CHARACTERS), ""):
                if (place := text.find("\N{REPLACEMENT CHARACTER}")) >= 0:
                    return f", line {line}, column {place + 1}: this"
                line += text.endswith("\n")
    except (OSError, EOFError, zlib.error, UnicodeError):
        pass
    return ""
