"""A job takes its folder, opens its inbox, reserves its resources and runs."""

import asyncio
import contextvars
import signal
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

from paceline.protocol.config.secret_options import remember_secrets_of
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import EVICTED, JobStatus
from paceline.services.cluster.connection import ray_cluster
from paceline.services.controller.groups.placement import lay_out, reserve
from paceline.services.controller.inbox import Inbox, open_inbox
from paceline.services.controller.stop_signals import StopSignals
from paceline.services.controller.supervisor import Supervisor
from paceline.services.plan.layout import most_replicas
from paceline.services.plan.memory.budget import plan_memory
from paceline.services.plan.plan import Plan
from paceline.services.run.checkpoints import path_of
from paceline.services.run.disk import check_disk_space, refuse_temporary_output
from paceline.services.run.export.written import exported_files
from paceline.services.run.folder import RunFolder
from paceline.services.run.journal import Journal, Observer
from paceline.services.run.mirror import Mirror, UploadFailed
from paceline.services.run.resume import Resume, find_resume
from paceline.services.run.trackers import tracking


def run_plan(plan: Plan, observer: Observer | None = None, *, is_patient: bool = False) -> JobStatus:
    """Run or resume a job until it succeeds or is cancelled. Raise `BadInput` or `JobFailed` otherwise.

    A patient job waits for resources without a deadline.
    """
    remember_secrets_of(plan.job)
    refuse_temporary_output(plan.job)
    folder, signals = RunFolder.of(plan.job), StopSignals()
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
            ExitStack() as until_ray_has_ended,
            ray_cluster() as is_shared,
        ):
            # Ray's start sets a handler of its own. A signal that cut its end short would leave its agents.
            until_ray_has_ended.enter_context(signals.caught())
            with open_inbox(journal, plan.job.timeouts.call, signals) as inbox:
                for news in fetched:
                    journal.event("warning", "fetched", news)
                _run_to_the_end(inbox.attend(_run(plan, resume, inbox, journal, is_patient, is_shared)))
                if journal.status.state != "succeeded":
                    _finish_cancelled(journal, signals)
    signals.pass_on()
    return journal.status


def _run_to_the_end(work: Coroutine[Any, Any, None]) -> None:
    """A notebook's thread runs an event loop already. It stays the one that catches signals, and waits."""
    if asyncio._get_running_loop() is None:
        asyncio.run(work)
        return
    thread = ThreadPoolExecutor(1)
    done = thread.submit(contextvars.copy_context().run, asyncio.run, work)  # Output goes to the cell.
    thread.shutdown(wait=False)
    while not done.done():
        wait([done], timeout=0.1)  # A signal that another thread took would not end a longer wait.
    done.result()


def _starting_point(plan: Plan, folder: RunFolder, job_id: str) -> tuple[Resume, list[str]]:
    """A job that is refused must not take `checkpoint.url` from the run that writes there."""
    mirror = Mirror.of(plan.job, folder)
    fetched = mirror.fetch(job_id) if mirror else []
    try:
        resume = find_resume(folder, plan)
    except BadInput as error:
        if not fetched:
            raise
        raise BadInput(f"{error}. A new run also needs another checkpoint.url ({fetched[-1]})") from error
    if not resume.is_finished:
        check_disk_space(plan, folder, resume.position.step)
    if mirror:
        mirror.own(job_id)
    return resume, fetched


def _finish_cancelled(journal: Journal, signals: StopSignals) -> None:
    # The control plane queues an evicted job again.
    error = EVICTED if signals.first == signal.SIGTERM and not signals.is_repeated else None
    journal.finish_cancelled(f"cancelled by {signals.name}" if signals.first else "cancelled", error)


async def _run(
    plan: Plan, resume: Resume, inbox: Inbox, journal: Journal, is_patient: bool, is_shared: bool
) -> None:
    def on_wait(message: str) -> None:
        journal.set_status(state="queued")
        journal.event("warning", "waiting", message)

    plan, layout = await lay_out(plan, on_wait, is_shared=is_shared, is_patient=is_patient)
    job = plan.job
    inbox.show_replicas(len(layout.assignments["rollout"]), most_replicas(job, layout))
    async with reserve(layout.bundles, job.timeouts.start, on_wait, is_patient=is_patient) as reservation:
        memory = plan_memory(plan, layout, reservation.gpu_capacity, reservation.host_capacity)
        journal.set_status(state="starting")
        resume.apply(journal, plan)
        for warning in (*plan.warnings, *layout.warnings):
            journal.event("warning", "plan", warning)
        journal.event("info", "layout", f"{layout.describe(job)}; {memory.describe()}")
        if not await Supervisor(plan, layout, memory, reservation, inbox, journal).run(resume):
            return
    if mirror := Mirror.of(job, journal.folder):
        await _upload_results(mirror, plan, journal)
    adapter = f", and its adapter in {journal.folder.adapter}" if plan.lora else ""
    journal.finish("succeeded", f"finished; the model is in {journal.folder.model}{adapter}")


async def _upload_results(mirror: Mirror, plan: Plan, journal: Journal) -> None:
    """The run folder may go with its machine, so a job whose results are only there has not succeeded."""
    job, folder = plan.job, journal.folder
    checkpoint = path_of(folder.checkpoints, plan.steps)
    files = exported_files(folder)
    try:
        await mirror.in_background(
            lambda: mirror.upload_results(checkpoint, job.checkpoint.keep, files), job.timeouts.call
        )
    except UploadFailed as error:
        raise JobFailed(
            f"all steps are done and the model is in {folder.model}, but the upload to {mirror.url} failed: "
            f"{error}; the same command (if submitted, `paceline resume`) uploads again"
        ) from error
    journal.event("info", "upload", f"copied the export to {mirror.export_url(checkpoint)}")
