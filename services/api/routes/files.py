"""Uploading the files that a job names."""

from typing import Annotated

from fastapi import HTTPException, Path, Request
from fastapi.routing import APIRoute

from paceline.protocol.rest import DIGEST, StoredFile
from paceline.services.api.bodies import bounded
from paceline.services.api.plane import Plane, refusals, v1_router

router = v1_router(route_class=APIRoute)
Digest = Annotated[str, Path(pattern=DIGEST)]
_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


@router.get("/files/{sha256}", responses=refusals(404))
def find_file(sha256: Digest, plane: Plane) -> StoredFile:
    """Check whether the server has this file already."""
    if (size := plane.store.uploads.size(sha256)) is None:
        raise HTTPException(404, "no file has this SHA-256")
    return StoredFile(sha256=sha256, bytes=size)


@router.put("/files/{sha256}", status_code=201, openapi_extra={"requestBody": _BYTES})
async def upload_file(sha256: Digest, request: Request, plane: Plane) -> StoredFile:
    """Store a file for a job's `files`. One that no job has taken after a day is dropped."""
    chunks = bounded(request, request.stream(), plane.max_upload_bytes)
    return StoredFile(sha256=sha256, bytes=await plane.store.uploads.receive(sha256, chunks))
