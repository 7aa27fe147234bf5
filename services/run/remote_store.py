"""Copies of a run's checkpoints and exports in object storage, from which a lost run folder can be rebuilt.

Object stores cannot rename a folder, so there a checkpoint is committed by its manifest, which goes up last.
A policy may allow only the URL's prefix. So no request names the bucket itself, nor a missing object, for
which S3 would then answer that access is denied.
"""

import asyncio
import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Self

from fsspec.implementations.local import LocalFileSystem

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import CheckpointManifest
from paceline.services.run.checkpoints import (
    MANIFEST,
    list_checkpoints,
    newest_usable,
    read_manifest,
    saved_steps,
    step_of,
    verified,
)
from paceline.services.run.files import NewerFormat, parse_record, replace_text, replacing_folder, set_aside
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import RunLogger
from paceline.services.run.retention import Keep, kept_steps, ranking_figure
from paceline.workers.runtime.checkpoint_files import open_url

_OWNER = "owner"  # the id of the run that writes here
_EXPORTS = "exports"  # by step, and never pruned: other jobs may build on one
_SHARD = re.compile(r"\w+/(__\d+_\w+\.distcp|\.metadata)")  # An upload that was cut off has no manifest.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az"}  # Making a folder there would create its bucket.
# Two uploads to one URL would prune each other.
_UPLOAD_LOCKS: dict[str, threading.Lock] = defaultdict(threading.Lock)


class UploadFailed(JobFailed):
    pass


