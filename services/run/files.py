"""Writing files so that a crash leaves the old content or the new, and reading what a crash left."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from protocol.errors import BadInput
from protocol.records import Record

Kind = TypeVar("Kind", bound=Record)


def replace_text(path: Path, text: str | Iterable[str]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.writelines([text] if isinstance(text, str) else text)
    partial.replace(path)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Fill the yielded folder; it takes `path`'s place only once it is whole and on the disk."""
    partial, old = path.with_name(f"{path.name}.partial"), path.with_name(f"{path.name}.old")
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            flush_to_disk(written)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if path.exists():
        path.rename(old)
    partial.rename(path)
    flush_to_disk(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_record(path: Path, kind: type[Kind]) -> Kind:
    return _parse(path.read_bytes(), kind, str(path))


def append_records(path: Path, records: Iterable[Record]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{record.model_dump_json()}\n" for record in records)


def read_lines(path: Path, kind: type[Kind]) -> Iterator[tuple[Kind, str]]:
    """Each record with its line. A last line that is still being written, or never was finished, is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                yield _parse(line, kind, f"{path}, line {number},"), line.decode()


def read_records(path: Path, kind: type[Kind]) -> list[Kind]:
    return [record for record, _ in read_lines(path, kind)]


def _parse(text: bytes, kind: type[Kind], where: str) -> Kind:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise BadInput(f"{where} is damaged: {error.errors()[0]['msg']}") from None
