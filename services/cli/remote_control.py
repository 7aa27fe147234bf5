"""The commands that submit, list and steer jobs on a control plane."""

import secrets
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from protocol.errors import BadInput, JobFailed
from protocol.job_file import load_job
from protocol.records import FINAL_STATES, JobState
from services.cli.arguments import LOCAL_SERVER, AsJson, JobFile, JobId, Overrides, Server
from services.cli.remote_output import (
    connect,
    learning_of,
    print_json,
    print_line,
    print_news,
    print_table,
    progress_of,
    state_of,
)

if TYPE_CHECKING:
    from services.client.connection import Connection

State = StrEnum("State", get_args(JobState))  # type: ignore[misc]
Ship = Annotated[bool, typer.Option(help="Without it, paths must hold on the cluster as they are here.")]
Extras = Annotated[
    list[Path] | None, typer.Option("--with", help="A further file, folder or glob to ship, such as images.")
]
_SUBMIT_TRIES = 3


def submit(
    job: JobFile,
    overrides: Overrides = None,
    ship: Ship = True,
    extras: Extras = None,
    key: Annotated[
        str | None, typer.Option(help="A second submit with this key gives the first job.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Then watch the job.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Queue a job, with its local data and code, and print its id."""
    from services.api.schemas import Job
    from services.client.connection import Unreachable

    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() and key):
        raise BadInput("--key must be printable ASCII, with no space at either end")
    connection = connect(server)
    request = _request(job, overrides, ship, extras, connection)
    headers = {"Idempotency-Key": key or secrets.token_hex(16)}  # so that trying again is safe
    for tries in range(1, _SUBMIT_TRIES + 1):
        try:
            queued = connection.call(Job, "POST", "/v1/jobs", json=request, headers=headers)
            break
        except Unreachable:
            if tries == _SUBMIT_TRIES:
                raise
            time.sleep(tries)
    if as_json:
        print_json(queued)
    else:
        print_line(queued.id)
    if follow:
        watch(queued.id, server, as_json)


def validate(
    job: JobFile,
    overrides: Overrides = None,
    ship: Ship = True,
    extras: Extras = None,
    server: Server = LOCAL_SERVER,
) -> None:
    """Run `paceline check` on the cluster, for the job as `submit` would send it."""
    from services.api.schemas import Validation

    connection = connect(server)
    request = _request(job, overrides, ship, extras, connection)
    reply = connection.call(Validation, "POST", "/v1/jobs/validate?full=true", json=request, timeout=700)
    print_line((reply.plan or "").rstrip())


def _request(
    file: Path, overrides: list[str] | None, ship: bool, extras: list[Path] | None, server: "Connection"
) -> dict[str, Any]:
    from services.client.shipping import as_request, shipped

    def say(text: str) -> None:
        print_line(text, "dim", stderr=True)

    job = load_job(file, overrides or ())
    if not str(job.output).endswith(f"/runs/{job.name}"):
        say("'output' is left out: the server chooses the run folder")
    if extras and not ship:
        raise BadInput("--with has no effect with --no-ship")
    home = file.parent.resolve() if ".." in file.parts else file.absolute().parent  # as in the job's paths
    return shipped(job, home, extras or (), server, say) if ship else as_request(job)


def jobs(
    state: Annotated[list[State] | None, typer.Option(help="May be repeated.")] = None,
    name: Annotated[str, typer.Option(help="Part of the name.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="Only the newest.")] = 50,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    from services.api.schemas import JobList

    connection, states = connect(server), list(map(str, state or ()))
    page = connection.get(JobList, "/v1/jobs", state=states, name=name, limit=min(limit, 1000))
    found = page.jobs
    while page.next is not None and len(found) < limit:
        page = connection.get(JobList, "/v1/jobs", state=states, name=name, limit=1000, cursor=page.next)
        found = (found + page.jobs)[:limit]
    if as_json:
        for each in found:
            print_json(each)
        return
    rows = (
        (
            j.id,
            j.name,
            state_of(j),
            progress_of(j),
            learning_of(j),
            f"{j.submitted_at.astimezone():%Y-%m-%d %H:%M}",
        )
        for j in found
    )
    print_table(("id", "name", "state", "step", "newest", "submitted"), rows)
    if page.total > len(found):
        print_line(f"{page.total - len(found):,} more; raise --limit", "dim", stderr=True)


def status(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Show a job's state, step and run folder."""
    from services.api.schemas import Job
    from services.client.connection import job_path

    job = connect(server).get(Job, job_path(job_id))
    if as_json:
        print_json(job)
        return
    facts = {"id": job.id, "name": job.name, "state": state_of(job), "step": progress_of(job)}
    for label, text in (
        facts | {"newest": learning_of(job), "folder": job.folder, "ray job": job.ray_job, "error": job.error}
    ).items():
        if text:
            print_line(f"{label:<8} {text}")


def watch(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Print a job's steps and events until it ends. The exit status is 0 if it succeeds."""
    from services.api.schemas import Job

    shown = None
    for news in connect(server).follow(job_id):
        if not isinstance(news, Job):
            print_news(news, as_json)
            continue
        if shown != (shown := state_of(news)):
            print_news(news, as_json)
        if news.state in FINAL_STATES and news.state != "succeeded":
            raise JobFailed(news.error or "the job was cancelled")


def pause(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Save after the step under way, and wait. The job keeps its resources."""
    _command(job_id, "pause", server, as_json)


def resume(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Go on after a pause, or queue a cancelled or failed job again."""
    _command(job_id, "resume", server, as_json)


def checkpoint(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Save after the step under way."""
    _command(job_id, "checkpoint", server, as_json)


def cancel(
    job_id: JobId,
    force: Annotated[bool, typer.Option("--force", help="At once, and without saving.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Save after the step under way, and end the job."""
    _command(job_id, "cancel", server, as_json, params={"force": force})


def scale(
    job_id: JobId,
    replicas: Annotated[int, typer.Argument(help="Rollout replicas.")],
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Change the number of a running job's samplers."""
    _command(job_id, "scale", server, as_json, json={"replicas": replicas})


def _command(job_id: str, name: str, server: str, as_json: bool, **request: Any) -> None:
    from services.api.schemas import Job
    from services.client.connection import job_path

    print_news(connect(server).call(Job, "POST", job_path(job_id, name), **request), as_json)


CONTROL_COMMANDS = (submit, validate, jobs, status, watch, pause, resume, checkpoint, scale, cancel)
