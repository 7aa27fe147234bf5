"""Bringing a job's export to this machine."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.rest import Export, ExportKind
from paceline.services.client.connection import Connection, job_path, retrying

_TRIES = 7  # for each file, over about a minute


def fetch_export(
    connection: Connection, job_id: str, kind: ExportKind, folder: Path, say: Callable[[str], None]
) -> None:
    """`folder` appears only once it is whole."""
    if folder.is_symlink() or folder.exists():
        raise BadInput(f"{folder} exists; name a new folder for the {kind}")
    with_retries = retrying(_TRIES)
    files = connection.get(Export, listing := job_path(job_id, "exports", kind)).files
    say(f"fetching {len(files)} files, {sum(file.bytes for file in files) / 2**20:,.1f} MiB")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".paceline-") as scratch:
        for file in files:
            parts = file.name.split("/")
            route = job_path(job_id, "exports", kind, *parts)  # It refuses `..` and empty parts.
            (path := Path(scratch, kind, *parts)).parent.mkdir(parents=True, exist_ok=True)
            with_retries(connection.download, route, path)
            if (size := path.stat().st_size) != file.bytes:
                raise JobFailed(f"{file.name} came with {size:,} bytes, not {file.bytes:,}; try again")
        if with_retries(connection.get, Export, listing).files != files:
            raise JobFailed(f"the job exported another {kind} meanwhile; try again")
        Path(scratch, kind).rename(folder)
