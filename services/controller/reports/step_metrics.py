"""Each step adds one line to `metrics.jsonl`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from paceline.protocol.batch import Batch, filled
from paceline.protocol.config.algorithms.online import PolicyGradientSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import TrainResult
from paceline.protocol.records import EvalRecord, StepMetrics
from paceline.services.controller.batch_source import Stopwatch, TrainBatch
from paceline.services.controller.evaluation.figures import mean_of_present, with_margin
from paceline.services.controller.groups.trainers import Update
from paceline.services.controller.rollout.trajectory import Episode
from paceline.services.controller.scoring.group_scorer import (
    ScoredGroup,
    has_group_baseline,
    rewards_of,
    staleness,
)
from paceline.workers.algorithms.advantages import has_signal
from paceline.workers.algorithms.losses.value import explained_variance

Fields = dict[str, Any]  # of `StepMetrics`


def step_metrics(
    job: JobSpec,
    step: int,
    train_batch: TrainBatch,
    update: Update,
    probe_gap: float | None,
    evaluation: EvalRecord | None,
    clock: Stopwatch,
) -> StepMetrics:
    result, seconds, batch = update.policy[0], clock.step_seconds, train_batch.batch
    fields = _of_samples(job, train_batch.groups) if train_batch.groups else _of_rows(job, batch)
    if episodes := [episode for group in train_batch.groups for episode in group.episodes]:
        fields |= _of_episodes(job, episodes)
    if update.critic:
        fields |= _of_critic(update.critic, batch)
    return StepMetrics(
        step=step,
        loss=result.loss,
        grad_norm=result.grad_norm,
        lr=update.lr,
        updates=result.updates,
        skipped=result.skipped or (update.critic and update.critic.skipped),
        **fields,
        **with_margin(result.loss_metrics),
        eval_reward=evaluation and evaluation.reward_mean,
        eval_loss=evaluation and evaluation.loss,
        eval_accuracy=evaluation and evaluation.metrics.get("accuracy"),
        probe_gap=probe_gap,
        staleness=staleness(batch, step) if train_batch.groups else None,
        tokens_computed=result.tokens_computed,
        tokens_per_second=fields["tokens_sampled"] / seconds,
        train_tokens_per_second=result.tokens_computed / result.seconds,
        mfu=result.mfu,
        peak_memory_gib=max(rank.peak_memory_gib for rank in update.policy),
        step_seconds=seconds,
        phase_seconds=clock.phases,
        trainer_seconds=result.seconds,
    )


def _of_samples(job: JobSpec, groups: Sequence[ScoredGroup]) -> Fields:
    """Filtered groups count too. Without them, a reward would never seem to rise."""
    rewards, algorithm = rewards_of(groups), job.algorithm
    scored = [reward.total for reward in rewards if reward.total is not None]
    tokens = sum(int(group.batch.tokens.loss_mask.sum()) for group in groups)  # without observations
    names = dict.fromkeys(name for reward in rewards for name in reward.parts)
    no_signal = None
    if has_group_baseline(job):
        no_signal = fmean(not group.has_signal for group in groups)
    elif isinstance(algorithm, PolicyGradientSpec):
        no_signal = float(not has_signal(scored))
    return {
        "reward_mean": mean_of_present(scored),
        "reward_std": float(np.std(scored)) if scored else None,
        "rewards": {name: mean_of_present(reward.parts.get(name) for reward in rewards) for name in names},
        "samples": len(rewards),
        "unscored": len(rewards) - len(scored) if job.is_rewarded else None,
        "failed": sum(reward.error is not None for reward in rewards) if job.is_rewarded else None,
        "unparsed": sum(reward.unparsed for reward in rewards),
        "no_signal_share": no_signal,
        "refills": len(groups) // job.prompts_per_step - 1 if algorithm.refills else None,
        "truncated_share": sum(int(group.batch.truncated.sum()) for group in groups) / len(rewards),
        "completion_length": tokens / len(rewards),
        "tokens_sampled": tokens,
    }


def _of_episodes(job: JobSpec, episodes: list[Episode]) -> Fields:
    calls = sum(each.tool_calls for each in episodes)
    failed = sum(each.failed_tool_calls for each in episodes)
    return {
        "turns": fmean(len(each.calls) for each in episodes),
        "tool_calls": calls / len(episodes) if job.rollout.tools or calls else None,
        "tool_failure_share": failed / calls if calls else None,
    }


def _of_rows(job: JobSpec, batch: Batch) -> Fields:
    lengths = batch.completion_lengths - int(job.algorithm.trains_scalar_head)  # See `with_score_token`.
    if job.algorithm.row_kind == "labelled":
        lengths = lengths[::2]
    sizes = {"completion_length": lengths.float().mean().item(), "tokens_sampled": int(lengths.sum())}
    return {"reward_mean": None, "reward_std": None, "rewards": {}, "no_signal_share": None, **sizes}


def _of_critic(result: TrainResult, batch: Batch) -> Fields:
    tokens = batch.tokens
    values, targets = (filled(field)[tokens.loss_mask] for field in (tokens.old_value, tokens.value_target))
    return {
        "value_loss": result.loss,
        "value_grad_norm": result.grad_norm,
        "value_mean": values.mean().item() if len(values) else None,
        "explained_variance": explained_variance(values, targets),
        **result.loss_metrics,
    }
