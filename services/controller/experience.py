"""From rows to scored groups. Each group is scored as it finishes, while the others still sample."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from protocol.algorithms.online import PolicyGradientSpec
from protocol.batch import Batch
from protocol.errors import JobFailed
from protocol.job import JobSpec
from protocol.messages import GroupRequest, Reward, RewardRequest, Row, SampleRequest
from protocol.visuals import Visual
from services.controller.episode import Episode, as_opened
from services.controller.episode_runner import EpisodeRunner
from services.controller.judging import Judges, summed
from services.controller.reference_queue import ReferenceQueue
from services.controller.reward_failures import failure
from services.controller.roles import Roles
from services.controller.rollout_pool import RolloutPool
from services.controller.scoring_queue import ScoringQueue
from services.controller.viewing import view
from services.controller.weight_sync import WeightSync
from services.data.order import Draw
from services.data.prompts import Prompt
from services.plan import Plan
from workers.actors.model_actors import TrainerActor
from workers.algorithms.advantages import sample_advantages, set_advantages
from workers.algorithms.dapo import has_signal

_PICTURED_ROWS = 128  # held-out ones whose pixels are in memory at once


class Group(NamedTuple):
    draw: Draw
    row: Row
    batch: Batch
    completions: list[str]
    rewards: list[Reward]
    advantages: list[float | None]
    is_filtered: bool = False  # left out by a refill
    episodes: Sequence[Episode] = ()

    @property
    def has_signal(self) -> bool:
        return has_signal(reward.total for reward in self.rewards)


@dataclass
class Rollout:
    """Groups under way. Await `sampled`, then `groups()`."""

    sampled: asyncio.Task[None]
    scoring: dict[int, asyncio.Task[Group]]

    async def groups(self) -> list[Group]:
        """In the order drawn, however they finished."""
        await self.sampled
        return await asyncio.gather(*(self.scoring[key] for key in sorted(self.scoring)))

    def cancel(self) -> None:
        for task in (self.sampled, *self.scoring.values()):
            task.cancel()


class Experience:
    def __init__(self, plan: Plan, roles: Roles, sync: WeightSync) -> None:
        self._plan, self._job = plan, plan.job
        self._pool = RolloutPool(roles.replicas, sync, is_deterministic=plan.job.deterministic)
        self._judges = Judges(plan, roles)
        self._reference = ReferenceQueue(roles.reference or roles.trainer, is_teacher=bool(plan.job.teacher))
        self._critic = ScoringQueue(roles.critic, TrainerActor.values)
        self._episodes = EpisodeRunner(plan, roles, self._pool) if plan.dialogue else None

    def start_training_rollout(self, draws: list[Draw]) -> Rollout:
        return self._start(self._plan.train.prompts, draws, self._job.rollout.temperature, trains=True)

    async def held_out_groups(self) -> list[Group]:
        prompts, groups = self._plan.held_out.prompts, []
        size = _PICTURED_ROWS if self._plan.viewer else len(prompts)
        for first in range(0, len(prompts), size):
            drawn = [Draw(0, row, [row]) for row in range(len(prompts))[first : first + size]]
            groups += await self.start_trial(prompts, drawn, 0.0).groups()
        return groups

    def start_trial(self, prompts: Sequence[Prompt], draws: list[Draw], temperature: float) -> Rollout:
        return self._start(prompts, draws, temperature, trains=False)

    async def add_values(self, groups: list[Group]) -> None:
        """Groups that were sampled ahead wait for this: the critic has changed since they finished."""
        if self._job.rollout.max_staleness:
            await asyncio.gather(*(self._add_values(group.batch) for group in groups))

    def _start(
        self, rows: Sequence[Prompt], draws: list[Draw], temperature: float, *, trains: bool
    ) -> Rollout:
        prompts = [rows[draw.row] for draw in draws]
        scoring: dict[int, asyncio.Task[Group]] = {}
        held_back: dict[int, tuple[Batch, Sequence[Episode]]] = {}

        visuals: list[list[Visual]] = []

        def score(key: int, batch: Batch, episodes: Sequence[Episode]) -> None:
            scoring[key] = asyncio.create_task(
                self._score(draws[key], prompts[key].row, batch, episodes, trains)
            )

        def on_group(key: int, batch: Batch, episodes: Sequence[Episode] = ()) -> None:
            if visuals and (trains or self._job.teacher):
                batch.show(visuals[key])
            # Which groups share a reference pass changes its last bits, so timing must not decide that.
            if self._job.deterministic:
                held_back[key] = batch, episodes
            else:
                score(key, batch, episodes)

        async def sample() -> None:
            if self._episodes:
                await self._episodes.play(prompts, draws, temperature, on_group)
            else:
                visuals.extend(await view(self._plan.viewer, prompts))
                await self._pool.sample(self._request(prompts, visuals, draws, temperature), on_group)
            for key in sorted(held_back):
                score(key, *held_back[key])

        return Rollout(asyncio.create_task(sample()), scoring)

    def _request(
        self, prompts: list[Prompt], visuals: list[list[Visual]], draws: list[Draw], temperature: float
    ) -> SampleRequest:
        groups = [
            GroupRequest(
                key=key, prompt_ids=prompts[key].ids.tolist(), seeds=draw.seeds, visuals=visuals[key]
            )
            for key, draw in enumerate(draws)
        ]
        return SampleRequest(
            groups=groups, max_new_tokens=self._job.rollout.max_new_tokens, temperature=temperature
        )

    async def _score(
        self, draw: Draw, row: Row, batch: Batch, episodes: Sequence[Episode], trains: bool
    ) -> Group:
        ids, truncated, turns = batch.completion_ids(), batch.truncated.tolist(), None
        if episodes:  # The last reply alone: a tool's output must not pass for the model's answer.
            row = as_opened(row, episodes)
            texts, turns = (
                ["".join(each.replies[-1:]) for each in episodes],
                [each.turns for each in episodes],
            )
        else:
            without_stop = [own if is_cut else own[:-1] for own, is_cut in zip(ids, truncated, strict=True)]
            texts = self._plan.model.tokenizer.batch_decode(without_stop, skip_special_tokens=True)
        request = RewardRequest(
            row=row,
            completions=texts,
            completion_ids=ids,
            truncated=truncated,
            turns=turns,
            step=int(batch.tokens.policy_version.max()),
        )
        job, passes = self._job, []
        if job.teacher or (trains and job.needs_reference):
            passes.append(self._reference.score(batch))
        if trains and not job.rollout.max_staleness:
            passes.append(self._add_values(batch))
        rewards, _ = await asyncio.gather(self._judges.score(request), asyncio.gather(*passes))
        if job.rollout.environment:
            rewards = [
                summed(r, each.environment_reward()) for r, each in zip(rewards, episodes, strict=True)
            ]
        advantages: list[float | None] = [None] * len(rewards)
        if trains and isinstance(job.algorithm, PolicyGradientSpec):
            totals = [reward.total for reward in rewards]
            advantages = sample_advantages(totals, batch, job.algorithm, job.rollout.max_new_tokens)
        return Group(draw, row, batch, texts, rewards, advantages, episodes=episodes)

    async def _add_values(self, batch: Batch) -> None:
        if self._job.has_critic:
            batch.tokens.old_value = (await self._critic.result(batch)).value


def reward_errors(groups: list[Group], *, must_score: bool) -> list[str]:
    rewards = [reward for group in groups for reward in group.rewards]
    errors = [reward.error for reward in rewards if reward.error]
    if must_score and len(errors) == len(rewards):
        raise failure(f"all {len(rewards)} samples failed to score", rewards[0])
    return errors


def training_batch(groups: list[Group], job: JobSpec, step: int) -> Batch:
    # If all were filtered, one stands in with its tokens masked, and the update is reported as skipped.
    groups = [group for group in groups if not group.is_filtered] or groups[:1]
    batch = Batch.joined([group.batch for group in groups])
    if isinstance(job.algorithm, PolicyGradientSpec):
        advantages = [advantage for group in groups for advantage in group.advantages]
        is_trained = torch.tensor([a is not None and not groups[0].is_filtered for a in advantages])
        if job.algorithm.mask_truncated:
            is_trained &= ~batch.truncated
        batch.tokens.loss_mask &= batch.per_token(is_trained)
        set_advantages(
            batch, torch.tensor([a or 0.0 for a in advantages], dtype=torch.float64), job.algorithm
        )
    if (age := staleness(batch, step)) > job.rollout.max_staleness:
        raise JobFailed(f"step {step} got tokens from {age} steps ago, past rollout.max_staleness")
    return batch


def staleness(batch: Batch, step: int) -> int:
    """Of what is trained: an episode that never began has no version."""
    versions = batch.tokens.policy_version[batch.tokens.loss_mask]
    return step - 1 - int(versions.min()) if len(versions) else 0
