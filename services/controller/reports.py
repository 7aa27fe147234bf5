"""Turning a step's groups and results into the records of a run."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np

from protocol.batch import Batch
from protocol.messages import TrainRequest, TrainResult
from protocol.records import EvalRecord, SampleRecord, StepMetrics
from services.controller.experience import Group, staleness


class Stopwatch:
    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.phases: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.phases[phase] = self.phases.get(phase, 0.0) + time.perf_counter() - started

    @property
    def step_seconds(self) -> float:
        return time.perf_counter() - self._started - self.phases.get("eval", 0.0)


def step_metrics(
    request: TrainRequest,
    groups: list[Group],
    batch: Batch,
    results: list[TrainResult],
    probe_gap: float,
    evaluation: EvalRecord | None,
    clock: Stopwatch,
) -> StepMetrics:
    rewards = [reward for group in groups for reward in group.rewards]
    scored = [reward.total for reward in rewards if reward.total is not None]
    result, seconds = results[0], clock.step_seconds
    return StepMetrics(
        step=request.step,
        loss=result.loss,
        grad_norm=result.grad_norm,
        lr=request.lr,
        updates=result.updates,
        skipped=result.skipped,
        reward_mean=_mean(scored),
        reward_std=float(np.std(scored)) if scored else None,
        rewards={name: _mean(reward.parts[name] for reward in rewards) for name in rewards[0].parts},
        eval_reward=evaluation.reward_mean if evaluation else None,
        unscored=len(rewards) - len(scored),
        no_signal_share=fmean(not any(group.advantages) for group in groups),
        truncated_share=batch.truncated.float().mean().item(),
        completion_length=len(batch.tokens) / len(rewards),
        **result.loss_metrics,
        probe_gap=probe_gap,
        staleness=staleness(batch, request.step),
        tokens_sampled=len(batch.tokens),
        tokens_computed=result.tokens_computed,
        tokens_per_second=len(batch.tokens) / seconds,
        train_tokens_per_second=result.tokens_computed / result.seconds,
        mfu=result.mfu,
        peak_memory_gib=max(rank.peak_memory_gib for rank in results),
        step_seconds=seconds,
        phase_seconds=clock.phases,
        trainer_seconds=result.seconds,
    )


def sample_records(step: int, groups: list[Group]) -> list[SampleRecord]:
    records = []
    for group in groups:
        lengths, truncated = group.batch.completion_lengths.numpy(), group.batch.truncated.tolist()
        oldest_versions = group.batch.tokens.policy_version.numpy()[lengths.cumsum() - lengths]
        records += [
            SampleRecord(
                step=step,
                epoch=group.draw.epoch,
                row=group.draw.row,
                index=index,
                prompt=group.row.prompt,
                completion=completion,
                answer=group.row.answer,
                reward=group.rewards[index].total,
                advantage=group.advantages[index],
                tokens=lengths[index],
                truncated=truncated[index],
                policy_version=oldest_versions[index],
            )
            for index, completion in enumerate(group.completions)
        ]
    return records


def eval_record(step: int, groups: list[Group]) -> EvalRecord:
    totals = [group.rewards[0].total for group in groups]
    return EvalRecord(
        step=step,
        reward_mean=_mean(totals),
        prompts=len(groups),
        unscored=totals.count(None),
        truncated_share=fmean(bool(group.batch.truncated) for group in groups),
    )


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
