"""Scored groups and evaluation results become the records of the run folder here."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from pydantic_core import to_jsonable_python

from paceline.protocol.messages import EvalResult, WeightedMean
from paceline.protocol.records import EvalRecord, SampleRecord
from paceline.services.controller.scoring.group_scorer import ScoredGroup
from paceline.services.controller.scoring.reward_failures import floor_of, mean_over_all


def sample_records(
    step: int, groups: Sequence[ScoredGroup], columns: Sequence[str] = ()
) -> list[SampleRecord]:
    records = []
    for group in groups:
        lengths, truncated = group.batch.completion_lengths.numpy(), group.batch.truncated.tolist()
        oldest_versions = group.batch.tokens.policy_version.numpy()[lengths.cumsum() - lengths]
        shown = {
            name: to_jsonable_python(group.row.column(name), fallback=str, bytes_mode="hex")
            for name in columns
        }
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
                filtered=group.is_filtered,
                rewards=group.rewards[index].parts,
                unparsed=group.rewards[index].unparsed,
                error=group.rewards[index].error,
                turns=group.episodes[index].turns if group.episodes else None,
                columns=shown,
            )
            for index, completion in enumerate(group.completions)
        ]
    return records


def eval_record(
    step: int, groups: list[ScoredGroup], results: Sequence[EvalResult], *, held_out: bool
) -> EvalRecord:
    rewards = [group.rewards[0] for group in groups]
    totals = [reward.total for reward in rewards]
    of_samples = {
        "reward_mean": mean_over_all(totals, floor_of(totals)),
        "failed": sum(reward.error is not None for reward in rewards),
        "unscored": sum(reward.total is None for reward in rewards if reward.parts),
        "truncated_share": fmean(bool(group.batch.truncated) for group in groups),
    }
    return loss_record(step, len(groups), results, held_out=held_out).model_copy(update=of_samples)


def loss_record(step: int, rows: int, results: Sequence[EvalResult], *, held_out: bool) -> EvalRecord:
    # Greedy sampling has no log-probs to compare with.
    names = [name for result in results[:1] for name in result.loss_metrics if name != "logprob_gap"]
    means = {name: _joined([result.loss_metrics[name] for result in results]) for name in names}
    return EvalRecord(
        step=step,
        reward_mean=None,
        prompts=rows,
        held_out=held_out,
        loss=_joined([result.loss for result in results]),
        metrics=with_margin({name: mean for name, mean in means.items() if mean is not None}),
    )


def with_margin(metrics: dict[str, float]) -> dict[str, float]:
    if {"chosen_reward", "rejected_reward"} - metrics.keys():
        return metrics
    return metrics | {"reward_margin": metrics["chosen_reward"] - metrics["rejected_reward"]}


def mean_of_present(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def _joined(means: list[WeightedMean]) -> float | None:
    total, weight = sum(mean.total for mean in means), sum(mean.weight for mean in means)
    return total / weight if weight and math.isfinite(total) else None
