"""Bringing a job's export to this machine."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.rest import Export, ExportKind, ExportProgress, StepChoice
from paceline.services.client.connection import Connection, job_path, retrying

_TRIES = 7  # for each file, over about a minute


def fetch_checkpoint(
    connection: Connection,
    job_id: str,
    kind: ExportKind,
    folder: Path,
    say: Callable[[str], None],
    step: StepChoice,
) -> int:
    """Has the server export the checkpoint, and fetches that. Returns its step."""
    _require_new(folder, kind)
    route = job_path(job_id, "exports", kind)
    ask = partial(retrying(_TRIES), connection.call, ExportProgress, "POST", route)
    progress = ask(params={} if step is None else {"step": step})
    if not progress.is_ready:
        say(f"the cluster is exporting step {progress.step}")
    while not progress.is_ready:
        time.sleep(1)
        progress = ask(params={"step": progress.step})
    fetch_export(connection, job_id, kind, folder, say, progress.step)
    return progress.step


def _require_new(folder: Path, kind: ExportKind) -> None:
    if folder.is_symlink() or folder.exists():
        raise BadInput(f"{folder} exists; name a new folder for the {kind}")


def fetch_export(
    connection: Connection,
    job_id: str,
    kind: ExportKind,
    folder: Path,
    say: Callable[[str], None],
    step: int | None = None,
) -> None:
    """`folder` appears only once it is whole."""
    _require_new(folder, kind)
    with_retries, query = retrying(_TRIES), "" if step is None else f"?step={step}"
    files = connection.get(Export, listing := job_path(job_id, "exports", kind), step=step).files
    say(f"fetching {len(files)} files, {sum(file.bytes for file in files) / 2**20:,.1f} MiB")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="unfinished-download-") as scratch:
        for file in files:
            parts = file.name.split("/")
            route = job_path(job_id, "exports", kind, *parts)  # It refuses `..` and empty parts.
            (path := Path(scratch, kind, *parts)).parent.mkdir(parents=True, exist_ok=True)
            with_retries(connection.download, route + query, path)
            if (size := path.stat().st_size) != file.bytes:
                raise JobFailed(f"{file.name} came with {size:,} bytes, not {file.bytes:,}; try again")
        if with_retries(connection.get, Export, listing, step=step).files != files:
            raise JobFailed(f"the job exported another {kind} meanwhile; try again")
        Path(scratch, kind).rename(folder)
