"""Scored groups, and the batch that a step trains on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms.online import GroupSpec, PolicyGradientSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import Reward, Row
from paceline.services.controller.rollout.episode import Episode
from paceline.services.controller.scoring.reward_failures import failure, penalized
from paceline.services.data.order import Draw
from paceline.workers.algorithms.online.advantages import sample_advantages, set_advantages
from paceline.workers.algorithms.online.dapo import has_signal


class ScoredGroup(NamedTuple):
    draw: Draw
    row: Row
    batch: Batch
    completions: list[str]
    rewards: list[Reward]
    advantages: Sequence[float | None]
    is_filtered: bool = False  # left out by a refill
    episodes: Sequence[Episode] = ()

    @property
    def has_signal(self) -> bool:
        return has_signal(reward.total for reward in self.rewards)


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
    """Of what is trained: an episode that never began has no version."""
    versions = batch.tokens.policy_version[batch.tokens.loss_mask]
    return step - 1 - int(versions.min()) if len(versions) else 0
