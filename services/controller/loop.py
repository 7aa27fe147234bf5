"""The loop of every algorithm: take a scored batch, train, sync, evaluate, save.

Who waits on whom: a step waits for its source, which may work ahead; then for the learners; then until
every sampler has proven the new weights. A sync lands between two tokens of any samples under way.
"""

import asyncio

from protocol.records import EvalRecord
from services.controller.alarms import Alarms
from services.controller.dataset_source import DatasetSource
from services.controller.inbox import BEAT_SECONDS, Inbox
from services.controller.learners import Learners
from services.controller.reports import sample_records
from services.controller.roles import Roles
from services.controller.sampled_source import SampledSource
from services.controller.source import Source
from services.controller.step_metrics import step_metrics
from services.controller.stopwatch import Stopwatch
from services.controller.weight_sync import WeightSync
from services.plan import Plan
from services.run.journal import Journal
from services.run.resume import Position, manifest_at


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
        self._plan, self._job, self._learners, self._sync = plan, plan.job, Learners(plan, roles), sync
        self._alarms, self._inbox, self._journal = alarms, inbox, journal
        kind = SampledSource if plan.job.algorithm.is_online else DatasetSource
        self._source: Source = kind(plan, roles, start.prompts_taken)
        self._done = self._saved = start

    async def run(self) -> bool:
        """True after the last step; False if a command cancelled the job."""
        await self._sync.publish(self._done.step)
        if self._done.step == 0:
            await self._evaluate(0)
        try:
            while self._done.step < self._plan.steps:
                if not await self._obey():
                    return False
                await self._step(self._done.step + 1)
                self._journal.set_status(step=self._done.step)
                if self._is_due(self._job.checkpoint.every, self._done.step):
                    await self._save()
        finally:
            self._source.cancel()
        return True

    async def _obey(self) -> bool:
        """Returns when the next step may start, or False if none should."""
        is_paused = False
        while True:
            for command in await self._inbox.commands():
                if command.kind != "resume":  # A pause may last for days, so it saves too.
                    await self._save()
                if command.kind in ("cancel", "abort"):
                    return False
                if command.kind in ("pause", "resume"):
                    is_paused = command.kind == "pause"
            self._journal.set_paused(is_paused)
            if not is_paused:
                return True
            await asyncio.sleep(BEAT_SECONDS)

    async def _step(self, step: int) -> None:
        clock, probe_gap = Stopwatch(), None
        material = await self._source.material(step, clock)
        with clock("train"):
            await self._sync.make_room_to_train()
            update = await self._learners.train(step, material.batch, self._journal.folder.traces)
        if material.groups:
            with clock("sync"):
                probe_gap = await self._sync.publish(step)
            self._journal.samples(sample_records(step, material.groups, self._job.show_columns))
        with clock("eval"):
            evaluation = await self._evaluate(step)
        metrics = step_metrics(self._job, step, material, update, probe_gap, evaluation, clock)
        self._journal.metrics(metrics)
        for kind, message in self._alarms.check(metrics, material.reward_errors):
            self._journal.event("warning", kind, message, step)
        self._done = self._done.after_step(material.rows_taken)

    async def _evaluate(self, step: int) -> EvalRecord | None:
        if not self._plan.held_out.prompts or not self._is_due(self._job.eval.every, step):
            return None
        record, errors = await self._source.evaluate(step)
        if errors:
            message = f"{len(errors)} held-out samples are unscored: {errors[0]}"
            self._journal.event("warning", "reward_error", message, step)
        self._journal.evaluation(record)
        return record

    async def _save(self) -> None:
        """What runs ahead is not saved: the position is that of the last trained step."""
        if self._saved == self._done:
            return
        with self._journal.checkpoint(
            manifest_at(self._done, self._plan), self._job.checkpoint.keep
        ) as folder:
            await self._learners.save(folder)
        self._saved = self._done

    def _is_due(self, every: int, step: int) -> bool:
        return step % every == 0 or step == self._plan.steps
