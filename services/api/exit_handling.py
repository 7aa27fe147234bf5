"""How a job ended, from its folder and its Ray job, and whether it should start again by itself."""

from contextlib import suppress
from pathlib import Path

from paceline.protocol.errors import BadInput
from paceline.protocol.records import EVICTED, FINAL_STATES, EvalRecord, Event, JobStatus, StepMetrics
from paceline.services.api.catalog import Entry
from paceline.services.api.transitions import Changes, ended, waiting
from paceline.services.cluster.ray_jobs import RayJob
from paceline.services.run.checkpoints import saved_steps
from paceline.services.run.files import (
    append_records,
    drop_unfinished_line,
    last_step,
    read_record,
    records_after,
)
from paceline.services.run.folder import RunFolder

MAX_RESTARTS = 3


def stored_status(folder: RunFolder) -> JobStatus | None:
    with suppress(BadInput, OSError):
        return read_record(folder.status, JobStatus)
    return None


def metrics_at(entry: Entry, step: int) -> StepMetrics | None:
    with suppress(BadInput, OSError):
        return next(records_after(RunFolder(Path(entry.folder)).metrics, StepMetrics, step - 1), None)
    return None


def resume_point(entry: Entry) -> Changes:
    """Tells where the job would resume and what that would drop, if this server can read its folder."""
    folder = RunFolder(Path(entry.folder))
    with suppress(BadInput, OSError):
        if folder.info.exists():
            saved = max(saved_steps(folder), default=0)
            return {"saved_step": saved, "unsaved_steps": max(0, (last_step(folder.metrics) or 0) - saved)}
    return {}


def requeued(entry: Entry) -> Changes:
    """A job that is queued again shows the step from which it will go on."""
    return progress(
        entry, entry.model_copy(update={"step": resume_point(entry).get("saved_step", entry.step)})
    )


def progress(entry: Entry, status: JobStatus) -> Changes:
    changes: Changes = {"step": status.step, "steps": status.steps}
    if status.step != entry.step:
        metrics = metrics_at(entry, status.step)
        changes |= {key: getattr(metrics, key, None) for key in ("reward_mean", "loss")}
        evaluation = _evaluation_by(entry, status.step)
        changes["eval_reward"] = evaluation and evaluation.reward_mean
        changes["eval_loss"] = evaluation and evaluation.loss
    return changes


def _evaluation_by(entry: Entry, step: int) -> EvalRecord | None:
    path = RunFolder(Path(entry.folder)).evals
    with suppress(BadInput, OSError):
        if (evaluated := last_step(path, before=step + 1)) is not None:
            return next(records_after(path, EvalRecord, evaluated - 1), None)
    return None


def handle_exit(entry: Entry, ray_job: RayJob | None, status: JobStatus | None) -> Changes:
    """The job's process is gone. `ray_job` is None if it was not ours, or went with its cluster."""
    folder = RunFolder(Path(entry.folder))
    reached = progress(entry, status) if status else {}
    is_cluster_gone = entry.is_ours and ray_job is None
    is_stopped = entry.is_cancelling or (ray_job and ray_job.was_stopped)
    if status and status.error == EVICTED and entry.origin == "api" and not is_stopped:
        return reached | _automatic_restart(entry, folder, EVICTED)
    if status and status.state in FINAL_STATES and (status.state == "succeeded" or not is_cluster_gone):
        return reached | ended(status.state, status.error)
    if is_stopped:
        return reached | ended("cancelled")
    if entry.origin != "api":
        cause = "was cut off" if status else f"has ended, and this server cannot read {folder.status}"
        return reached | ended("failed", f"the job {cause}; the command that started it resumes it")
    cause = ray_job.describe_failure(folder.controller_log) if ray_job else "the job's cluster is gone"
    # A process that said why it could not start would say so again, and one that died in its checks too.
    is_checked = entry.is_placed or entry.state == "queued"
    if ray_job and ray_job.exit_code is not None and (ray_job.exit_code == 2 or not is_checked):
        return reached | ended("failed", cause) | {"was_refused": ray_job.exit_code == 2}
    return reached | _automatic_restart(entry, folder, cause)


def _automatic_restart(entry: Entry, folder: RunFolder, cause: str) -> Changes:
    saved = max(saved_steps(folder), default=0)
    restarts = 1 if saved > entry.revived_from else entry.revivals + 1
    if restarts > MAX_RESTARTS:
        return ended("failed", f"{cause}; it was started again {MAX_RESTARTS} times, and saved no new step")
    with suppress(OSError):
        drop_unfinished_line(folder.events)
        message = f"{cause}; it goes on from step {saved}"
        append_records(folder.events, [Event(step=saved, level="warning", kind="revived", message=message)])
    state = waiting("paused" if entry.state == "paused" else "queued")
    return state | {"revivals": restarts, "revived_from": saved, "step": saved}
