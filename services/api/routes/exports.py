"""Fetching the model, or the adapter, that a job exported."""

from datetime import UTC, datetime
from pathlib import Path

from fastapi import HTTPException
from fastapi.responses import FileResponse

from services.api.plane import Folder, Known, v1_router
from services.api.schemas import Export, ExportedFile, ExportKind
from services.run.folder import RunFolder

router = v1_router(404, 409)
_TYPE = "application/octet-stream"
_BYTES = {"description": "The file.", "content": {_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


@router.get("/jobs/{id}/exports/{kind}")
def list_export(entry: Known, folder: Folder, kind: ExportKind) -> Export:
    """Only of a job that has succeeded: any other's export is of an earlier step."""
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
    """A name is looked up among these, and never becomes a path. No link is followed."""
    root = folder.path.resolve() / (folder.model if kind == "model" else folder.adapter).name
    paths = [path for path in sorted(root.rglob("*")) if path.is_file() and path.resolve() == path]
    if not paths:
        when = "once it has succeeded" + ", and only under LoRA" * (kind == "adapter")
        raise HTTPException(404, f"the job has no {kind}; it exports one {when}")
    return {path.relative_to(root).as_posix(): path for path in paths}
