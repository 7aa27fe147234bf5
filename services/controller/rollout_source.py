"""Online batches come from the policy's own samples. Each group is scored while the others still sample.

A rollout batch is `prompts_per_step` rows. Step N trains weights of version N - 1, on a rollout batch that
was requested once version N - 1 - max_staleness was served. At 0, rollout and training take turns. Above it,
later batches are sampled while this one trains. Dynamic sampling takes the next one early, so rows keep
their order.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.protocol.batch import Batch, Completion, filled
from paceline.protocol.config.algorithms.online import ReturnSpec
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import GroupRequest, SampleRequest, Sampling
from paceline.protocol.visuals import Visual
from paceline.services.controller.batch_source import (
    Stopwatch,
    TrainBatch,
    load_visuals,
)
from paceline.services.controller.evaluation.held_out import Evaluation, Evaluator
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.rollout.episodes.runner import EpisodeRunner
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.controller.rollout.pacing import Pacer
from paceline.services.controller.rollout.service import RolloutService
from paceline.services.controller.rollout.trajectory import Episode, Trajectory, trajectories_of
from paceline.services.controller.scoring.group_scorer import (
    GroupScorer,
    ScoredGroup,
    has_group_baseline,
    penalized_as_one,
    reward_errors,
    rewards_of,
    training_batch,
)
from paceline.services.controller.scoring.reward_failures import FailureWatch, TracebackLog
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.plan.plan import Plan
from paceline.services.run.folder import RunFolder


@dataclass
class PendingGroups:
    sampled: asyncio.Task[None]
    scoring: dict[int, asyncio.Task[ScoredGroup]]

    async def groups(self) -> list[ScoredGroup]:
        """They come in the order drawn, however they finished."""
        await self.sampled
        return await asyncio.gather(*(self.scoring[key] for key in sorted(self.scoring)))

    def cancel(self) -> None:
        for task in (self.sampled, *self.scoring.values()):
            task.cancel()


class RolloutSource:
    def __init__(self, plan: Plan, roles: Roles, rollout: RolloutService, prompts_taken: int) -> None:
        self._plan, self._job = plan, plan.job
        self._scorer = GroupScorer(plan, roles)
        self._generator = GroupGenerator(plan, roles, rollout, self._scorer)
        self._failures = FailureWatch(plan.job.scoring.max_failure_share)
        self._tracebacks = TracebackLog(RunFolder.of(plan.job).logs)
        self._evaluator = Evaluator(plan, self._generator.held_out_groups, roles.trainer, self._tracebacks)
        self._prompts_requested = prompts_taken
        self._pending: deque[PendingGroups] = deque()
        # With two batches at once, no step can take twice the mean, so recomputing more would not pay.
        staleness = plan.job.rollout.max_staleness
        self._pacer = Pacer(staleness) if roles.replicas.pauses and staleness > 1 else None

    async def generate(self, step: int, clock: Stopwatch) -> TrainBatch:
        job, wanted = self._job, self._job.prompts_per_step
        groups = await self._next_rollout_batch(step, clock)
        if step == 1:
            _refuse_empty_completions(groups)
        if refills := job.algorithm.refills:
            while sum(group.has_signal for group in groups) < wanted and len(groups) <= refills * wanted:
                groups += await self._next_rollout_batch(step, clock)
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
        return await self._evaluator.evaluate(step)

    def cancel(self) -> None:
        for pending in self._pending:
            pending.cancel()

    async def _next_rollout_batch(self, step: int, clock: Stopwatch) -> list[ScoredGroup]:
        job = self._job
        while len(self._pending) <= min(job.rollout.max_staleness, self._plan.steps - step):
            drawn = self._plan.train.draws(
                job.seed, self._prompts_requested, job.prompts_per_step, job.algorithm.samples_per_prompt
            )
            sampling = Sampling(
                max_new_tokens=job.rollout.max_new_tokens,
                temperature=job.rollout.temperature,
                top_p=job.rollout.top_p,
                top_k=job.rollout.kept_tokens,
                wants_routes=True,
                priority=1 + self._prompts_requested,
            )
            self._pending.append(
                self._generator.start(self._plan.train.prompts, drawn, sampling, trains=True)
            )
            self._prompts_requested += job.prompts_per_step
        with clock("sample"):
            batches = [pending.sampled for pending in self._pending]
            await (self._pacer.sample(batches) if self._pacer else batches[0])
        with clock("score"):
            return await self._pending.popleft().groups()


class GroupGenerator:
    """It turns drawn rows into trajectories, and those into scored groups."""

    def __init__(self, plan: Plan, roles: Roles, rollout: RolloutService, scorer: GroupScorer) -> None:
        self._job, self._multimodal, self._rollout, self._scorer = plan.job, plan.multimodal, rollout, scorer
        self._report, self._warnings = roles.report, set[str]()
        self._episodes: EpisodeRunner | None = None
        if plan.observations:
            self._episodes = EpisodeRunner(
                plan.job, plan.observations, roles.environment, roles.gateway, rollout
            )

    def start(
        self, rows: Sequence[Prompt], draws: list[Draw], sampling: Sampling, *, trains: bool
    ) -> PendingGroups:
        prompts = [rows[draw.row] for draw in draws]
        scoring: dict[int, asyncio.Task[ScoredGroup]] = {}
        held_back: dict[int, list[Trajectory]] = {}
        visuals: list[list[Visual]] = []

        def score(key: int, trajectories: list[Trajectory]) -> None:
            batch = group_batch(trajectories, len(prompts[key].ids))
            if visuals and (trains or self._job.teacher):
                batch.attach_visuals(visuals[key])
            episodes = [each.episode for each in trajectories if each.episode]
            for warning in sorted(
                {each for episode in episodes for each in episode.warnings} - self._warnings
            ):
                self._warnings.add(warning)
                self._report("warning", "plan", warning)
            scoring[key] = asyncio.create_task(scored(key, batch, episodes))

        async def scored(key: int, batch: Batch, episodes: list[Episode]) -> ScoredGroup:
            group = await self._scorer.score(draws[key], prompts[key].row, batch, episodes, trains=trains)
            shown = visuals[key] if visuals else []
            return group._replace(thumbnails=[each.thumbnail for each in shown if each.thumbnail])

        def on_group(key: int, trajectories: list[Trajectory]) -> None:
            # Which groups share a reference pass changes its last bits, so timing must not decide that.
            if self._job.deterministic:
                held_back[key] = trajectories
            else:
                score(key, trajectories)

        def on_completions(key: int, completions: list[Completion]) -> None:
            on_group(key, trajectories_of(prompts[key].ids.tolist(), completions))

        async def sample() -> None:
            if self._episodes:
                await self._episodes.generate(prompts, draws, sampling, on_group)
            else:
                visuals.extend(await load_visuals(self._multimodal, prompts))
                await self._rollout.generate(self._request(prompts, visuals, draws, sampling), on_completions)
            for key in sorted(held_back):
                score(key, held_back[key])

        return PendingGroups(asyncio.create_task(sample()), scoring)

    async def held_out_groups(
        self, rows: Sequence[Prompt], draws: list[Draw], sampling: Sampling
    ) -> list[ScoredGroup]:
        pending = self.start(rows, draws, sampling, trains=False)
        try:
            return await pending.groups()
        finally:
            pending.cancel()

    def _request(
        self, prompts: list[Prompt], visuals: list[list[Visual]], draws: list[Draw], sampling: Sampling
    ) -> SampleRequest:
        groups = [
            GroupRequest(
                key=key, prompt_ids=prompts[key].ids.tolist(), seeds=draw.seeds, visuals=visuals[key]
            )
            for key, draw in enumerate(draws)
        ]
        return sampling.request(groups)


def _refuse_empty_completions(groups: list[ScoredGroup]) -> None:
    """A reply that was cut off is not empty, nor is an episode of several turns."""
    empty = [
        group.row
        for group in groups
        for place, (text, is_cut) in enumerate(
            zip(group.completions, group.batch.truncated.tolist(), strict=True)
        )
        if not (text.strip() or is_cut or (group.episodes and not group.episodes[place].is_one_reply))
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
    """Where each token has its own advantage, the records show each sample's mean."""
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
