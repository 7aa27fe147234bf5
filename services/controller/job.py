"""A job from start to end: take its folder, place its actors, run the loop, export."""

import asyncio

from protocol.errors import JobFailed
from protocol.job import Precision
from protocol.messages import ExportRequest
from protocol.records import JobStatus, StepMetrics
from services.cluster import ray_cluster
from services.controller.alarms import Alarms
from services.controller.inbox import Inbox, open_inbox
from services.controller.layout import Layout, make_layout
from services.controller.learners import Learners
from services.controller.loop import Loop
from services.controller.memory import plan_memory
from services.controller.placement import cluster_gpus, reserve
from services.controller.roles import Roles, start_roles
from services.controller.weight_sync import WeightSync
from services.plan import Plan
from services.run.export import exporting, exporting_adapter
from services.run.files import read_lines
from services.run.folder import RunFolder
from services.run.journal import Journal, Observer
from services.run.resume import Resume, find_resume
from services.run.trackers import tracking
from workers.actors.model_actors import TrainerActor


def run_plan(plan: Plan, observer: Observer | None = None, *, is_patient: bool = False) -> JobStatus:
    """Run or resume a job until it succeeds or is cancelled. Raises `BadInput` or `JobFailed` otherwise.

    A patient job waits for resources without a deadline.
    """
    folder = RunFolder.of(plan.job)
    with folder.claim() as info:
        resume = find_resume(folder, plan)
        status = JobStatus(
            id=info.id, name=plan.job.name, state="starting", step=resume.position.step, steps=plan.steps
        )
        journal = Journal(folder, status, observer or Observer())
        if resume.is_finished:
            journal.finish(
                "succeeded", f"all {plan.steps} steps are done; raise 'steps' to go on with {folder.path}"
            )
            return journal.status
        with (
            tracking(plan.job, journal),
            journal.recording(),
            ray_cluster(),
            open_inbox(journal, plan.job.timeouts.call) as inbox,
        ):
            if not asyncio.run(inbox.attend(_run(plan, resume, inbox, journal, is_patient))):
                journal.finish("cancelled", "cancelled; the same command resumes from the last checkpoint")
        return journal.status


async def _run(plan: Plan, resume: Resume, inbox: Inbox, journal: Journal, is_patient: bool) -> None:
    job, logs = plan.job, journal.folder.logs
    layout = make_layout(job, cluster_gpus(), family=plan.model.shape.family)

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
        async with start_roles(plan, layout, memory, reservation, logs, inbox.show_actors) as roles:
            if reason := await roles.trainer.call_one(0, TrainerActor.why_unpacked):
                message = (
                    f"this '{plan.model.shape.family}' model runs one sequence to a row, which is slower"
                )
                journal.event("warning", "unpacked", f"{message}: {reason}")
            if resume.checkpoint:
                await Learners(plan, roles).load(resume.checkpoint)
            sync = WeightSync(roles, memory)
            await sync.connect(plan, layout)
            journal.set_status(state="running")
            loop = Loop(plan, roles, sync, Alarms(layout.precision), inbox, journal, resume.position)
            if not await loop.run():
                journal.finish("cancelled", "cancelled; the same command resumes from here")
                return
            _refuse_untrained(journal.folder)
            await sync.make_room_to_train()  # Offloaded weights come back for the export.
            await _export(plan, layout, roles, journal.folder)
    adapter = f", and its adapter in {journal.folder.adapter}" if plan.lora else ""
    journal.finish("succeeded", f"finished; the model is in {journal.folder.model}{adapter}")


def _refuse_untrained(folder: RunFolder) -> None:
    if not any(step.updates for step, _ in read_lines(folder.metrics, StepMetrics)):
        raise JobFailed(f"every update was skipped, so no model is exported; {folder.events} says why")


async def _export(plan: Plan, layout: Layout, roles: Roles, folder: RunFolder) -> None:
    wanted = plan.job.checkpoint.export_precision
    precision: Precision = layout.precision if wanted == "auto" else wanted
    with exporting(plan, precision, folder) as model, exporting_adapter(plan, folder) as adapter:
        request = ExportRequest(folder=model, precision=precision, adapter_folder=adapter)
        await roles.trainer.call(TrainerActor.export, request)
