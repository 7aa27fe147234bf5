"""Submitting, finding and steering jobs."""

from typing import Annotated, Any

from fastapi import Header, HTTPException, Query, Response

from paceline.protocol.records import JobState
from paceline.protocol.redaction import redact
from paceline.protocol.rest import ActorGroupList, ForkRequest, Job, JobList, JobRequest, Scale, Validation
from paceline.services.api.catalog import Entry
from paceline.services.api.plane import LARGEST, Folder, Known, Plane, refusals, v1_router
from paceline.services.cluster.inboxes import actor_groups

router = v1_router()
Key = Annotated[str | None, Header(min_length=1, max_length=200)]
_EARLIER: dict[int | str, Any] = {200: {"model": Job, "description": "The job that has this key already."}}
_COMMAND: dict[str, Any] = {"status_code": 202, "responses": refusals(404, 409)}


@router.post("/jobs/validate", responses=refusals(415, 429))
def validate_job(job: JobRequest, plane: Plane, full: bool = False) -> Validation:
    """Check a job's keys and values. With `full`, run `paceline check` on the cluster, which also reads the
    data and the model and calls the reward. An invalid job gets 422."""
    plane.store.uploads.check(job.files)
    if not full:
        return Validation()
    has_passed, text = plane.checker.check(job)
    if not has_passed:
        raise HTTPException(422, redact(text))
    return Validation(plan=redact(text))


@router.post("/jobs", status_code=201, responses=refusals(409, 415) | _EARLIER)
def submit_job(job: JobRequest, plane: Plane, response: Response, idempotency_key: Key = None) -> Job:
    """Queue a job. Its data, reward and model are checked when its turn comes; a bad one fails the job."""
    return plane.shown(_created(*plane.store.submit(job, idempotency_key), response))


@router.post("/jobs/{id}/fork", status_code=201, responses=refusals(404, 415) | _EARLIER)
def fork_job(
    fork: ForkRequest, folder: Folder, plane: Plane, response: Response, idempotency_key: Key = None
) -> Job:
    """Queue a new job that goes on from one of this job's checkpoints. This job is left as it is."""
    return plane.shown(_created(*plane.store.fork(folder, fork, idempotency_key), response))


def _created(entry: Entry, is_new: bool, response: Response) -> Entry:
    response.status_code = 201 if is_new else 200
    response.headers["Location"] = f"/v1/jobs/{entry.id}"
    return entry


@router.get("/jobs")
def list_jobs(
    plane: Plane,
    state: Annotated[list[JobState], Query(default_factory=list, description="May be repeated.")],
    name: Annotated[str, Query(max_length=100, description="Part of the name, or the id's start.")] = "",
    cursor: Annotated[int | None, Query(ge=0, le=LARGEST)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> JobList:
    entries, total, after = plane.store.catalog.page(state, name, cursor, limit)
    return JobList(jobs=list(map(plane.shown, entries)), total=total, next=after)


@router.get("/jobs/{id}", responses=refusals(404))
def get_job(entry: Known, plane: Plane) -> Job:
    return plane.shown(entry)


@router.get("/jobs/{id}/actors", responses=refusals(404))
def get_actors(entry: Known, plane: Plane) -> ActorGroupList:
    if (live_state := plane.scheduler.live_state(entry.id)) is None:
        return ActorGroupList(groups=[], controller_silent_seconds=None)
    return ActorGroupList(
        groups=actor_groups(live_state), controller_silent_seconds=live_state.silent_seconds
    )


@router.post("/jobs/{id}/cancel", **_COMMAND)
def cancel_job(entry: Known, plane: Plane, force: bool = False) -> Job:
    """Save after the step under way, and end. With `force`, end at once and without saving."""
    return plane.shown(plane.scheduler.command(entry.id, "force_cancel" if force else "cancel"))


@router.post("/jobs/{id}/pause", **_COMMAND)
def pause_job(entry: Known, plane: Plane) -> Job:
    """Save after the step under way, and wait. The job keeps its resources."""
    return plane.shown(plane.scheduler.command(entry.id, "pause"))


@router.post("/jobs/{id}/resume", **_COMMAND)
def resume_job(entry: Known, plane: Plane, apply_changes: bool = False) -> Job:
    """Go on after a pause. A cancelled or failed job is queued again, and goes on after its `saved_step`.
    With `apply_changes`, it does so even if what it learns from has changed."""
    return plane.shown(plane.scheduler.resume(entry.id, apply_changes=apply_changes))


@router.post("/jobs/{id}/checkpoint", **_COMMAND)
def checkpoint_job(entry: Known, plane: Plane) -> Job:
    """Save after the step under way."""
    return plane.shown(plane.scheduler.command(entry.id, "checkpoint"))


@router.post("/jobs/{id}/scale", status_code=202, responses=refusals(404, 409, 415))
def scale_job(entry: Known, scale: Scale, plane: Plane) -> Job:
    """Change the number of rollout replicas after the step under way."""
    return plane.shown(plane.scheduler.scale(entry.id, scale.replicas))
