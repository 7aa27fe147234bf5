"""The secrets that a run folder's job names, for whoever shows what the job has written."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from paceline.protocol.config.job_file import load_job
from paceline.protocol.config.secret_options import remember_secrets_of
from paceline.protocol.errors import BadInput
from paceline.services.run.folder import RunFolder


def remember_secrets_in_folder(folder: RunFolder) -> None:
    """A folder whose job file is missing or damaged can still be shown."""
    with suppress(BadInput, OSError):
        _read(folder.job, folder.job.stat().st_mtime_ns)


@lru_cache(maxsize=4096)
def _read(job: Path, _version: int) -> None:
    remember_secrets_of(load_job(job))
