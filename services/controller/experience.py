"""From rows to scored groups. Each group is scored as it finishes, while the others still sample."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

import torch

from protocol.batch import Batch
from protocol.errors import JobFailed
from protocol.job import JobSpec
from protocol.messages import GroupRequest, Reward, RewardRequest, Row, SampleRequest
from services.controller.reference_queue import ReferenceQueue
from services.controller.roles import Roles
from services.controller.rollout_pool import RolloutPool
from services.data.order import Draw
from services.data.prompts import Prompt
from services.plan import Plan
from workers.actors.reward_actor import RewardActor
from workers.algorithms.grpo import group_advantages


class Group(NamedTuple):
    draw: Draw
    row: Row
    batch: Batch
    completions: list[str]
    rewards: list[Reward]
    advantages: list[float | None]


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
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._plan, self._job, self._rewards = plan, plan.job, roles.reward
        # The actor takes one group at a time, and a call's deadline runs while it waits in line there.
        self._reward_slots = asyncio.Semaphore(4)
        self._pool = RolloutPool(roles.rollout)
        self._reference = (
            ReferenceQueue(roles.reference or roles.trainer) if plan.job.needs_reference else None
        )

    def start_training_rollout(self, draws: list[Draw]) -> Rollout:
        return self._start(self._plan.train.prompts, draws, self._job.rollout.temperature, self._reference)

    def start_evaluation(self) -> Rollout:
        prompts = self._plan.held_out.prompts
        return self._start(prompts, [Draw(0, row, [0]) for row in range(len(prompts))], 0.0, None)

    def _start(
        self, prompts: list[Prompt], draws: list[Draw], temperature: float, reference: ReferenceQueue | None
    ) -> Rollout:
        groups = [
            GroupRequest(key=key, prompt_ids=prompts[draw.row].ids.tolist(), seeds=draw.seeds)
            for key, draw in enumerate(draws)
        ]
        request = SampleRequest(
            groups=groups, max_new_tokens=self._job.rollout.max_new_tokens, temperature=temperature
        )
        scoring: dict[int, asyncio.Task[Group]] = {}
        held_back: dict[int, Batch] = {}

        def score(key: int, batch: Batch) -> None:
            scoring[key] = asyncio.create_task(
                self._score(draws[key], prompts[draws[key].row].row, batch, reference)
            )

        async def sample() -> None:
            # Which groups share a reference pass changes its last bits, so timing must not decide that.
            await self._pool.sample(request, held_back.__setitem__ if self._job.deterministic else score)
            for key in sorted(held_back):
                score(key, held_back[key])

        return Rollout(asyncio.create_task(sample()), scoring)

    async def _score(self, draw: Draw, row: Row, batch: Batch, reference: ReferenceQueue | None) -> Group:
        ids, truncated = batch.completion_ids(), batch.truncated.tolist()
        without_stop = [
            tokens if is_cut else tokens[:-1] for tokens, is_cut in zip(ids, truncated, strict=True)
        ]
        texts = self._plan.model.tokenizer.batch_decode(without_stop, skip_special_tokens=True)
        request = RewardRequest(row=row, completions=texts, completion_ids=ids, truncated=truncated)
        rewards, _ = await asyncio.gather(
            self._reward(request), reference.score(batch) if reference else asyncio.sleep(0)
        )
        advantages = group_advantages([reward.total for reward in rewards], self._job.algorithm)
        return Group(draw, row, batch, texts, rewards, advantages)

    async def _reward(self, request: RewardRequest) -> list[Reward]:
        async with self._reward_slots:
            return await self._rewards.call_one(0, RewardActor.score, request)


def reward_errors(groups: list[Group], *, must_score: bool) -> list[str]:
    rewards = [reward for group in groups for reward in group.rewards]
    errors = [reward.error for reward in rewards if reward.error]
    if must_score and len(errors) == len(rewards):
        raise JobFailed(f"all {len(rewards)} samples failed to score: {errors[0]}")
    return errors


def training_batch(groups: list[Group], job: JobSpec, step: int) -> Batch:
    batch = Batch.joined([group.batch for group in groups])
    advantages = [advantage for group in groups for advantage in group.advantages]
    is_trained = torch.tensor([advantage is not None for advantage in advantages])
    if job.algorithm.mask_truncated:
        is_trained &= ~batch.truncated
    batch.tokens.advantage = batch.per_token(torch.tensor([advantage or 0.0 for advantage in advantages]))
    batch.tokens.loss_mask &= batch.per_token(is_trained)
    if (age := staleness(batch, step)) > job.rollout.max_staleness:
        raise JobFailed(f"step {step} got tokens from {age} steps ago, past rollout.max_staleness")
    return batch


def staleness(batch: Batch, step: int) -> int:
    return step - 1 - int(batch.tokens.policy_version.min())
