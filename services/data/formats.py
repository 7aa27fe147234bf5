"""File formats: each yields its records as plain dictionaries, with where each came from."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from protocol.errors import BadInput
from protocol.text_files import open_text

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 32
Records = Iterator[tuple[str, dict[str, Any]]]


class WrittenNumber(float):
    """A JSON number that remembers its digits, so that the answer 1.10 does not become 1.1."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text


def read_records(path: Path) -> Records:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise BadInput(f"{path}: cannot tell the format from the name; it must end in {', '.join(_READERS)}")
    try:
        yield from reader(path)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeError:
        raise BadInput(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _read_jsonl(path: Path) -> Records:
    with open_text(path) as file:
        for number in count(1):
            where = f"{path}, line {number}"
            if not (line := file.readline(MAX_ROW_CHARACTERS + 1)):
                return
            if len(line) > MAX_ROW_CHARACTERS:
                raise BadInput(f"{where}: longer than a row may be ({MAX_ROW_CHARACTERS:,} characters)")
            # Joined files carry a byte-order mark in the middle; old Windows tools end with Ctrl-Z.
            if line := line.strip().strip("\ufeff\x1a"):
                yield where, _parse_line(line, where)


def _parse_line(line: str, where: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise BadInput(f"{where}: the key '{_commonest(key for key, _ in pairs)}' is given twice")
        return record

    try:
        record = json.loads(line, parse_float=WrittenNumber, object_pairs_hook=without_repeats, strict=False)
        if line.count("[") + line.count("{") > MAX_NESTING:
            _check_nesting(record, MAX_NESTING)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        if not line.startswith("{"):
            raise _not_an_object(line, where) from None
        raise BadInput(
            f"{where}, column {error.colno}: {error.msg.removesuffix(' at')} near "
            f"{line[max(0, error.pos - 20) : error.pos + 20]!r}; each line must be one whole JSON object"
        ) from None
    except RecursionError:
        raise BadInput(f"{where}: nested deeper than {MAX_NESTING} levels") from None
    except UnicodeError:
        raise BadInput(f"{where}: a \\u escape holds half of a character") from None
    except ValueError:
        raise BadInput(f"{where}: a number is too long to read; put it in quotes") from None
    if not isinstance(record, dict):
        raise _not_an_object(line, where)
    return record


def _not_an_object(line: str, where: str) -> BadInput:
    hint = "; `jq -c '.[]'` turns a JSON array into such lines" if line.startswith("[") else ""
    return BadInput(f"{where}: each line must be one JSON object, not {line[:40]!r}{hint}")


def _commonest(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def _check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels - 1)


def _read_parquet(path: Path) -> Records:
    import pyarrow
    import pyarrow.parquet

    numbers = count(1)
    try:
        with path.open("rb") as file:
            for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
                if len(set(names := batch.schema.names)) < len(names):
                    raise BadInput(f"{path}: the column '{_commonest(names)}' is given twice")
                # Widened directly, a float32 of 0.1 becomes 0.10000000149, which no completion matches.
                columns = [
                    column.cast("string").cast("float64") if column.type == pyarrow.float32() else column
                    for column in batch.columns
                ]
                for record in pyarrow.record_batch(columns, names).to_pylist():
                    yield f"{path}, row {next(numbers)}", record
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise BadInput(f"{path} is not a readable parquet file: {error}") from None


_READERS: dict[str, Callable[[Path], Records]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".parquet": _read_parquet,
}
