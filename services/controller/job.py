"""A job takes its folder, opens its inbox, reserves its resources and runs."""

import asyncio
import contextvars
import signal
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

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
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.manifest import read_history
from paceline.services.run.remote_store import RemoteStore, UploadFailed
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
        logger = RunLogger(folder, status, observer or Observer())
        if resume.is_finished:
            ways = f"raise 'steps' to go on with {folder.path}, or choose another output for a new run"
            logger.finish("succeeded", f"all {plan.steps} steps are done; {ways}")
            return logger.status
        with (
            tracking(plan.job, logger),
            logger.recording(),
            ExitStack() as until_ray_has_ended,
            ray_cluster() as is_shared,
            nullcontext() if plan.multimodal else _one_torch_thread(),
        ):
            # Ray's start sets a handler of its own. A signal that cut its end short would leave its agents.
            until_ray_has_ended.enter_context(signals.caught())
            with open_inbox(
                logger, plan.job.timeouts.call, signals, uploads=bool(plan.job.checkpoint.url)
            ) as inbox:
                for news in fetched:
                    logger.event("warning", "fetched", news)
                _run_to_the_end(inbox.attend(_run(plan, resume, inbox, logger, is_patient, is_shared)))
                if logger.status.state != "succeeded":
                    _finish_cancelled(logger, signals)
    signals.pass_on()
    return logger.status


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """But for images, the controller's tensors are small, and idle threads would spin on others' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
    remote = RemoteStore.of(plan.job, folder)
    fetched = remote.fetch(job_id) if remote else []
    try:
        resume = find_resume(folder, plan)
    except BadInput as error:
        if not fetched:
            raise
        raise BadInput(f"{error}. A new run also needs another checkpoint.url ({fetched[-1]})") from error
    if not resume.is_finished:
        check_disk_space(plan, folder, resume.position.step)
    if remote:
        remote.own(job_id)
    return resume, fetched


def _finish_cancelled(logger: RunLogger, signals: StopSignals) -> None:
    # The control plane queues an evicted job again.
    error = EVICTED if signals.first == signal.SIGTERM and not signals.is_repeated else None
    logger.finish_cancelled(f"cancelled by {signals.name}" if signals.first else "cancelled", error)


async def _run(
    plan: Plan, resume: Resume, inbox: Inbox, logger: RunLogger, is_patient: bool, is_shared: bool
) -> None:
    def on_wait(message: str) -> None:
        logger.set_status(state="queued")
        logger.event("warning", "waiting", message)

    # A run may have no checkpoint yet, and one that was fetched has nothing else.
    was_on_gpus = "cuda" in (read_history(logger.folder).device, plan.layout_keys.get("device"))
    plan, layout = await lay_out(
        plan, on_wait, is_shared=is_shared, is_patient=is_patient, was_on_gpus=was_on_gpus
    )
    job = plan.job
    inbox.show_replicas(len(layout.assignments["rollout"]), most_replicas(job, layout))
    async with reserve(layout.bundles, job.timeouts.start, on_wait, is_patient=is_patient) as reservation:
        memory = plan_memory(plan, layout, reservation.gpu_capacity, reservation.host_capacity)
        logger.set_status(state="starting")
        resume.apply(logger, plan)
        for warning in (*plan.warnings, *layout.warnings):
            logger.event("warning", "plan", warning)
        logger.event("info", "layout", f"{layout.describe(job)}; {memory.describe()}")
        if not await Supervisor(plan, layout, memory, reservation, inbox, logger).run(resume):
            return
    if remote := RemoteStore.of(job, logger.folder):
        await _upload_results(remote, plan, logger)
    adapter = f", and its adapter in {logger.folder.adapter}" if plan.lora else ""
    logger.finish("succeeded", f"finished; the model is in {logger.folder.model}{adapter}")


async def _upload_results(remote: RemoteStore, plan: Plan, logger: RunLogger) -> None:
    """The run folder may go with its machine, so a job whose results are only there has not succeeded."""
    job, folder = plan.job, logger.folder
    checkpoint = path_of(folder.checkpoints, plan.steps)
    files = exported_files(folder)
    try:
        await remote.in_background(
            lambda: remote.upload_results(checkpoint, job.checkpoint.keep, files), job.timeouts.call
        )
    except UploadFailed as error:
        raise JobFailed(
            f"all steps are done and the model is in {folder.model}, but the upload to {remote.url} failed: "
            f"{error}; the same command (if submitted, `paceline resume`) uploads again"
        ) from error
    logger.event("info", "upload", f"copied the export to {remote.export_url(checkpoint)}")
