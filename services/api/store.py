"""The server's state folder: the job database, uploaded files, and a run folder for each submitted job."""

import hashlib
import json
import re
import shlex
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from fastapi import HTTPException
from filelock import FileLock, Timeout

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import dump_job, resolve_paths
from paceline.protocol.config.secret_options import remember_secrets_of, spelt_out_secrets
from paceline.protocol.errors import BadInput
from paceline.protocol.records import FINAL_STATES, JobStatus
from paceline.protocol.redaction import redact, remember_secret
from paceline.protocol.rest import ForkRequest, JobRequest
from paceline.services.api.catalog import Catalog, Entry
from paceline.services.api.uploads import Uploads
from paceline.services.run.checkpoints import chosen_checkpoint, step_of
from paceline.services.run.files import add_secrets, read_record, replace_text, write_private
from paceline.services.run.folder import RunFolder, new_job_id
from paceline.services.run.fork import lay_out_fork

_JOB_ID = re.compile(r"[0-9a-f]{1,64}")


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.catalog, self.uploads = Catalog(path / "jobs.sqlite"), Uploads(path / "uploads")
        self._submitting = threading.Lock()
        for file in (path / ".secrets").glob("*.sh"):
            for word in shlex.split(file.read_text(encoding="utf-8")):
                remember_secret(word.partition("=")[2])
        self._adopt_folders()

    def submit(self, request: JobRequest, key: str | None) -> tuple[Entry, bool]:
        """Returns the job, and whether it is new."""
        # Without the defaults, which a later release may add to.
        settings = json.dumps(request.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return self._add(f"{request.algorithm.name} {settings}", key, partial(self._lay_out_job, request))

    def fork(self, run: RunFolder, request: ForkRequest, key: str | None) -> tuple[Entry, bool]:
        """Returns the fork, and whether it is new."""
        content = f"{run.path} {json.dumps(request.model_dump(mode='json'), sort_keys=True)}"
        return self._add(content, key, partial(self._lay_out_fork, run, request))

    def _add(
        self, content: str, key: str | None, lay_out: Callable[[RunFolder], Entry]
    ) -> tuple[Entry, bool]:
        digest = hashlib.sha256(content.encode()).hexdigest()
        with self._submitting:
            if key is not None and (earlier := self.catalog.find_by_key(key)):
                if earlier.request_digest != digest:
                    raise HTTPException(409, f"this idempotency key belongs to {earlier.id}, another job")
                return earlier, False
            folder = RunFolder(self.path / new_job_id())
            try:
                entry = lay_out(folder).model_copy(update={"idempotency_key": key, "request_digest": digest})
                write_status(folder, entry)
                self.catalog.add(entry)
            except BaseException:
                self.discard(folder)
                raise
            return entry, True

    def _lay_out_job(self, request: JobRequest, folder: RunFolder) -> Entry:
        self.lay_out(request, folder)
        return _queued(request, folder)

    def _lay_out_fork(self, run: RunFolder, request: ForkRequest, folder: RunFolder) -> Entry:
        self.uploads.place(request.files, folder.shipped)
        base = folder.shipped if request.files or run.shipped.exists() else Path.cwd()
        try:
            checkpoint = chosen_checkpoint(run, request.step)
            job = lay_out_fork(run, checkpoint, folder, request.overrides, base=base, job_id=folder.path.name)
        except (BadInput, FileNotFoundError) as error:  # The job may just have pruned the checkpoint.
            raise HTTPException(422, redact(str(error))) from None
        folder.logs.mkdir()
        if (secrets := self.secrets_file(run)).exists():
            write_private(self.secrets_file(folder), secrets.read_text(encoding="utf-8"))
        remember_secrets_of(job)
        add_secrets(self.secrets_file(folder), spelt_out_secrets(job))
        start = {"step": step_of(checkpoint.name), "applies_changes": True}
        return _queued(job, folder).model_copy(update=start)

    def lay_out(self, request: JobRequest, folder: RunFolder) -> None:
        """Writes all that `paceline run` needs."""
        folder.create(folder.path.name)
        folder.logs.mkdir()
        self.uploads.place(request.files, folder.shipped)
        base = folder.shipped if request.files else Path.cwd()
        remember_secrets_of(job := resolve_paths(request.spec(str(folder.path)), base))
        add_secrets(self.secrets_file(folder), spelt_out_secrets(job))
        replace_text(folder.job, dump_job(job))

    def secrets_file(self, folder: RunFolder) -> Path:
        """This script exports the request's secrets. It lies outside the run folder, which people share."""
        return self.path / ".secrets" / f"{folder.path.name}.sh"

    def secrets_for_launch(self, folder: RunFolder) -> Path:
        """A start replaces the secrets in job.yaml with their names, and that file may be their only copy."""
        add_secrets(self.secrets_file(folder), folder.spelt_out_secrets())
        return self.secrets_file(folder)

    def discard(self, folder: RunFolder) -> None:
        shutil.rmtree(folder.path, ignore_errors=True)
        self.secrets_file(folder).unlink(missing_ok=True)

    def _adopt_folders(self) -> None:
        """Adds the run folders that the database lacks: it was lost, or they are older than it."""
        known = self.catalog.ids()
        folders = [
            folder
            for path in self.path.iterdir()
            if _JOB_ID.fullmatch(path.name) and path.name not in known and not path.is_symlink()
            if (folder := RunFolder(path)).info.is_file() and folder.status.is_file()
        ]
        for folder in sorted(folders, key=lambda folder: folder.info.stat().st_mtime_ns):
            try:
                status = read_record(folder.status, JobStatus).model_copy(update={"id": folder.path.name})
            except (BadInput, OSError) as error:
                status = JobStatus(
                    id=folder.path.name, name=folder.path.name, state="failed", error=str(error)
                )
            is_over = status.state in FINAL_STATES
            ending = {
                "finished_at": _written_at(folder.status) if is_over else None,
                "has_process": not is_over,
            }
            self.catalog.add(_entry(status, folder, _written_at(folder.info)).model_copy(update=ending))


@contextmanager
def open_store(path: Path) -> Iterator[Store]:
    """Two servers here would both start every queued job."""
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path / ".server.lock", blocking=False))
        except Timeout:
            raise BadInput(f"another server is using {path}; choose another --state") from None
        except OSError as error:
            raise BadInput(f"--state: cannot write to {path}: {error.strerror}") from None
        yield Store(path)


def write_status(folder: RunFolder, job: JobStatus) -> None:
    replace_text(folder.status, job.model_dump_json(indent=2, include=set(JobStatus.model_fields)))


def _queued(job: JobSpec, folder: RunFolder) -> Entry:
    status = JobStatus(id=folder.path.name, name=job.name, state="queued", steps=job.steps)
    return _entry(status, folder, datetime.now(UTC))


def _entry(status: JobStatus, folder: RunFolder, submitted_at: datetime) -> Entry:
    return Entry(**dict(status), folder=str(folder.path), parent=folder.parent(), submitted_at=submitted_at)


def _written_at(path: Path) -> datetime:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC)
