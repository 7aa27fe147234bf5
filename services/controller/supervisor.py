"""The supervisor runs the loop until it ends, and goes back to a checkpoint when a trained role is lost.

The other roles stay alive then, and the rollout engines get the checkpoint's weights. They replace their own
lost actors, too. All roles start again only where that fails, or where a role needs smaller micro-batches.
"""

import asyncio
import time
from dataclasses import replace
from itertools import islice
from typing import cast

from paceline.protocol.config.engines import Precision
from paceline.protocol.config.job import EngineRole
from paceline.protocol.errors import JobFailed
from paceline.protocol.records import StepMetrics
from paceline.services.controller.groups.diagnosis import diagnosed, members
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    CallFailed,
    OutOfHostMemory,
    RestartBudget,
)
from paceline.services.controller.groups.placement import Reservation
from paceline.services.controller.groups.roles import TRAINED_ROLES, Roles, start_roles
from paceline.services.controller.groups.trainers import PolicyAndCritic
from paceline.services.controller.inbox import Inbox
from paceline.services.controller.loop import Loop
from paceline.services.controller.reports.alarms import BASELINE_STEPS, Alarms
from paceline.services.controller.rollout.service import RolloutService
from paceline.services.controller.rollout.update_group import WeightUpdateGroup
from paceline.services.plan.layout import Layout
from paceline.services.plan.memory.budget import CPU_ADVICE, MemoryPlan, shrunk_on_cpu
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.plan import Plan
from paceline.services.run.export.contents import exporting
from paceline.services.run.files import read_lines
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.manifest import record_precision
from paceline.services.run.remote_store import repair_checkpoints
from paceline.services.run.resume import Resume, find_resume, require_an_update
from paceline.workers.actors.model_actors import TrainerActor


