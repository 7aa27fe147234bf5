"""Every algorithm runs this loop: generate, train, update weights, evaluate, save.

A step waits for its source, which may work ahead; then for the policy and the critic; then until every
replica has verified the new weights. These land between two tokens of any samples under way.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import EvalRecord
from paceline.services.controller.batch_source import BatchSource, Stopwatch, TrainBatch
from paceline.services.controller.dataset_source import DatasetSource
from paceline.services.controller.evaluation.figures import missing_figure
from paceline.services.controller.groups.faults import CallFailed
from paceline.services.controller.groups.reference import ReferenceWeights
from paceline.services.controller.groups.roles import TRAINED_ROLES, Roles
from paceline.services.controller.groups.trainers import PolicyAndCritic, Update
from paceline.services.controller.inbox import BEAT_SECONDS, Inbox
from paceline.services.controller.reports.alarms import Alarms
from paceline.services.controller.reports.samples import sample_records
from paceline.services.controller.reports.step_metrics import step_metrics
from paceline.services.controller.rollout.service import RolloutService
from paceline.services.controller.rollout_source import RolloutSource
from paceline.services.controller.saver import Saver
from paceline.services.plan.plan import Plan
from paceline.services.run.checkpoints import saved_steps
from paceline.services.run.logger import RunLogger
from paceline.services.run.manifest import Position
from paceline.services.run.retention import best_step


class Loop:
    def __init__(
        self,
        plan: Plan,
        roles: Roles,
        rollout: RolloutService,
        alarms: Alarms,
        inbox: Inbox,
        logger: RunLogger,
        start: Position,
    ) -> None:
        self._plan, self._job, self._replicas = plan, plan.job, roles.replicas
        self._rollout = rollout
        self._alarms, self._inbox, self._logger = alarms, inbox, logger
        self._trainers = PolicyAndCritic(plan, roles)
        self._reference = ReferenceWeights(plan.job, roles, logger.folder)
        self._saver = Saver(plan, self._trainers, self._reference, logger, start)
        taken = start.prompts_taken
        self._source: BatchSource = (
            RolloutSource(plan, roles, rollout, taken)
            if self._replicas
            else DatasetSource(plan, roles, taken)
        )
        self._done, self._is_mid_update = start, False

    async def run(self) -> bool:
        """Return true after the last step, and false if a command cancelled the job."""
        try:
            await self._reference.restore(self._done.step)
            if self._done.step == 0:
                await self._evaluate(0)
            while self._done.step < self._plan.steps and await self._handle_commands():
                await self._step(self._done.step + 1)
                self._logger.set_status(step=self._done.step)
                if self._should_save(self._done.step):
                    await self._save()
            if self._inbox.is_forced:
                return False
            await self._save(to_the_end=True)
            return self._done.step == self._plan.steps
        except (Exception, asyncio.CancelledError) as error:
            # The steps since the last checkpoint are lost only with a trained role, or during an update.
            has_lost_state = isinstance(error, CallFailed) and error.role in TRAINED_ROLES
            if self._inbox.is_evicted or (isinstance(error, Exception) and not has_lost_state):
                await self._save_before_leaving()
            raise
        finally:
            self._source.cancel()
            await self._saver.abandon()
            self._reference.discard()

    async def _step(self, step: int) -> None:
        clock = Stopwatch()
        if self._job.refreshes_reference_after(step - 1):
            with clock("sync"), self._inbox.uninterrupted():
                await self._reference.refresh(step - 1)
        batch = await self._source.generate(step, clock)
        async with self._uninterrupted_update():
            update = await self._train(step, batch, clock)
            probe_gap = await self._update_weights(step, clock)
        await self._evaluate_and_log(step, batch, update, probe_gap, clock)

    @asynccontextmanager
    async def _uninterrupted_update(self) -> AsyncIterator[None]:
        """Neither a first signal nor a replacement replica may meet weights that are half updated."""
        with self._inbox.uninterrupted():
            async with self._rollout.weights_lock:
                yield

    async def _train(self, step: int, batch: TrainBatch, clock: Stopwatch) -> Update:
        with clock("train"):
            await self._rollout.make_way_for_training()
            self._is_mid_update = True
            return await self._trainers.train(step, batch.batch, self._logger.folder.traces)

    async def _update_weights(self, step: int, clock: Stopwatch) -> float | None:
        if not self._replicas:
            return None
        with clock("sync"):
            return await self._rollout.update_weights(step)

    async def _evaluate_and_log(
        self, step: int, batch: TrainBatch, update: Update, probe_gap: float | None, clock: Stopwatch
    ) -> None:
        with self._inbox.uninterrupted():  # A step can be saved only once its records are written.
            if batch.groups:
                self._logger.pictures(each for group in batch.groups for each in group.thumbnails)
                self._logger.samples(sample_records(step, batch.groups, self._job.show_columns))
            with clock("eval"):
                evaluation = await self._evaluate(step)
            metrics = step_metrics(self._job, step, batch, update, probe_gap, evaluation, clock)
            self._logger.metrics(metrics)
            self._done, self._is_mid_update = self._done.after_step(batch.prompts_taken), False
        for kind, message in (*self._alarms.check(metrics, batch.reward_errors), *update.warnings):
            self._logger.event("warning", kind, message, step)

    async def _handle_commands(self) -> bool:
        """Return true when the next step may start, or false if none should."""
        while True:
            self._saver.check()
            kinds = await self._inbox.read()
            if self._inbox.is_cancelled:
                return False
            if "checkpoint" in kinds or self._inbox.is_paused:  # A pause may last for days.
                await self._save(to_the_end=self._inbox.is_paused)
            if "scale" in kinds or self._inbox.replicas != len(self._replicas):
                await self._replicas.resize(self._inbox.replicas)
            self._logger.set_paused(self._inbox.is_paused)
            if not self._inbox.is_paused:
                return True
            await asyncio.sleep(BEAT_SECONDS)

    async def _evaluate(self, step: int) -> EvalRecord | None:
        if not self._plan.held_out.prompts or not self._is_due(self._job.eval.every, step):
            return None
        record, samples, groups, errors = await self._source.evaluate(step)
        if problem := missing_figure(record, self._job):
            if step == 0:
                raise BadInput(problem)
            self._logger.event("warning", "plan", problem, step)
        if errors:
            message = f"{len(errors)} held-out samples failed to score: {errors[0]}"
            self._logger.event("warning", "reward_error", message, step)
        self._logger.pictures(each for group in groups for each in group.thumbnails)
        self._logger.evaluation(record, samples)
        return record

    async def _save(self, *, to_the_end: bool = False) -> None:
        with self._inbox.uninterrupted():
            await self._saver.begin(self._done)
            if to_the_end:
                await self._saver.finish()

    async def _save_before_leaving(self) -> None:
        """Its failure must not hide why the loop ends."""
        try:
            await (self._saver.finish() if self._is_mid_update else self._save(to_the_end=True))
        except (JobFailed, OSError) as error:
            self._logger.event("warning", "save_failed", f"step {self._done.step} is not saved: {error}")

    def _should_save(self, step: int) -> bool:
        spec, folder = self._job.checkpoint, self._logger.folder
        if self._is_due(spec.every, step) or self._saver.is_overdue:
            return True
        is_evaluated = self._is_due(self._job.eval.every, step)
        return is_evaluated and best_step(folder, spec.best, [*saved_steps(folder), step]) == step

    def _is_due(self, every: int, step: int) -> bool:
        return step % every == 0 or step == self._plan.steps
