"""The loop: sample, score, train, sync, save.

Who waits on whom: step N trains weights of version N - 1, on samples that were requested once version
N - 1 - max_staleness was served. At 0, sampler and trainer take turns. Above it, later steps' samples
are made while this one trains, and each sync lands between two of their tokens.
"""

from collections import deque

from protocol.messages import StateRequest, TrainRequest, TrainResult
from protocol.records import EvalRecord
from services.controller.alarms import Alarms
from services.controller.experience import Experience, Rollout, reward_errors, training_batch
from services.controller.inbox import Inbox
from services.controller.reports import Stopwatch, eval_record, sample_records, step_metrics
from services.controller.roles import Roles
from services.controller.weight_sync import WeightSync
from services.data.order import draws
from services.plan import Plan
from services.run.journal import Journal
from services.run.resume import Position, manifest_at
from workers.actors.model_actors import TrainerActor
from workers.engine.optimizer import learning_rate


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
        self._plan, self._job, self._trainer, self._sync = plan, plan.job, roles.trainer, sync
        self._alarms, self._inbox, self._journal = alarms, inbox, journal
        self._experience = Experience(plan, roles)
        self._done = self._requested = start
        self._rollouts: deque[Rollout] = deque()

    async def run(self) -> bool:
        """True after the last step; False if a command cancelled the job."""
        await self._sync.publish(self._done.step)
        if self._done.step == 0:
            await self._evaluate(0)
        try:
            while self._done.step < self._plan.steps:
                await self._step(self._done.step + 1)
                self._inbox.show(self._journal.set_status(step=self._done.step))
                commands = {command.kind for command in await self._inbox.commands()}
                if commands or self._is_due(self._job.checkpoint.every, self._done.step):
                    await self._save()
                if "cancel" in commands:
                    return False
        finally:
            for rollout in self._rollouts:
                rollout.cancel()
        return True

    async def _step(self, step: int) -> None:
        job, clock = self._job, Stopwatch()
        self._request_samples(until=min(step + job.rollout.max_staleness, self._plan.steps))
        with clock("sample"):
            await self._rollouts[0].sampled
        with clock("score"):
            groups = await self._rollouts.popleft().groups()
            errors = reward_errors(groups, must_score=True)
        with clock("train"):
            batch = training_batch(groups, job, step)
            traces = (
                self._journal.folder.traces / f"step-{step}" if step == job.trainer.profile_step else None
            )
            request = TrainRequest(
                step=step, lr=learning_rate(job.optimizer, step, self._plan.steps), trace_folder=traces
            )
            await self._sync.make_room_to_train()
            results: list[TrainResult] = await self._trainer.call(TrainerActor.train, request, batch)
        with clock("sync"):
            probe_gap = await self._sync.publish(step)
        self._journal.samples(sample_records(step, groups))
        with clock("eval"):
            evaluation = await self._evaluate(step)
        metrics = step_metrics(request, groups, batch, results, probe_gap, evaluation, clock)
        self._journal.metrics(metrics)
        for kind, message in self._alarms.check(metrics, errors):
            self._journal.event("warning", kind, message, step)
        self._done = self._done.after_step(job.prompts_per_step)

    def _request_samples(self, until: int) -> None:
        job, rows = self._job, len(self._plan.train.prompts)
        while self._requested.step < until:
            drawn = draws(
                job.seed, rows, self._requested.prompts_taken, job.prompts_per_step, job.algorithm.group_size
            )
            self._rollouts.append(self._experience.start_training_rollout(drawn))
            self._requested = self._requested.after_step(job.prompts_per_step)

    async def _evaluate(self, step: int) -> EvalRecord | None:
        if not self._plan.held_out.prompts or not self._is_due(self._job.eval.every, step):
            return None
        groups = await self._experience.start_evaluation().groups()
        # Later on, a failed evaluation is not worth the steps since the last checkpoint.
        if errors := reward_errors(groups, must_score=step == 0):
            message = f"{len(errors)} held-out samples are unscored: {errors[0]}"
            self._journal.event("warning", "reward_error", message, step)
        record = eval_record(step, groups)
        self._journal.evaluation(record)
        return record

    async def _save(self) -> None:
        """Samples that run ahead are not saved: the position is that of the last trained step."""
        with self._journal.checkpoint(
            manifest_at(self._done, self._plan), self._job.checkpoint.keep
        ) as folder:
            await self._trainer.call(TrainerActor.save, StateRequest(folder=folder / "trainer"))

    def _is_due(self, every: int, step: int) -> bool:
        return step % every == 0 or step == self._plan.steps
