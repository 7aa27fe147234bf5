"""Files that come with jobs, kept by their SHA-256, so that each travels and is stored once."""

import asyncio
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from fastapi import HTTPException

_UNUSED_SECONDS = 24 * 3600


class Uploads:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.mkdir(exist_ok=True)

    def size(self, digest: str) -> int | None:
        """Asking counts as a use, so that the file is still here when its job comes."""
        try:
            found = (path := self._path / digest).stat()
        except FileNotFoundError:
            return None
        if found.st_nlink == 1:  # A running job would take a new time for a change of its data.
            os.utime(path)
        return found.st_size

    async def receive(self, digest: str, chunks: AsyncIterator[bytes]) -> int:
        await asyncio.to_thread(self._drop_unused)
        with tempfile.NamedTemporaryFile(dir=self._path, suffix=".partial") as file:
            content = hashlib.sha256()
            async for chunk in chunks:
                content.update(chunk)
                await asyncio.to_thread(file.write, chunk)
            if content.hexdigest() != digest:
                raise HTTPException(422, f"the body's SHA-256 is {content.hexdigest()}, not the path's")
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())
            os.fchmod(file.fileno(), 0o444)  # Jobs share it.
            with suppress(FileExistsError):
                _link(Path(file.name), self._path / digest)
            return file.tell()

    def check(self, files: dict[str, str]) -> None:
        if missing := next((name for name, digest in files.items() if self.size(digest) is None), None):
            raise HTTPException(
                422, f"files: {missing!r:.80} is not uploaded; PUT /v1/files/{files[missing]}"
            )

    def place(self, files: dict[str, str], root: Path) -> None:
        self.check(files)
        for name, digest in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            _link(self._path / digest, root / name)

    def _drop_unused(self) -> None:
        for path in self._path.iterdir():
            with suppress(FileNotFoundError):
                if (found := path.stat()).st_nlink == 1 and found.st_mtime < time.time() - _UNUSED_SECONDS:
                    path.unlink()


def _link(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except FileExistsError:
        raise
    except OSError:  # Some shared file systems have no hard links.
        shutil.copy(source, partial := target.with_name(f"{source.name}.copy"))
        partial.replace(target)
