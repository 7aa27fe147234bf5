"""A job from start to end: take its folder, open its inbox, reserve its resources and run it."""

import asyncio

from protocol.errors import BadInput
from protocol.records import EVICTED, JobStatus
from services.cluster import ray_cluster
from services.controller.inbox import Inbox, open_inbox
from services.controller.layout import make_layout, most_replicas
from services.controller.memory import plan_memory
from services.controller.placement import cluster_gpus, reserve
from services.controller.supervisor import Supervisor
from services.plan import Plan
from services.run.folder import RunFolder
from services.run.journal import Journal, Observer
from services.run.mirror import Mirror
from services.run.resume import Resume, find_resume
from services.run.trackers import tracking


def run_plan(plan: Plan, observer: Observer | None = None, *, is_patient: bool = False) -> JobStatus:
    """Run or resume a job until it succeeds or is cancelled. Raises `BadInput` or `JobFailed` otherwise.

    A patient job waits for resources without a deadline.
    """
    folder = RunFolder.of(plan.job)
    with folder.claim() as info:
        resume, fetched = _starting_point(plan, folder, info.id)
        status = JobStatus(
            id=info.id, name=plan.job.name, state="starting", step=resume.position.step, steps=plan.steps
        )
        journal = Journal(folder, status, observer or Observer())
        if resume.is_finished:
            ways = f"raise 'steps' to go on with {folder.path}, or choose another output for a new run"
            journal.finish("succeeded", f"all {plan.steps} steps are done; {ways}")
            return journal.status
        with (
            tracking(plan.job, journal),
            journal.recording(),
            ray_cluster(),
            open_inbox(journal, plan.job.timeouts.call) as inbox,
        ):
            for news in fetched:
                journal.event("warning", "fetched", news)
            if not asyncio.run(inbox.attend(_run(plan, resume, inbox, journal, is_patient))):
                _finish_cancelled(journal, inbox)
        return journal.status


def _starting_point(plan: Plan, folder: RunFolder, job_id: str) -> tuple[Resume, list[str]]:
    """A job that is refused must not take `checkpoint.url` from the run that writes there."""
    if not (mirror := Mirror.of(plan.job, folder)):
        return find_resume(folder, plan), []
    fetched = mirror.fetch(job_id)
    try:
        resume = find_resume(folder, plan)
    except BadInput as error:
        if not fetched:
            raise
        raise BadInput(f"{error}. A new run also needs another checkpoint.url ({fetched[-1]})") from error
    mirror.own(job_id)
    return resume, fetched


def _finish_cancelled(journal: Journal, inbox: Inbox) -> None:
    if inbox.is_evicted:
        journal.finish_cancelled("cancelled by SIGTERM", EVICTED)
    else:
        journal.finish_cancelled("cancelled")


async def _run(plan: Plan, resume: Resume, inbox: Inbox, journal: Journal, is_patient: bool) -> None:
    job = plan.job
    layout = make_layout(job, cluster_gpus(), family=plan.model.shape.family)
    inbox.show_replicas(len(layout.seats["rollout"]), most_replicas(job, layout))

    def on_wait(message: str) -> None:
        journal.set_status(state="queued")
        journal.event("warning", "waiting", message)

    async with reserve(layout.bundles, job.timeouts.start, on_wait, is_patient=is_patient) as reservation:
        memory = plan_memory(plan, layout, reservation.card_bytes)
        journal.set_status(state="starting")
        resume.apply(journal, plan)
        for warning in (*plan.warnings, *layout.warnings):
            journal.event("warning", "plan", warning)
        journal.event("info", "layout", f"{layout.describe()}; {memory.describe()}")
        if not await Supervisor(plan, layout, memory, reservation, inbox, journal).run(resume):
            _finish_cancelled(journal, inbox)
            return
    adapter = f", and its adapter in {journal.folder.adapter}" if plan.lora else ""
    journal.finish("succeeded", f"finished; the model is in {journal.folder.model}{adapter}")