class Supervisor(Observer):
    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        memory: MemoryPlan,
        reservation: Reservation,
        inbox: Inbox,
        logger: RunLogger,
    ) -> None:
        self._plan, self._layout, self._memory, self._reservation = plan, layout, memory, reservation
        self._inbox, self._logger = inbox, logger
        self._budget = RestartBudget(plan.job.recovery)
        self._broke_at: float | None = None

    def on_metrics(self, metrics: StepMetrics) -> None:
        self._budget.reach(metrics.step)

    async def run(self, resume: Resume) -> bool:
        """Return true once the model is exported, and false if a command cancelled the job."""
        self._budget.reach(resume.position.step)
        with self._plan.code.shared(), self._logger.watched_by(self):
            while True:
                try:
                    return await self._run_on_new_roles(resume)
                except OutOfHostMemory as error:
                    self._shrink_all_roles(error)
                    wait = self._note_fault(error, f"All roles start again, with {self._memory.describe()}.")
                except (ActorDied, ActorError) as error:
                    cure = self._shrink_micro_batches(error) if isinstance(error, ActorError) else ""
                    wait = self._note_fault(error, f"All roles start again{cure}.")
                resume = await self._rewind(wait)

    async def _run_on_new_roles(self, resume: Resume) -> bool:
        async with start_roles(
            self._plan,
            self._layout,
            self._memory,
            self._reservation,
            self._logger.folder.logs,
            self._budget,
            self._logger.event,
            self._inbox.show_actors,
        ) as roles:
            while True:
                try:
                    return await self._train(roles, resume)
                except CallFailed as error:
                    if error.role not in TRAINED_ROLES:
                        raise
                    fault = await diagnosed(error, members(roles.trainer) + members(roles.critic))
                    if not isinstance(fault, ActorDied):
                        raise
                wait = self._note_fault(fault, "Training starts again from the last checkpoint.")
                ended = await roles.end_training()
                resume = await self._rewind(wait)
                await roles.restart(ended)

    async def _train(self, roles: Roles, resume: Resume) -> bool:
        plan, layout, memory, logger = self._plan, self._layout, self._memory, self._logger
        if not self._broke_at and (reason := await roles.trainer.call_one(0, TrainerActor.why_unpacked)):
            message = f"'{plan.model.shape.architecture}' runs one sequence to a row, which is slower"
            logger.event("warning", "unpacked", f"{message}: {reason}")
        if resume.checkpoint:
            await PolicyAndCritic(plan, roles).load(resume.checkpoint)
        update_group = WeightUpdateGroup(plan, layout, memory, roles.trainer, roles.replicas)
        rollout = RolloutService(roles.replicas, update_group, is_deterministic=plan.job.deterministic)
        if roles.replicas:
            await rollout.update_weights(resume.position.step)
        if self._broke_at:
            seconds, self._broke_at = time.monotonic() - self._broke_at, None
            logger.event(
                "info", "recovered", f"going on from step {resume.position.step}, {seconds:.0f} s later"
            )
        elif (done := resume.position.step) < plan.steps:
            logger.event("info", "started", f"all roles are ready for steps {done + 1} to {plan.steps}")
        logger.set_status(state="running")
        first = [step for step, _ in islice(read_lines(logger.folder.metrics, StepMetrics), BASELINE_STEPS)]
        alarms = Alarms(layout.precision, plan.job.rollout.max_new_tokens, first)
        record_precision(logger.folder, layout.precision)
        loop = Loop(plan, roles, rollout, alarms, self._inbox, logger, resume.position)
        if not await loop.run():
            return False
        await roles.replicas.sleep()  # Offloaded weights come back for the export.
        await self._export(roles)
        return True

    def _note_fault(self, fault: CallFailed, cure: str) -> float:
        """Return the seconds to wait before the restart."""
        wait = self._budget.spend("the job", fault)
        self._logger.event("warning", "recovering", f"{fault}\n{cure}")
        self._logger.set_status(state="recovering")
        self._broke_at = self._broke_at or time.monotonic()
        return wait

    async def _rewind(self, wait: float) -> Resume:
        """Bring the run folder back to its newest sound checkpoint."""
        logger = self._logger
        await asyncio.sleep(wait)
        await self._reservation.settle(self._plan.job.timeouts.start)
        await asyncio.to_thread(repair_checkpoints, self._plan.job, logger)
        # The plan is the one that was accepted, even against an older checkpoint than it started from.
        accepted = replace(self._plan, apply_changes=True)
        resume = await asyncio.to_thread(find_resume, logger.folder, accepted)
        logger.set_status(step=resume.position.step)
        resume.apply(logger, self._plan)
        return resume

    def _shrink_micro_batches(self, error: ActorError) -> str:
        """Any other error would only come again. A lone rank retries by itself; several cannot, as the others
        wait in a collective."""
        role, memory = cast(EngineRole, error.role), self._memory
        spec = self._plan.job.engines().get(role)
        if not (error.is_out_of_memory and spec and (spec.parallel.ranks > 1 or spec.cpu_offload)):
            raise error
        self._memory = memory.with_half_budget(role, self._plan.longest_trained)
        if self._memory == memory:
            raise error
        return f", with {role}.token_budget: {self._memory.budget_of(role)}"

    def _shrink_all_roles(self, error: OutOfHostMemory) -> None:
        smaller = shrunk_on_cpu(MemoryInputs.of(self._plan), self._layout, self._memory)
        if smaller == self._memory:
            least = f"The work cannot shrink any further than {smaller.describe()}"
            raise JobFailed(f"{error}\n{least}. {CPU_ADVICE}") from error
        self._memory = smaller

    async def _export(self, roles: Roles) -> None:
        plan, folder = self._plan, self._logger.folder
        require_an_update(folder)
        wanted = plan.job.checkpoint.export_precision
        precision: Precision = self._layout.precision if wanted == "auto" else wanted
        with exporting(plan, precision, self._logger) as request:
            await roles.trainer.call(TrainerActor.export, request)
