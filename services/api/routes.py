"""The routes under /v1. They read files, so they are plain functions, which FastAPI runs in threads."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Response
from fastapi.security import HTTPBearer

from protocol.records import JobStatus, StepMetrics
from services.api.access import TOKEN_VARIABLE
from services.api.bodies import MAX_BODY_BYTES, BoundedJsonRoute
from services.api.runner import JobRunner
from services.api.schemas import JobList, JobRequest, MetricsList, Problem
from services.api.store import JobStore
from services.run.files import read_records
from services.run.folder import RunFolder

_REFUSALS = {
    401: "The token is missing or wrong.",
    403: "The request comes from another origin, or names another host.",
    404: "No job has this id.",
    413: f"The body is larger than {MAX_BODY_BYTES:,} bytes.",
    415: "The body is not declared as JSON.",
    422: "The request is not valid.",
}


def job_routes(store: JobStore, runner: JobRunner) -> APIRouter:
    # It only describes the token in the OpenAPI schema; `AccessGuard` checks it.
    bearer = HTTPBearer(auto_error=False, description=f"The server's {TOKEN_VARIABLE}, if it has one.")
    router = APIRouter(
        prefix="/v1",
        route_class=BoundedJsonRoute,
        dependencies=[Depends(bearer)],
        responses=_refusals(401, 403),
    )

    def find_folder(job_id: Annotated[str, Path(alias="id")]) -> RunFolder:
        if (folder := store.find(job_id)) is None:
            raise HTTPException(404, "no job has this id")
        return folder

    @router.post("/jobs", status_code=201, responses=_refusals(413, 415, 422))
    def submit_job(job: JobRequest, response: Response) -> JobStatus:
        """Start a job. Its data, reward and model are checked after the reply; a bad one fails the job."""
        status = runner.submit(job)
        response.headers["Location"] = f"/v1/jobs/{status.id}"
        return status

    @router.get("/jobs")
    def list_jobs() -> JobList:
        return JobList(jobs=[runner.status(folder) for folder in store.newest_first()])

    @router.get("/jobs/{id}", responses=_refusals(404, 422))
    def get_job(folder: Annotated[RunFolder, Depends(find_folder)]) -> JobStatus:
        return runner.status(folder)

    @router.get("/jobs/{id}/metrics", responses=_refusals(404, 422))
    def get_metrics(folder: Annotated[RunFolder, Depends(find_folder)]) -> MetricsList:
        return MetricsList(metrics=read_records(folder.metrics, StepMetrics))

    return router


def _refusals(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": Problem, "description": _REFUSALS[code]} for code in codes}
