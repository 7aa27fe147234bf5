"""From a file's name to its reader. Each yields plain dictionaries, with where each came from."""

import gzip
import io
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path

from paceline.protocol.errors import BadInput
from paceline.protocol.text_files import as_text
from paceline.services.data.readers.blocks import Blocks
from paceline.services.data.readers.json_files import read_json, read_json_lines
from paceline.services.data.readers.tables import read_table
from paceline.services.data.readers.unpacking import UnpackingBudget, open_gzip

MAX_ROW_CHARACTERS = 2**24
TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", *(f"{suffix}.gz" for suffix in TEXT_SUFFIXES))


def read_file(path: Path, wanted: Collection[str], budget: UnpackingBudget) -> Blocks:
    """`wanted` are further names, in lower case, by which a table's header is known."""
    if not (name := path.name.lower()).endswith(SUFFIXES):
        raise BadInput(
            f"{path}: cannot tell the format from the name; it must end in {', '.join(TEXT_SUFFIXES)}, "
            "one of those and .gz, or .parquet"
        )
    try:
        if name.endswith(".parquet"):
            from paceline.services.data.readers.parquet import read_parquet  # pyarrow is slow to import.

            yield from read_parquet(path, MAX_ROW_CHARACTERS, budget)
        else:
            with open_gzip(path, budget) if name.endswith(".gz") else path.open("rb") as file:
                suffix = name.removesuffix(".gz").rpartition(".")[2]
                yield from _read_text(as_text(file), str(path), suffix, wanted)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(
            f"{path} is a damaged or incomplete gzip file: {error}; "
            "if a browser has unpacked it already, take .gz off its name"
        ) from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from None


def _read_text(file: io.TextIOWrapper, name: str, suffix: str, wanted: Collection[str]) -> Blocks:
    with file:
        try:
            if suffix in ("csv", "tsv"):
                yield from read_table(
                    file, name, MAX_ROW_CHARACTERS, "," if suffix == "csv" else "\t", wanted
                )
            else:
                yield from (read_json if suffix == "json" else read_json_lines)(
                    file, name, MAX_ROW_CHARACTERS
                )
        except UnicodeError:
            hint = ' (in Excel, "CSV UTF-8")' if suffix == "csv" else ""
            raise BadInput(
                f"{name}{_first_bad_byte(file)} is not UTF-8 or UTF-16 text; save it as UTF-8{hint}"
            ) from None


def _first_bad_byte(file: io.TextIOWrapper) -> str:
    """The decoder works ahead of the reader, so its error knows no line."""
    file.seek(0)
    file.reconfigure(errors="replace")
    line = 1
    for text in iter(partial(file.readline, MAX_ROW_CHARACTERS), ""):
        if (place := text.find("\N{REPLACEMENT CHARACTER}")) >= 0:
            return f", line {line}, column {place + 1}: this"
        line += text.endswith("\n")
    return ""
