"""Fetching the model or the adapter that a job exported, and exporting those of its checkpoints."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Query
from fastapi.responses import FileResponse

from paceline.protocol.errors import BadInput
from paceline.protocol.rest import Export, ExportedFile, ExportKind, ExportProgress, StepChoice
from paceline.services.api.plane import LARGEST, Folder, Known, Plane, refusals, v1_router
from paceline.services.run.checkpoints import chosen_checkpoint, step_of
from paceline.services.run.export.written import exported_files

router = v1_router(404, 409)
Step = Annotated[int | None, Query(ge=1, le=LARGEST, description="Of an exported checkpoint.")]
_TYPE = "application/octet-stream"
_BYTES = {"description": "The file.", "content": {_TYPE: {"schema": {"type": "string", "format": "binary"}}}}


def _files(
    entry: Known, folder: Folder, plane: Plane, kind: ExportKind, step: Step = None
) -> dict[str, Path]:
    """A name is looked up among these, and never becomes a path. No link is followed, and what others
    have put beside the job's own export, such as a `.git` with a password, is not served."""
    if step is None:
        base = folder.path.resolve()
        root = base / (folder.model if kind == "model" else folder.adapter).name
        ours = sorted(base / path.relative_to(folder.path) for path in exported_files(folder))
        missing = "; it exports one once it has succeeded"
    else:
        root = plane.exporter.place(entry.id, kind, step).resolve()
        ours = sorted(filter(Path.is_file, root.rglob("*")))
        missing = f" of step {step}; a POST exports one"
    if not (paths := [path for path in ours if path.is_relative_to(root) and path.resolve() == path]):
        condition = ", and only under LoRA" if kind == "adapter" else ""
        raise HTTPException(404, f"the job has no {kind}{missing}{condition}")
    return {path.relative_to(root).as_posix(): path for path in paths}


Files = Annotated[dict[str, Path], Depends(_files)]


@router.post("/jobs/{id}/exports/{kind}", status_code=202, responses=refusals(429))
def export_checkpoint(
    entry: Known, folder: Folder, plane: Plane, kind: ExportKind, step: StepChoice = None
) -> ExportProgress:
    """Export a kept checkpoint, by default the newest. Ask again with the reply's `step` until `is_ready`.
    An export that has failed gets 422."""
    if not isinstance(step, int) or not plane.exporter.knows(entry.id, kind, step):
        try:
            step = step_of(chosen_checkpoint(folder, step).name)
        except BadInput as error:
            raise HTTPException(409, str(error)) from None
    return ExportProgress(step=step, is_ready=plane.exporter.advance(entry.id, folder, kind, step))


@router.get("/jobs/{id}/exports/{kind}")
def list_export(entry: Known, files: Files, kind: ExportKind, step: Step = None) -> Export:
    """List the export of a checkpoint, or without `step` that of a job that has succeeded."""
    if step is None and entry.state != "succeeded":
        raise HTTPException(409, f"the job is {entry.state}, and its {kind} is from before its latest start")
    stats = {name: path.stat() for name, path in files.items()}
    return Export(
        files=[
            ExportedFile(
                name=name, bytes=stat.st_size, modified_at=datetime.fromtimestamp(stat.st_mtime, UTC)
            )
            for name, stat in stats.items()
        ]
    )


@router.get("/jobs/{id}/exports/{kind}/{name:path}", response_class=FileResponse, responses={200: _BYTES})
def get_exported_file(files: Files, kind: ExportKind, name: str) -> FileResponse:
    if (path := files.get(name)) is None:
        raise HTTPException(404, f"the job's {kind} has no file of this name")
    return FileResponse(path, media_type=_TYPE)
