"""The server's state: one run folder for each job, named by its id, and no other record."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from protocol.errors import BadInput
from protocol.job import JobSpec
from protocol.job_file import dump_job, resolve_paths
from protocol.records import FINAL_STATES, JobState, JobStatus
from services.run.files import read_record, replace_text
from services.run.folder import RunFolder, new_job_id

_JOB_ID = re.compile(r"[0-9a-f]{1,64}")


class JobStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def claim(self) -> Iterator[None]:
        """A second server here would take the first one's starting jobs for dead."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / ".server.lock", blocking=False))
            except Timeout:
                raise BadInput(f"another server is using {self.path}; choose another --state") from None
            except OSError as error:
                raise BadInput(f"--state: cannot write to {self.path}: {error.strerror}") from None
            yield

    def create(self, job: JobSpec) -> RunFolder:
        folder = RunFolder(self.path / new_job_id())
        info = folder.create(folder.path.name)
        folder.logs.mkdir()
        placed = JobSpec(**dict(job) | {"output": str(folder.path)})
        replace_text(folder.job, dump_job(resolve_paths(placed, Path.cwd())))
        # Last, as it is what makes the folder a job.
        _write_status(folder, JobStatus(id=info.id, name=job.name, state="starting", steps=job.steps))
        return folder

    def find(self, job_id: str) -> RunFolder | None:
        if not _JOB_ID.fullmatch(job_id):
            return None
        folder = RunFolder(self.path / job_id)
        is_job = not folder.path.is_symlink() and folder.info.is_file() and folder.status.is_file()
        return folder if is_job else None

    def newest_first(self) -> list[RunFolder]:
        folders = [folder for path in self.path.iterdir() if (folder := self.find(path.name))]
        # `run.json` is written once, at submission.
        return sorted(folders, key=lambda folder: (folder.info.stat().st_mtime_ns, folder.path), reverse=True)


def read_status(folder: RunFolder) -> JobStatus:
    """One damaged folder must not hide the other jobs."""
    try:
        return read_record(folder.status, JobStatus)
    except (BadInput, OSError) as error:
        return JobStatus(id=folder.path.name, name=folder.path.name, state="failed", error=str(error))


def record_end(folder: RunFolder, state: JobState, error: str | None = None) -> None:
    """Speaks for a job whose process is gone, unless it has said how it ended."""
    status = read_status(folder)
    if status.state not in FINAL_STATES:
        _write_status(folder, status.model_copy(update={"state": state, "error": error}))


def _write_status(folder: RunFolder, status: JobStatus) -> None:
    replace_text(folder.status, status.model_dump_json(indent=2))
