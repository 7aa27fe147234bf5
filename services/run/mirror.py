"""Copies of a run's checkpoints in object storage, from which a lost run folder can be rebuilt.

Object stores cannot rename a folder, so there a checkpoint is committed by its manifest, which goes up last.
"""

import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Self

import fsspec

from protocol.errors import BadInput
from protocol.job import JobSpec
from protocol.records import CheckpointManifest
from services.run.checkpoints import MANIFEST, list_checkpoints, newest_usable, step_of, verified
from services.run.files import NewerFormat, parse_record, replace_text, replacing_folder
from services.run.folder import RunFolder
from services.run.journal import Journal

_OWNER = "owner"  # the id of the run that writes here
_TURNS: dict[str, threading.Lock] = defaultdict(threading.Lock)  # by URL: two uploads would prune each other


class Mirror:
    def __init__(self, url: str, folder: RunFolder) -> None:
        self.url, self._folder = url, folder
        try:
            self._files, self._root = fsspec.url_to_fs(
                url, use_listings_cache=False, skip_instance_cache=True
            )
        except (ImportError, ValueError) as error:
            raise BadInput(f"checkpoint.url: {error}") from None
        # Samples are left out: sending them all again with each checkpoint would soon outweigh it.
        self._records = folder.metrics, folder.evals, folder.events, folder.applied_job
        # What the URL held at a fetch that `own` has not followed. While that stands, a later start may.
        self._fetched = folder.path / ".fetched"

    @classmethod
    def of(cls, job: JobSpec, folder: RunFolder) -> Self | None:
        return cls(job.checkpoint.url, folder) if job.checkpoint.url else None

    def fetch(self, job_id: str) -> list[str]:
        """Fetches the newest checkpoint if the folder has no usable one. Returns what is worth telling."""
        with self._refusing():
            try:
                has_own = newest_usable(self._folder.checkpoints) is not None
            except NewerFormat:
                raise
            except BadInput:
                has_own = False
            names, owner = self._names(), self._owner()
            state = f"{self.url} {owner} {names}"
            if not has_own:
                replace_text(self._fetched, state)
                return self._restore()
            is_copy = self._fetched.exists() and self._fetched.read_text() == state
            if names and owner not in (job_id, None) and not is_copy:
                raise BadInput(f"checkpoint.url: {self.url} holds the checkpoints of another run, {owner}")
            return []

    def own(self, job_id: str) -> None:
        """From here on, the uploads of any other run fail."""
        with self._refusing():
            self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(f"{self._root}/{_OWNER}", job_id.encode())
            self._fetched.unlink(missing_ok=True)

    def begin_upload(self, checkpoint: Path, keep: int) -> Future[None]:
        """In a thread that nobody has to wait for, as a store that hangs must not hold the job."""
        result = Future[None]()

        def work() -> None:
            with _TURNS[self.url]:
                if result.set_running_or_notify_cancel():
                    try:
                        self.upload(checkpoint, keep)
                        result.set_result(None)
                    except Exception as error:
                        result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return result

    def upload(self, checkpoint: Path, keep: int) -> None:
        if (owner := self._owner()) not in (getattr(self._folder.check(), "id", None), None):
            raise BadInput(f"the run {owner} has taken over {self.url}")
        self._delete(target := f"{self._root}/{checkpoint.name}")
        for name in verified(checkpoint).file_sizes:
            self._files.makedirs(str(PurePosixPath(target, name).parent), exist_ok=True)
            self._files.put_file(str(checkpoint / name), f"{target}/{name}")
        for path in filter(Path.exists, self._records):  # At once, as the job appends to them.
            self._files.pipe_file(f"{target}/{path.name}", path.read_bytes())
        self._files.put_file(str(checkpoint / MANIFEST), f"{target}/{MANIFEST}")
        # Later steps are of a past that a resume has dropped.
        whole = [name for name in self._names() if step_of(name) <= step_of(checkpoint.name)]
        for name in set(self._names(committed=False)) - set(whole[-keep:]):
            self._delete(f"{self._root}/{name}")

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

    def _restore(self) -> list[str]:
        news = []
        for name in reversed(self._names()):
            try:
                self._download(name)
            except NewerFormat:
                raise
            except (BadInput, FileNotFoundError) as error:
                news.append(f"passed over {self.url}/{name}: {error}")
            else:
                return [*news, f"fetched {name} from {self.url}"]
        if news and not list_checkpoints(self._folder.checkpoints):
            raise BadInput(
                f"no checkpoint in {self.url} is usable ({'; '.join(news)}); choose another to start over"
            )
        return news

    def _download(self, name: str) -> None:
        source = f"{self._root}/{name}"
        text = self._files.cat_file(f"{source}/{MANIFEST}")
        with replacing_folder(self._folder.checkpoints / name) as folder:
            (folder / MANIFEST).write_bytes(text)
            for file in parse_record(text, CheckpointManifest, MANIFEST).file_sizes:
                if not (folder / file).resolve().is_relative_to(folder.resolve()):
                    raise BadInput(f"{MANIFEST} names a file outside its checkpoint")
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                self._files.get_file(f"{source}/{file}", str(folder / file))
            verified(folder)
            for path in self._records:
                with suppress(FileNotFoundError):
                    if not path.exists() or not path.stat().st_size:
                        with self._files.open(f"{source}/{path.name}") as stored, path.open("wb") as own:
                            shutil.copyfileobj(stored, own)

    def _names(self, *, committed: bool = True) -> list[str]:
        """Oldest first."""
        try:
            found = [PurePosixPath(path).name for path in self._files.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []
        names = sorted((name for name in found if re.fullmatch(r"step-\d+", name)), key=step_of)
        return [
            name for name in names if not committed or self._files.exists(f"{self._root}/{name}/{MANIFEST}")
        ]

    def _owner(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._files.cat_file(f"{self._root}/{_OWNER}").decode()
        return None

    def _delete(self, path: str) -> None:
        """The manifest first, so that what is half gone never looks whole."""
        for doomed in (f"{path}/{MANIFEST}", path):
            with suppress(FileNotFoundError):
                self._files.rm(doomed, recursive=True)


def repair_checkpoints(job: JobSpec, journal: Journal) -> None:
    """Before a recovery within a job: a damaged checkpoint is fetched again, if the URL has a sound copy."""
    if mirror := Mirror.of(job, journal.folder):
        try:
            news = mirror.fetch(journal.status.id)
        except BadInput as error:  # The folder may still hold an older checkpoint.
            news = [str(error)]
        for each in news:
            journal.event("warning", "fetched", each)
