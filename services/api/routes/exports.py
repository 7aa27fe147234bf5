"""Fetching the model, or the adapter, that a job exported."""

from datetime import UTC, datetime
from pathlib import Path

from fastapi import HTTPException
from fastapi.responses import FileResponse

from paceline.protocol.rest import Export, ExportedFile, ExportKind
from paceline.services.api.plane import Folder, Known, v1_router
from paceline.services.run.export.written import exported_files
from paceline.services.run.folder import RunFolder

router = v1_router(404, 409)
_TYPE = "application/octet-stream"
_BYTES = {"description": "The file.", "content": {_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


@router.get("/jobs/{id}/exports/{kind}")
def list_export(entry: Known, folder: Folder, kind: ExportKind) -> Export:
    """List the export of a job that has succeeded. Any other job's export is of an earlier step."""
    stats = {name: path.stat() for name, path in _files(folder, kind).items()}
    if entry.state != "succeeded":
        raise HTTPException(409, f"the job is {entry.state}, and its {kind} is from before its latest start")
    return Export(
        files=[
            ExportedFile(
                name=name, bytes=stat.st_size, modified_at=datetime.fromtimestamp(stat.st_mtime, UTC)
            )
            for name, stat in stats.items()
        ]
    )


@router.get("/jobs/{id}/exports/{kind}/{name:path}", response_class=FileResponse, responses={200: _BYTES})
def get_exported_file(folder: Folder, kind: ExportKind, name: str) -> FileResponse:
    if (path := _files(folder, kind).get(name)) is None:
        raise HTTPException(404, f"the job's {kind} has no file of this name")
    return FileResponse(path, media_type=_TYPE)


def _files(folder: RunFolder, kind: ExportKind) -> dict[str, Path]:
    """A name is looked up among these, and never becomes a path. No link is followed, and what others
    have put beside the export, such as a `.git` with a password, is not served."""
    base = folder.path.resolve()
    root = base / (folder.model if kind == "model" else folder.adapter).name
    ours = sorted(base / path.relative_to(folder.path) for path in exported_files(folder))
    if not (paths := [path for path in ours if path.is_relative_to(root) and path.resolve() == path]):
        condition = ", and only under LoRA" if kind == "adapter" else ""
        raise HTTPException(404, f"the job has no {kind}; it exports one once it has succeeded{condition}")
    return {path.relative_to(root).as_posix(): path for path in paths}
