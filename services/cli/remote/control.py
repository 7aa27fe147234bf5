"""The commands that submit, list and steer jobs on a control plane."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from paceline.protocol.errors import JobFailed
from paceline.protocol.records import FINAL_STATES, JobState
from paceline.protocol.rest import LOCAL_SERVER
from paceline.services.cli.arguments import ApplyChanges, AsJson, JobFile, JobId, Overrides, Server
from paceline.services.cli.remote.output import (
    connect,
    newest_metric,
    print_json,
    print_line,
    print_table,
    print_update,
    progress_of,
    state_of,
)

State = StrEnum("State", get_args(JobState))  # type: ignore[misc]
Ship = Annotated[bool, typer.Option(help="Without it, paths must hold on the cluster as they are here.")]
Extras = Annotated[
    list[Path] | None, typer.Option("--with", help="A further file, folder or glob to ship, such as images.")
]


def submit(
    job: JobFile,
    overrides: Overrides = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="KEY=A,B", help="A job for each value. May be repeated."),
    ] = None,
    ship: Ship = True,
    extras: Extras = None,
    key: Annotated[
        str | None, typer.Option(help="A second submit with this key gives the first job.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Then watch the job.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Queue a job or a sweep, with its local data and code, and print each id."""
    client = connect(server)
    if sweeps:
        queued = client.sweep(job, sweeps, overrides or (), ship=ship, extras=extras or (), key=key)
    else:
        queued = [client.submit(job, overrides or (), ship=ship, extras=extras or (), key=key)]
    for each in queued:
        if as_json:
            print_json(each)
        else:
            print_line(f"{each.id} {each.name}" if sweeps else each.id)
    if not follow:
        return
    failures = []
    for each in queued:
        try:
            watch(each.id, server, as_json)
        except JobFailed as error:
            failures.append(f"{each.name}: {error}" if sweeps else str(error))
    if failures:
        raise JobFailed("\n".join(failures))


def validate(
    job: JobFile,
    overrides: Overrides = None,
    ship: Ship = True,
    extras: Extras = None,
    server: Server = LOCAL_SERVER,
) -> None:
    """Run `paceline check` on the cluster, for the job as `submit` would send it."""
    print_line(connect(server).validate(job, overrides or (), ship=ship, extras=extras or ()))


def jobs(
    state: Annotated[list[State] | None, typer.Option(help="May be repeated.")] = None,
    name: Annotated[str, typer.Option(help="Part of the name.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="Only the newest.")] = 50,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    page = connect(server).jobs([cast(JobState, str(each)) for each in state or ()], name, limit)
    found = page.jobs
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
            newest_metric(j),
            f"{j.submitted_at.astimezone():%Y-%m-%d %H:%M}",
        )
        for j in found
    )
    print_table(("id", "name", "state", "step", "newest", "submitted"), rows)
    if page.total > len(found):
        print_line(f"{page.total - len(found):,} more; raise --limit", "dim", stderr=True)


def status(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Show a job's state, step and run folder."""
    job = connect(server).status(job_id)
    if as_json:
        print_json(job)
        return
    facts = {"id": job.id, "name": job.name, "state": state_of(job), "step": progress_of(job)}
    if job.parent:
        facts["parent"] = f"{job.parent.id} ({job.parent.name}), at step {job.parent.step}"
    for label, text in (
        facts
        | {"newest": newest_metric(job), "folder": job.folder, "ray job": job.ray_job, "error": job.error}
    ).items():
        if text:
            print_line(f"{label:<8} {text}")


def watch(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Print a job's steps and events until it ends. The exit status is 0 if it succeeds."""
    from paceline.protocol.rest import Job

    shown = None
    for update in connect(server).watch(job_id):
        if not isinstance(update, Job):
            print_update(update, as_json)
            continue
        if state_of(update) != shown:
            shown = state_of(update)
            print_update(update, as_json)
        if update.state in FINAL_STATES and update.state != "succeeded":
            raise JobFailed(update.error or "the job was cancelled")


def pause(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Save after the step under way, and wait. The job keeps its resources."""
    print_update(connect(server).pause(job_id), as_json)


def resume(
    job_id: JobId,
    apply_changes: ApplyChanges = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Go on after a pause, or queue a cancelled or failed job again."""
    job = connect(server).resume(job_id, apply_changes=apply_changes)
    print_update(job, as_json)
    if job.state == "queued" and job.unsaved_steps:
        update = f"it goes on after step {job.saved_step}; unsaved steps that run again: {job.unsaved_steps}"
        print_line(update, "yellow", stderr=True)


def checkpoint(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Save after the step under way."""
    print_update(connect(server).checkpoint(job_id), as_json)


def cancel(
    job_id: JobId,
    force: Annotated[bool, typer.Option("--force", help="At once, and without saving.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Save after the step under way, and end the job."""
    print_update(connect(server).cancel(job_id, force=force), as_json)


def scale(
    job_id: JobId,
    replicas: Annotated[int, typer.Argument(help="Rollout replicas.")],
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Change the number of a running job's rollout replicas."""
    print_update(connect(server).scale(job_id, replicas), as_json)


CONTROL_COMMANDS = (submit, validate, jobs, status, watch, pause, resume, checkpoint, scale, cancel)
