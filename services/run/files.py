"""Writes files so that a crash leaves the old content or the new, and reads files of records.

Records can be read from any step while the job appends to them, in a time that does not grow with the file.
"""

import itertools
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from pydantic import ValidationError

from paceline.protocol.errors import BadInput
from paceline.protocol.records import FORMAT_VERSION, Record
from paceline.workers.runtime.flushing import flush_folder, flush_to_disk

Kind = TypeVar("Kind", bound=Record)
_SCRATCH = ".paceline-partial"  # Only what has this suffix may be deleted unseen.
_TAIL_BYTES = 2**16


class NewerFormat(BadInput):
    """This is no damage, so nothing may be set aside or overwritten because of it."""


class _Versioned(Record):
    format_version: int = FORMAT_VERSION


def replace_text(path: Path, text: str | Iterable[str]) -> None:
    partial = _scratch_for(path)
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        flush_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Fill the yielded folder; it takes `path`'s place only once it is whole and on the disk."""
    with scratch_folder(path) as partial:
        yield partial
        flush_folder(partial)
        if path.exists():
            set_aside(path, "replaced")
        partial.rename(path)
        flush_to_disk(path.parent)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder beside `path`, which is deleted after the block unless that renames it."""
    shutil.rmtree(partial := _scratch_for(path), ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """Deletes the scratch folders that a crash left."""
    for abandoned in folder.glob(f".*{_SCRATCH}/"):
        shutil.rmtree(abandoned)


def remove_written(folder: Path, names: Iterable[str]) -> None:
    """Deletes the named files, and the folder if it holds no other. Any others stay, in `NAME.kept`.

    It is renamed first, so that what is half deleted never looks whole.
    """
    ours = {Path(name) for name in names}
    subfolders = {parent for name in ours for parent in name.parents}
    found = {path.relative_to(folder) for path in folder.rglob("*")}
    if folder.is_symlink():  # Someone has moved it elsewhere, to keep it.
        set_aside(folder, "kept")
    elif found <= ours | subfolders:
        shutil.rmtree(folder.rename(_scratch_for(folder)))
    else:
        kept = set_aside(folder, "kept")
        for name in ours & found:
            (kept / name).unlink()


def separate_from_links(path: Path) -> None:
    """A copy made with hard links, as by `cp -al`, must not change when its twin is appended to."""
    if path.is_file() and path.stat().st_nlink > 1:
        Path(shutil.copy2(path, _scratch_for(path))).replace(path)


def set_aside(path: Path, reason: str) -> Path:
    return path.rename(unused_name(path.with_name(f"{path.name}.{reason}")))


def unused_name(path: Path) -> Path:
    """Returns `path`, or else the first of `path-2`, `path-3` and so on that nothing has."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def _scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}{_SCRATCH}")


def read_record(path: Path, kind: type[Kind]) -> Kind:
    text = path.read_bytes()
    # The version comes first, as a newer format may have other fields.
    if (version := parse_record(text, _Versioned, str(path)).format_version) > FORMAT_VERSION:
        raise NewerFormat(f"{path} has format {version}, from a newer Paceline; upgrade")
    return parse_record(text, kind, str(path))


def append_records(path: Path, records: Iterable[Record]) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(f"{record.model_dump_json()}\n" for record in records)
    except OSError:
        # A full disk leaves half a line. The next record would join it, and no resume could read the file.
        with suppress(OSError):
            os.truncate(path, size)
        raise


def drop_unfinished_line(path: Path) -> None:
    """A crash may have left one, and the next record would join it."""
    if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)


def read_lines(path: Path, kind: type[Kind]) -> Iterator[tuple[Kind, str]]:
    """Yields each record with its line. A last line that is unfinished is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                yield parse_record(line, kind, f"{path}, line {number},"), line.decode()


def read_records(path: Path, kind: type[Kind]) -> list[Kind]:
    return [record for record, _ in read_lines(path, kind)]


def parse_record(text: bytes, kind: type[Kind], where: str) -> Kind:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise BadInput(f"{where} is damaged: {error.errors()[0]['msg']}") from None


class Line(NamedTuple):
    text: bytes
    end: int  # the offset of the next


class _OfStep(Record):
    step: int


def lines_from(path: Path, offset: int) -> Iterator[Line]:
    """Yields the whole lines that start at or after the offset."""
    if path.exists():
        with path.open("rb") as file:
            yield from _lines(file, offset)


def records_from(path: Path, kind: type[Kind], offset: int) -> Iterator[tuple[Kind, int]]:
    """Yields each record with the offset of the next."""
    return ((_parse(path, line, kind), line.end) for line in lines_from(path, offset))


def records_after(path: Path, kind: type[Kind], step: int) -> Iterator[Kind]:
    return (record for record, _ in records_from(path, kind, end_of_step(path, step)))


def end_of_step(path: Path, step: int) -> int:
    """Finds the offset after the last whole line of this step or an earlier one, by bisection."""
    if not path.exists():
        return 0
    with path.open("rb") as file:
        low, high = 0, file.seek(0, 2)
        while low < high:
            middle = (low + high) // 2
            line = next(_lines(file, middle), None)
            if line is None or _parse(path, line, _OfStep).step > step:
                high = middle
            else:
                low = line.end
        return low


def last_step(path: Path, before: int | None = None) -> int | None:
    if not path.exists():
        return None
    end, span = path.stat().st_size if before is None else end_of_step(path, before - 1), _TAIL_BYTES
    while True:
        tail = lines_from(path, max(0, end - span))
        if lines := list(itertools.takewhile(lambda line: line.end <= end, tail)):
            return _parse(path, lines[-1], _OfStep).step
        if span >= end:
            return None
        span *= 4


def _lines(file: BinaryIO, offset: int) -> Iterator[Line]:
    if offset >= file.seek(0, 2):
        return
    file.seek(max(0, offset - 1))
    if offset and not file.readline().endswith(b"\n"):
        return
    end = file.tell()
    for text in file:
        if not text.endswith(b"\n"):
            return
        end += len(text)
        if text.strip():
            yield Line(text, end)


def _parse(path: Path, line: Line, kind: type[Kind]) -> Kind:
    return parse_record(line.text, kind, f"{path}, at byte {line.end - len(line.text):,},")


def add_secrets(script: Path, secrets: dict[str, str]) -> None:
    """Adds variables to a shell script that only its owner can read."""
    earlier = script.read_text(encoding="utf-8") if script.exists() else ""
    line = shlex.join(["export", *(f"{name}={value}" for name, value in secrets.items())]) + "\n"
    if secrets and not earlier.endswith(line):
        write_private(script, earlier + line)


def write_private(path: Path, text: str) -> None:
    """The file has mode 600 from its first byte on, whatever the umask, and appears only once it is whole."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    Path(partial).replace(path)
