"""Sending a job's local data and code along with it. Models stay where they are."""

import ast
import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from paceline.protocol.config.data import BUILTIN_DATA, HUB_DATA
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import with_paths
from paceline.protocol.errors import BadInput
from paceline.protocol.rest import MAX_FILES, StoredFile
from paceline.services.client.connection import Connection, NotFound
from paceline.workers.runtime.plugins import packages_around

_WITHOUT_SHIPPING = "put the files on the cluster's storage, and pass --no-ship"


def as_request(job: JobSpec) -> dict[str, Any]:
    return job.model_dump(mode="json", exclude={"output"})


def shipped(
    job: JobSpec, home: Path, extras: Sequence[Path], server: Connection, say: Callable[[str], None]
) -> dict[str, Any]:
    """Uploads what the server lacks, and gives the request. `home` is the job file's folder."""
    found: dict[str, list[Path]] = {}

    def collect(files_of: Callable[[Path], Iterator[Path]]) -> Callable[[str], str]:
        def note(name: str) -> str:
            if name.startswith((BUILTIN_DATA, HUB_DATA)):
                return name
            if files := _bounded(files_of(Path(name))):
                found[name] = files
            elif Path(name).is_relative_to(home):
                raise BadInput(f"{name} does not exist, or holds no file")
            else:
                say(f"{name} is not on this machine, so the cluster must have it")
            return name

        return note

    with_paths(job, source=collect(_matches), code=collect(_with_neighbours), model=str)
    for extra in map(os.path.abspath, extras):
        if not (files := _bounded(_matches(Path(extra)))):
            raise BadInput(f"--with: {extra} does not exist, or holds no file")
        found[extra] = files
    if not (files := _bounded(file for files in found.values() for file in files)):
        return as_request(job)
    packages = [file.parent for file in files if file.name == "__init__.py"]  # Each must keep its name.
    root = Path(os.path.commonpath([each.parent for each in (*files, *map(Path, found), *packages)]))

    def relative(name: str) -> str:
        return f"./{Path(name).relative_to(root).as_posix()}" if name in found else name

    digests = {file.relative_to(root).as_posix(): _upload(file, server) for file in files}
    size = sum(file.stat().st_size for file in files)
    count = "1 file" if len(files) == 1 else f"{len(files):,} files"
    say(f"shipped {count}, {size / 2**20:,.1f} MiB, from {root}")
    return as_request(with_paths(job, source=relative, code=relative, model=str)) | {"files": digests}


def shipped_from_here(extras: Sequence[Path], server: Connection) -> dict[str, str]:
    """Uploads files under their paths from the current folder, and returns their digests."""
    files: list[Path] = []
    for extra in map(Path, map(os.path.abspath, extras)):
        if not extra.is_relative_to(Path.cwd()) or not (found := _bounded(_matches(extra))):
            raise BadInput(f"--with: {extra} holds no file, or lies outside the current folder")
        files += found
    return {file.relative_to(Path.cwd()).as_posix(): _upload(file, server) for file in _bounded(iter(files))}


def _bounded(files: Iterator[Path]) -> list[Path]:
    unique: set[Path] = set()
    for file in files:
        unique.add(file)
        if len(unique) > MAX_FILES:
            raise BadInput(f"a job can ship {MAX_FILES:,} files, and {file} is one more; {_WITHOUT_SHIPPING}")
        if any("\ud800" <= sign <= "\udfff" for sign in str(file)):
            raise BadInput(f"the name {str(file)!r} is not UTF-8; rename the file")
    return sorted(unique)


def _matches(path: Path) -> Iterator[Path]:
    """Expands a file, a folder or a glob. Hidden files are left out, as the readers skip them."""
    root = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110
    if root == path and path.is_file():
        yield path
    elif root.is_dir():
        pattern = "" if root == path else str(path.relative_to(root))
        for each in filter(None, (pattern, os.path.join(pattern, "**"))):  # noqa: PTH118
            matches = (root / name for name in glob.iglob(each, root_dir=root, recursive=True))  # noqa: PTH207
            yield from (match for match in matches if match.is_file() and "__pycache__" not in match.parts)


def _with_neighbours(file: Path) -> Iterator[Path]:
    """Yields the file, its package, what it imports from beside it, and what that imports."""
    seen = {file, *(module for package in packages_around(file)[:1] for module in package.rglob("*.py"))}
    waiting = list(seen) if file.is_file() else []
    while waiting:
        yield (module := waiting.pop())
        for name in _imported_names(module):
            beside = {file.parent / f"{name}.py", *(file.parent / name).rglob("*.py")} - seen
            waiting += filter(Path.is_file, beside)
            seen |= beside


def _imported_names(module: Path) -> Iterator[str]:
    try:
        tree = ast.parse(module.read_bytes(), module)
    except (SyntaxError, ValueError):  # The job names the error, in the cluster's own Python.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= 1:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def _upload(file: Path, server: Connection) -> str:
    with file.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
        try:
            server.get(StoredFile, f"/v1/files/{digest}")
        except NotFound:
            content.seek(0)
            try:
                server.call(StoredFile, "PUT", f"/v1/files/{digest}", content=content)
            except BadInput as error:
                raise BadInput(f"cannot ship {file}: {error}; {_WITHOUT_SHIPPING}") from None
    return digest