class RemoteStore:
    def __init__(self, url: str, folder: RunFolder) -> None:
        self.url, self._folder = url, folder
        try:
            self._files, self._root = open_url(url)
        except (ImportError, ValueError) as error:
            raise BadInput(f"checkpoint.url: {error}") from None
        protocols = self._files.protocol
        self._has_folders = _OBJECT_STORES.isdisjoint(
            [protocols] if isinstance(protocols, str) else protocols
        )
        if isinstance(self._files, LocalFileSystem) and _is_in_checkpoints(Path(self._root), folder):
            raise BadInput(f"checkpoint.url: {url} is where a run keeps its own checkpoints; choose another")
        # Samples are left out: sending them all again with each checkpoint would soon outweigh it.
        self._records = folder.metrics, folder.evals, folder.events, folder.applied_job
        # What the URL held at a fetch that `own` has not followed. While that stands, a later start may.
        self._fetched = folder.path / ".fetched"

    @classmethod
    def of(cls, job: JobSpec, folder: RunFolder) -> Self | None:
        return cls(job.checkpoint.url, folder) if job.checkpoint.url else None

    def fetch(self, job_id: str) -> list[str]:
        """Fetches the newest checkpoint if ours is older, damaged or missing. Returns messages to show."""
        with self._refusing():
            try:
                own = newest_usable(self._folder.checkpoints)
            except NewerFormat:
                raise
            except BadInput:
                own = None
            names, owner = self._names(), self._owner()
            state = f"{self.url} {owner} {names}"
            if own is None:
                replace_text(self._fetched, state)
                return self._restore(names)
            is_copy = self._fetched.exists() and self._fetched.read_text() == state
            if names and owner not in (job_id, None) and not is_copy:
                raise BadInput(f"checkpoint.url: {self.url} holds the checkpoints of another run, {owner}")
            damaged = {path.name: problem for path, problem in own.damaged.items() if path.name in names}
            # A folder from a backup is behind its URL, and its first upload would delete the later steps.
            newer = [name for name in names if step_of(name) > own.manifest.step]
            return [*damaged.values(), *self._restore(newer)]

    def read_newest(self, name: str) -> bytes | None:
        """Reads a file of the newest committed checkpoint, without fetching the rest."""
        with self._refusing():
            names = self._names()
            return self._read(f"{names[-1]}/{name}") if names else None

    def own(self, job_id: str) -> None:
        """From here on, the uploads of any other run fail."""
        with self._refusing():
            self._make_folder(self._root)
            self._files.pipe_file(f"{self._root}/{_OWNER}", job_id.encode())
            self._fetched.unlink(missing_ok=True)

    async def in_background(self, upload: Callable[[], object], seconds: float) -> None:
        """Uploads in a daemon thread, as a store that hangs must not hold the job."""
        result = Future[object]()

        def work() -> None:
            with _UPLOAD_LOCKS[self.url]:
                if result.set_running_or_notify_cancel():
                    try:
                        result.set_result(upload())
                    except Exception as error:
                        result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        try:
            async with asyncio.timeout(seconds) as limit:
                await asyncio.wrap_future(result)
        except Exception as error:  # Each file system has errors of its own.
            late = f"its upload took longer than timeouts.call: {seconds:g} s"
            raise UploadFailed(late if limit.expired() else f"{type(error).__name__}: {error}") from error

    def upload(self, checkpoint: Path, keep: Keep, by_ranks: Callable[[], list[str]] = list) -> None:
        """`by_ranks` uploads the shards, and returns their names. What has not arrived goes up from here."""
        self._check_owner()
        self._delete(target := f"{self._root}/{checkpoint.name}")
        sizes = read_manifest(checkpoint).file_sizes
        for folder in {PurePosixPath(name).parent for name in sizes}:
            self._make_folder(f"{target}/{folder}")
        sent, stored = by_ranks(), self._sizes(target)
        arrived = {name for name in sent if stored.get(name) == sizes[name]}
        for name in verified(checkpoint, unread=arrived).file_sizes.keys() - arrived:
            self._files.put_file(str(checkpoint / name), f"{target}/{name}")
        for path in filter(Path.exists, self._records):  # At once, as the job appends to them.
            self._files.pipe_file(f"{target}/{path.name}", path.read_bytes())
        self._files.put_file(str(checkpoint / MANIFEST), f"{target}/{MANIFEST}")
        # Later steps are of a past that a resume has dropped.
        whole = [step for step in map(step_of, self._names()) if step <= step_of(checkpoint.name)]
        kept = kept_steps(self._folder, whole, keep, ranking_figure(read_manifest(checkpoint)))
        for name in self._names(committed=False):
            if step_of(name) not in kept:
                self._delete(f"{self._root}/{name}")

    def upload_results(self, checkpoint: Path, keep: Keep, exported: Sequence[Path]) -> None:
        """Uploads the last checkpoint, unless it is there, and the export that was made from it."""
        self._check_owner()
        if self._read(f"{checkpoint.name}/{MANIFEST}") != (checkpoint / MANIFEST).read_bytes():
            self.upload(checkpoint, keep)
        target = f"{_EXPORTS}/{checkpoint.name}"
        sizes = {path.relative_to(self._folder.path).as_posix(): path.stat().st_size for path in exported}
        # An earlier export of this step may have had other shards, which must not mix with these.
        if earlier := self._read(f"{target}/{MANIFEST}"):
            for name in (MANIFEST, *json.loads(earlier)["file_sizes"]):
                with suppress(FileNotFoundError):
                    self._files.rm_file(f"{self._root}/{target}/{name}")
        for name in sizes:
            self._make_folder(str(PurePosixPath(path := f"{self._root}/{target}/{name}").parent))
            self._files.put_file(str(self._folder.path / name), path)
        self._files.pipe_file(f"{self._root}/{target}/{MANIFEST}", json.dumps({"file_sizes": sizes}).encode())

    def export_url(self, checkpoint: Path) -> str:
        return f"{self.url.rstrip('/')}/{_EXPORTS}/{checkpoint.name}"

    def _check_owner(self) -> None:
        if (owner := self._owner()) not in (getattr(self._folder.check(), "id", None), None):
            raise BadInput(f"the run {owner} has taken over {self.url}")

    def _make_folder(self, path: str) -> None:
        if self._has_folders:
            self._files.makedirs(path, exist_ok=True)

    def _entries(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            return [PurePosixPath(path).name for path in self._files.ls(folder, detail=False)]
        return []

    def _sizes(self, folder: str) -> dict[str, int]:
        """Lists all files below the folder, by their paths in it."""
        found = self._files.find(folder, detail=True) if self._entries(folder) else {}
        return {path.removeprefix(f"{folder}/"): entry["size"] for path, entry in found.items()}

    def _read(self, name: str) -> bytes | None:
        folder, _, file = (path := f"{self._root}/{name}").rpartition("/")
        return self._files.cat_file(path) if file in self._entries(folder) else None

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except BadInput:
            raise
        except Exception as error:  # Each file system has errors of its own.
            raise BadInput(
                f"checkpoint.url: cannot use {self.url}: {type(error).__name__}: {error}"
            ) from error

    def _restore(self, names: list[str]) -> list[str]:
        """Fetches the newest of these that is sound."""
        messages = []
        for name in reversed(names):
            try:
                self._download(name)
            except NewerFormat:
                raise
            except (BadInput, FileNotFoundError) as error:
                messages.append(f"passed over {self.url}/{name}: {error}")
            else:
                return [*messages, f"fetched {name} from {self.url}"]
        if messages and not list_checkpoints(self._folder.checkpoints):
            raise BadInput(
                f"no checkpoint in {self.url} is usable ({'; '.join(messages)}); choose another to start over"
            )
        return messages

    def _download(self, name: str) -> None:
        stored = self._sizes(source := f"{self._root}/{name}")
        text = self._files.cat_file(f"{source}/{MANIFEST}")
        is_behind = 0 < max(saved_steps(self._folder), default=0) < step_of(name)
        with replacing_folder(self._folder.checkpoints / name) as folder:
            (folder / MANIFEST).write_bytes(text)
            for file in parse_record(text, CheckpointManifest, MANIFEST).file_sizes:
                if not (folder / file).resolve().is_relative_to(folder.resolve()):
                    raise BadInput(f"{MANIFEST} names a file outside its checkpoint")
                if file not in stored:
                    raise BadInput(f"{file} is missing")
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                self._files.get_file(f"{source}/{file}", str(folder / file))
            verified(folder)
            for path in (record for record in self._records if record.name in stored):
                is_empty = not path.exists() or not path.stat().st_size
                if is_empty or (is_behind and path != self._folder.applied_job):
                    if not is_empty:
                        set_aside(path, "older")
                    self._files.get_file(f"{source}/{path.name}", str(path))

    def _names(self, *, committed: bool = True) -> list[str]:
        """Lists the checkpoints at the URL, oldest first."""
        found = (name for name in self._entries(self._root) if re.fullmatch(r"step-\d+", name))
        return [
            name
            for name in sorted(found, key=step_of)
            if not committed or MANIFEST in self._entries(f"{self._root}/{name}")
        ]

    def _owner(self) -> str | None:
        return None if (owner := self._read(_OWNER)) is None else owner.decode()

    def _delete(self, path: str) -> None:
        """Deletes only what Paceline wrote. The manifest goes first, so that the rest never looks whole."""
        ours, found = {record.name for record in self._records}, set(self._sizes(path))
        if MANIFEST in found:
            with suppress(BadInput):
                text = self._files.cat_file(f"{path}/{MANIFEST}")
                ours |= set(parse_record(text, CheckpointManifest, MANIFEST).file_sizes)
            self._files.rm_file(f"{path}/{MANIFEST}")
            found.remove(MANIFEST)
        doomed = [f"{path}/{name}" for name in found if name in ours or _SHARD.fullmatch(name)]
        with suppress(FileNotFoundError):
            if doomed:
                self._files.rm(doomed)
            if len(doomed) == len(found) and self._has_folders:
                self._files.rm(path, recursive=True)


def _is_in_checkpoints(root: Path, folder: RunFolder) -> bool:
    """An upload first deletes its target, which there is the only copy of a checkpoint."""
    if root.resolve().is_relative_to(folder.checkpoints.resolve()):
        return True
    runs = [RunFolder(parent) for path in (root, root.resolve()) for parent in path.parents]
    return any(root.resolve().is_relative_to(run.checkpoints.resolve()) for run in runs if run.info.exists())


def repair_checkpoints(job: JobSpec, logger: RunLogger) -> None:
    """Fetches a damaged checkpoint again before a recovery, if the URL has a sound copy."""
    if remote := RemoteStore.of(job, logger.folder):
        try:
            messages = remote.fetch(logger.status.id)
        except BadInput as error:  # The folder may still hold an older checkpoint.
            messages = [str(error)]
        for each in messages:
            logger.event("warning", "fetched", each)
