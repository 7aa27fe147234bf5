"""Each group gets its rewards, reference log-probs, values and advantages. The train batch joins them."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms.online import GroupSpec, PolicyGradientSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import Reward, RewardRequest, Row
from paceline.protocol.visuals import Thumbnail
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.rollout.trajectory import Episode, as_opened
from paceline.services.controller.scoring.reward_failures import failure, penalized
from paceline.services.controller.scoring.reward_model import RewardModel
from paceline.services.controller.scoring.scoring_queue import ReferenceQueue, ScoringQueue
from paceline.services.data.order import Draw
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor
from paceline.workers.actors.reward_actor import RewardActor
from paceline.workers.algorithms.advantages import has_signal, sample_advantages, set_advantages
from paceline.workers.rewards.scorer import summed


class ScoredGroup(NamedTuple):
    draw: Draw
    row: Row
    batch: Batch
    completions: list[str]
    rewards: list[Reward]
    advantages: Sequence[float | None]
    is_filtered: bool = False  # left out by dynamic sampling
    episodes: Sequence[Episode] = ()
    thumbnails: Sequence[Thumbnail] = ()

    @property
    def has_signal(self) -> bool:
        return has_signal(reward.total for reward in self.rewards)


class GroupScorer:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._job, self._chat = plan.job, plan.chat
        self._reward_functions = roles.reward
        self._reward_model: RewardModel | None = None
        if reward := plan.job.model_reward:
            model = plan.others["reward_model"].pretrained
            self._reward_model = RewardModel(model, reward.weight, plan.chat, roles.reward_model)
        self._reference = ReferenceQueue(roles, is_teacher=bool(plan.job.teacher))
        self._critic = ScoringQueue(roles.critic, TrainerActor.values)

    async def score(
        self, draw: Draw, row: Row, batch: Batch, episodes: Sequence[Episode], *, trains: bool
    ) -> ScoredGroup:
        job, request = self._job, self._reward_request(row, batch, episodes)
        passes = []
        if job.teacher or (trains and job.needs_reference):
            passes.append(self._reference.score(batch))
        if trains and not job.rollout.max_staleness:
            passes.append(self._add_values(batch))
        rewards, _ = await asyncio.gather(self._rewards(request, row, episodes), asyncio.gather(*passes))
        if job.rollout.rewards_itself:
            rewards = [summed(r, each.own_reward()) for r, each in zip(rewards, episodes, strict=True)]
        rewards, unset = penalized(rewards, job.scoring.on_failure), [None] * len(rewards)
        group = ScoredGroup(draw, request.row, batch, request.completions, rewards, unset, episodes=episodes)
        return with_advantages(group, job) if trains else group

    async def add_late_values(self, groups: list[ScoredGroup]) -> None:
        """Groups that were sampled ahead wait for this: the critic has changed since they finished."""
        if self._job.rollout.max_staleness:
            await asyncio.gather(*(self._add_values(group.batch) for group in groups))

    async def _rewards(self, request: RewardRequest, row: Row, episodes: Sequence[Episode]) -> list[Reward]:
        if (model := self._reward_model) is None:
            return await self._function_rewards(request)
        scores = model.score_episodes(row, episodes) if episodes else model.score(request)
        both = await asyncio.gather(self._function_rewards(request), scores)
        return [summed(*parts) for parts in zip(*both, strict=True)]

    async def _function_rewards(self, request: RewardRequest) -> list[Reward]:
        if not self._reward_functions:
            return [Reward(total=None, parts={}, abstains=True)] * len(request.completions)
        return await self._reward_functions.call_one(0, RewardActor.score, request)

    def _reward_request(self, row: Row, batch: Batch, episodes: Sequence[Episode]) -> RewardRequest:
        # An agent's branches are no single sequence, and most of their tokens are its own prompts.
        ids, turns = batch.sampled_ids() if self._job.rollout.agent else batch.completion_ids(), None
        if episodes:  # Only the last reply counts: a tool's output must not pass for the model's answer.
            row = as_opened(row, episodes)
            texts = ["".join(each.replies[-1:]) for each in episodes]
            turns, answers = [each.turns for each in episodes], [each.answer for each in episodes]
        else:
            prompt = batch.prompt_ids.tolist()
            replies = [self._chat.parse(own, prompt, row) for own in ids]
            texts, answers = [reply.text for reply in replies], [reply.answer for reply in replies]
        return RewardRequest(
            row=row,
            completions=texts,
            completion_ids=ids,
            truncated=batch.truncated.tolist(),
            answers=answers,
            turns=turns,
            attributes=[each.attributes for each in episodes] or None,
            step=int(batch.tokens.policy_version.max()),
        )

    async def _add_values(self, batch: Batch) -> None:
        if self._job.has_critic:
            batch.tokens.old_value = (await self._critic.result(batch)).value


def rewards_of(groups: Sequence[ScoredGroup]) -> list[Reward]:
    return [reward for group in groups for reward in group.rewards]


def has_group_baseline(job: JobSpec) -> bool:
    return isinstance(job.algorithm, GroupSpec) or getattr(job.algorithm, "group_baseline", False)


def with_advantages(group: ScoredGroup, job: JobSpec) -> ScoredGroup:
    if not isinstance(job.algorithm, PolicyGradientSpec):
        return group
    totals = [reward.total for reward in group.rewards]
    return group._replace(
        advantages=sample_advantages(totals, group.batch, job.algorithm, job.rollout.max_new_tokens)
    )


def penalized_as_one(groups: list[ScoredGroup], job: JobSpec, *, trains: bool) -> list[ScoredGroup]:
    """Where samples are compared across groups, a failed one gets the lowest reward of them all."""
    rewards, result = iter(penalized(rewards_of(groups), job.scoring.on_failure)), []
    for group in groups:
        group = group._replace(rewards=[next(rewards) for _ in group.rewards])
        has_changed = any(reward.is_at_fault for reward in group.rewards)
        result.append(with_advantages(group, job) if trains and has_changed else group)
    return result


def reward_errors(groups: list[ScoredGroup], *, must_score: bool) -> list[str]:
    rewards = rewards_of(groups)
    errors = [reward.error for reward in rewards if reward.error]
    if must_score and len(errors) == len(rewards):
        raise failure(f"all {len(rewards)} samples failed to score", rewards[0])
    return errors


def training_batch(groups: list[ScoredGroup], job: JobSpec, step: int) -> Batch:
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
    """Only trained tokens count, since an episode that never began has no version."""
    versions = batch.tokens.policy_version[batch.tokens.loss_mask]
    return step - 1 - int(versions.min()) if len(versions) else 0
