"""The loop of every algorithm: take a scored batch, train, sync, evaluate, save.

Who waits on whom: a step waits for its source, which may work ahead; then for the learners; then until
every sampler has proven the new weights. A sync lands between two tokens of any samples under way.
"""

import asyncio

from paceline.protocol.errors import JobFailed
from paceline.protocol.records import EvalRecord
from paceline.services.controller.alarms import Alarms
from paceline.services.controller.dataset_source import DatasetSource
from paceline.services.controller.groups.faults import CallFailed
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.groups.trainers import PolicyAndCritic
from paceline.services.controller.inbox import BEAT_SECONDS, Inbox
from paceline.services.controller.reports import sample_records
from paceline.services.controller.rollout.weight_sync import WeightSync
from paceline.services.controller.sampled_source import SampledSource
from paceline.services.controller.saver import Saver
from paceline.services.controller.source import BatchSource
from paceline.services.controller.step_metrics import step_metrics
from paceline.services.controller.stopwatch import Stopwatch
from paceline.services.plan.plan import Plan
from paceline.services.run.journal import Journal
from paceline.services.run.resume import Position


class Loop:
    def __init__(
        self,
        plan: Plan,
        roles: Roles,
        sync: WeightSync,
        alarms: Alarms,
        inbox: Inbox,
        journal: Journal,
        start: Position,
    ) -> None:
        self._plan, self._job, self._replicas, self._sync = plan, plan.job, roles.replicas, sync
        self._alarms, self._inbox, self._journal = alarms, inbox, journal
        self._trainers = PolicyAndCritic(plan, roles)
        self._saver = Saver(plan, self._trainers, journal, start)
        taken = start.prompts_taken
        self._source: BatchSource = (
            SampledSource(plan, roles, sync, taken) if self._replicas else DatasetSource(plan, roles, taken)
        )
        self._done, self._is_mid_update = start, False

    async def run(self) -> bool:
        """True after the last step; False if a command cancelled the job."""
        try:
            if self._done.step == 0:
                await self._evaluate(0)
            while self._done.step < self._plan.steps and await self._obey():
                await self._step(self._done.step + 1)
                self._journal.set_status(step=self._done.step)
                if self._is_due(self._job.checkpoint.every, self._done.step) or self._saver.is_overdue:
                    await self._save()
            if self._inbox.is_forced:
                return False
            await self._save(to_the_end=True)
            return self._done.step == self._plan.steps
        except (Exception, asyncio.CancelledError) as error:
            # The steps since the last checkpoint are lost only with a learner, or in the middle of an update.
            is_learners = isinstance(error, CallFailed) and error.role in ("trainer", "critic")
            if self._inbox.is_evicted or (isinstance(error, Exception) and not is_learners):
                await self._save_before_leaving()
            raise
        finally:
            self._source.cancel()
            await self._saver.abandon()

    async def _step(self, step: int) -> None:
        clock, probe_gap = Stopwatch(), None
        train_batch = await self._source.train_batch(step, clock)
        with self._inbox.undisturbed():
            async with self._sync.weights_at_rest:
                with clock("train"):
                    await self._sync.make_room_to_train()
                    self._is_mid_update = True
                    update = await self._trainers.train(step, train_batch.batch, self._journal.folder.traces)
                if train_batch.groups:
                    with clock("sync"):
                        probe_gap = await self._sync.publish(step)
                    self._journal.samples(sample_records(step, train_batch.groups, self._job.show_columns))
            with clock("eval"):
                evaluation = await self._evaluate(step)
            metrics = step_metrics(self._job, step, train_batch, update, probe_gap, evaluation, clock)
            self._journal.metrics(metrics)
            self._done, self._is_mid_update = self._done.after_step(train_batch.prompts_taken), False
        for kind, message in (*self._alarms.check(metrics, train_batch.reward_errors), *update.warnings):
            self._journal.event("warning", kind, message, step)

    async def _obey(self) -> bool:
        """Returns when the next step may start, or False if none should."""
        while True:
            self._saver.check()
            kinds = await self._inbox.read()
            if self._inbox.is_cancelled:
                return False
            if "checkpoint" in kinds or self._inbox.is_paused:  # A pause may last for days.
                await self._save(to_the_end=self._inbox.is_paused)
            if "scale" in kinds or self._inbox.replicas != len(self._replicas):
                await self._replicas.resize(self._inbox.replicas)
            self._journal.set_paused(self._inbox.is_paused)
            if not self._inbox.is_paused:
                return True
            await asyncio.sleep(BEAT_SECONDS)

    async def _evaluate(self, step: int) -> EvalRecord | None:
        if not self._plan.held_out.prompts or not self._is_due(self._job.eval.every, step):
            return None
        record, errors = await self._source.evaluate(step)
        if errors:
            message = f"{len(errors)} held-out samples failed to score: {errors[0]}"
            self._journal.event("warning", "reward_error", message, step)
        self._journal.evaluation(record)
        return record

    async def _save(self, *, to_the_end: bool = False) -> None:
        with self._inbox.undisturbed():
            await self._saver.begin(self._done)
            if to_the_end:
                await self._saver.finish()

    async def _save_before_leaving(self) -> None:
        """Its failure must not hide why the loop ends."""
        try:
            await (self._saver.finish() if self._is_mid_update else self._save(to_the_end=True))
        except (JobFailed, OSError) as error:
            self._journal.event("warning", "save_failed", f"step {self._done.step} is not saved: {error}")

    def _is_due(self, every: int, step: int) -> bool:
        return step % every == 0 or step == self._plan.steps
