"""Batches from the policy's own samples.

A round is `prompts_per_step` rows. Step N trains weights of version N - 1, on a round that was requested
once version N - 1 - max_staleness was served. At 0, sampler and trainer take turns. Above it, later rounds
are sampled while this one trains. A refill takes the next round early, so rows keep their order.
"""

from collections import deque

from paceline.protocol.batch import Batch, filled
from paceline.protocol.config.algorithms.online import ReturnSpec
from paceline.protocol.errors import JobFailed
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.reports import eval_record
from paceline.services.controller.rollout.experience import (
    ScoredGroup,
    has_group_baseline,
    penalized_as_one,
    reward_errors,
    rewards_of,
    training_batch,
)
from paceline.services.controller.rollout.rollouts import Rollout, Rollouts
from paceline.services.controller.rollout.weight_sync import WeightSync
from paceline.services.controller.scoring.group_scorer import GroupScorer
from paceline.services.controller.scoring.reward_failures import FailureWatch, TracebackLog
from paceline.services.controller.source import EVAL_ROWS, Evaluation, TrainBatch
from paceline.services.controller.stopwatch import Stopwatch
from paceline.services.plan.plan import Plan
from paceline.services.run.folder import RunFolder
from paceline.workers.actors.model_actors import TrainerActor


class SampledSource:
    def __init__(self, plan: Plan, roles: Roles, sync: WeightSync, prompts_taken: int) -> None:
        self._plan, self._job, self._trainer = plan, plan.job, roles.trainer
        self._scorer = GroupScorer(plan, roles)
        self._rollouts = Rollouts(plan, roles, sync, self._scorer)
        self._failures = FailureWatch(plan.job.scoring.max_failure_share)
        self._tracebacks = TracebackLog(RunFolder.of(plan.job).logs)
        self._prompts_requested = prompts_taken
        self._rounds: deque[Rollout] = deque()

    async def train_batch(self, step: int, clock: Stopwatch) -> TrainBatch:
        job, wanted = self._job, self._job.prompts_per_step
        groups = await self._next_round(step, clock)
        if step == 1:
            _refuse_empty_completions(groups)
        if refills := job.algorithm.refills:
            while sum(group.has_signal for group in groups) < wanted and len(groups) <= refills * wanted:
                groups += await self._next_round(step, clock)
            kept = [place for place, group in enumerate(groups) if group.has_signal][:wanted]
            groups = [group._replace(is_filtered=place not in kept) for place, group in enumerate(groups)]
        with clock("score"):
            self._tracebacks.add(step, rewards := rewards_of(groups))
            errors = reward_errors(groups, must_score=True)
            self._failures.check(rewards)
            if not has_group_baseline(job):
                groups = penalized_as_one(groups, job, trains=True)
            await self._scorer.add_late_values(groups)
        with clock("train"):
            batch = training_batch(groups, job, step)
        if isinstance(job.algorithm, ReturnSpec):
            groups = _with_mean_advantages(groups, batch)
        return TrainBatch(batch, len(groups), groups, errors)

    async def evaluate(self, step: int) -> Evaluation:
        groups, results = (
            penalized_as_one(await self._rollouts.held_out_groups(), self._job, trains=False),
            [],
        )
        self._tracebacks.add(step, rewards_of(groups))
        # Later on, a failed evaluation is not worth the steps since the last checkpoint.
        errors = reward_errors(groups, must_score=step == 0)
        for first in range(0, len(groups) if self._job.teacher else 0, EVAL_ROWS):
            batch = Batch.joined([group.batch for group in groups[first : first + EVAL_ROWS]])
            results.append((await self._trainer.call(TrainerActor.evaluate, batch))[0])
        return Evaluation(eval_record(step, groups, results, held_out=self._plan.eval_is_held_out), errors)

    def cancel(self) -> None:
        for rollout in self._rounds:
            rollout.cancel()

    async def _next_round(self, step: int, clock: Stopwatch) -> list[ScoredGroup]:
        job = self._job
        while len(self._rounds) <= min(job.rollout.max_staleness, self._plan.steps - step):
            drawn = self._plan.train.draws(
                job.seed, self._prompts_requested, job.prompts_per_step, job.algorithm.samples_per_prompt
            )
            self._rounds.append(self._rollouts.start_training(drawn))
            self._prompts_requested += job.prompts_per_step
        with clock("sample"):
            await self._rounds[0].sampled
        with clock("score"):
            return await self._rounds.popleft().groups()


def _refuse_empty_completions(groups: list[ScoredGroup]) -> None:
    """A reply that was cut off is not empty, nor is an episode of several turns."""
    empty = [
        group.row
        for group in groups
        for place, (text, is_cut) in enumerate(
            zip(group.completions, group.batch.truncated.tolist(), strict=True)
        )
        if not (text.strip() or is_cut or (group.episodes and len(group.episodes[place].turns) != 1))
    ]
    if 2 * len(empty) <= (count := sum(len(group.completions) for group in groups)):
        return
    cause = (
        "check that the model's chat template is the one it was trained with, and rollout.stop if it is set"
    )
    if any(isinstance(row.prompt, str) and not row.chat for row in empty):
        cause = "an instruct model does that on raw text; to use its chat template, set data.chat: true"
    raise JobFailed(
        f"{len(empty)} of the first step's {count} completions are empty, as the model stops at once: {cause}"
    )


def _with_mean_advantages(groups: list[ScoredGroup], batch: Batch) -> list[ScoredGroup]:
    """For the records, where each token has its own."""
    trained = batch.per_sample(batch.tokens.loss_mask.float()).clamp(min=1)
    means = iter((batch.per_sample(filled(batch.tokens.advantage)) / trained).tolist())
    return [
        group._replace(
            advantages=[
                None if own is None else mean for own, mean in zip(group.advantages, means, strict=False)
            ]
        )
        for group in groups
    ]
