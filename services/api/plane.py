"""What the routes share."""

from dataclasses import dataclass
from pathlib import Path as FilePath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from paceline.protocol.redaction import redact
from paceline.protocol.rest import Job, Problem
from paceline.services.api.bodies import MAX_BODY_BYTES, BoundedJsonRoute
from paceline.services.api.catalog import Entry
from paceline.services.api.checking import Checker
from paceline.services.api.exit_handling import resume_point
from paceline.services.api.exporting import Exporter
from paceline.services.api.scheduler import Scheduler
from paceline.services.api.store import Store
from paceline.services.run.folder import RunFolder, remember_secrets_in_folder

LARGEST = 2**53  # of a step, cursor or offset: what JavaScript and SQLite both hold
_LISTED_MATCHES = 20
_REFUSALS = {
    401: "The token is missing or wrong.",
    403: "The request comes from another origin, or names another host.",
    404: "There is no such job or file.",
    409: "It conflicts with the job's state or an earlier request, or several jobs fit the name.",
    413: f"The body is larger than {MAX_BODY_BYTES:,} bytes, or a file larger than `--max-upload-mib`.",
    415: "The body is not declared as JSON.",
    422: "The request is not valid.",
    429: "Too many full checks or exports are running.",
    503: "The server is out of touch with its cluster.",
}


@dataclass(frozen=True)
class ControlPlane:
    store: Store
    scheduler: Scheduler
    checker: Checker
    exporter: Exporter
    max_upload_bytes: int

    def shown(self, entry: Entry) -> Job:
        live_state = self.scheduler.live_state(entry.id) if entry.has_process else None
        pending = [*(live_state.pending if live_state else ()), *entry.pending]
        if entry.is_cancelling and not {"cancel", "force_cancel"} & set(pending):
            pending.append("cancel")  # The loop has taken the command, and is saving.
        if entry.error:
            remember_secrets_in_folder(RunFolder(FilePath(entry.folder)))
        return Job.model_validate(
            dict(entry) | resume_point(entry) | {"pending": pending, "error": redact(entry.error)}
        )


async def _plane(request: Request) -> ControlPlane:
    return request.app.state.plane


Plane = Annotated[ControlPlane, Depends(_plane)]


def _entry(
    plane: Plane, wanted: Annotated[str, Path(alias="id", description="The id, its start, or the name.")]
) -> Entry:
    """It is only ever a key of the database, never part of a path."""
    catalog = plane.store.catalog
    if entry := catalog.find(wanted):
        return entry
    if not (matches := catalog.matching(wanted, _LISTED_MATCHES + 1)):
        raise HTTPException(404, "no job has this id or name; `paceline jobs` lists them")
    if len(matches) > 1:
        listed = [f"{each.id} ({each.name}, {each.state})" for each in matches[:_LISTED_MATCHES]]
        more = ", and older ones" if matches[_LISTED_MATCHES:] else ""
        raise HTTPException(409, f"'{wanted}' fits several jobs: {', '.join(listed)}{more}")
    return matches[0]


Known = Annotated[Entry, Depends(_entry)]


def _folder(entry: Known) -> RunFolder:
    folder = RunFolder(FilePath(entry.folder))
    if not folder.info.is_file():
        raise HTTPException(404, f"this server cannot see the job's run folder, {folder.path}")
    for path in (
        folder.metrics,
        folder.evals,
        folder.samples,
        folder.eval_samples,
        folder.events,
        folder.logs,
    ):
        if path.is_symlink():
            raise HTTPException(404, f"{path} is a link, which is not followed")
    remember_secrets_in_folder(folder)
    return folder


Folder = Annotated[RunFolder, Depends(_folder)]


def v1_router(*codes: int, route_class: type[APIRoute] = BoundedJsonRoute) -> APIRouter:
    # It only describes the token in the OpenAPI schema; `AccessGuard` checks it.
    bearer = HTTPBearer(auto_error=False, description="The server's token, unless it runs with --no-token.")
    return APIRouter(
        prefix="/v1",
        route_class=route_class,
        dependencies=[Depends(bearer)],
        responses=refusals(401, 403, 413, 422, *codes),
    )


def refusals(*codes: int) -> dict[int | str, dict[str, Any]]:
    if 404 in codes:  # A name that may fit no job may also fit several.
        codes += (409,)
    return {code: {"model": Problem, "description": _REFUSALS[code]} for code in codes}
