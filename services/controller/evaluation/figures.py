"""Held-out samples and losses are summed up here."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import suggestion
from paceline.protocol.messages import EvalResult, WeightedMean
from paceline.protocol.records import EvalFigures, EvalRecord, SampleRecord
from paceline.services.controller.scoring.reward_failures import floor_of, mean_over_all


class Slice(NamedTuple):
    """It holds what was measured on some of the held-out rows."""

    prompts: int
    groups: Sequence[Sequence[SampleRecord]] = ()  # each row's samples
    problems: Sequence[int] = ()  # each row's; rows that repeat a problem share its number
    losses: Sequence[EvalResult] = ()


def figures_of(slices: dict[str, Slice], job: JobSpec) -> tuple[EvalFigures, dict[str, EvalFigures]]:
    """Returns the figures of all rows, and those of each slice."""
    whole = Slice(
        sum(each.prompts for each in slices.values()),
        [group for each in slices.values() for group in each.groups],
        [problem for each in slices.values() for problem in each.problems],
        [loss for each in slices.values() for loss in each.losses],
    )
    floor = floor_of(sample.reward for group in whole.groups for sample in group)
    has_right = any(job.right_reward in sample.rewards for group in whole.groups for sample in group)

    def figures(part: Slice) -> EvalFigures:
        fields = _of_losses(part.losses)
        if part.groups:
            fields |= _of_samples(part, floor)
        if has_right:
            fields |= _of_correctness(part, job)
        return EvalFigures(prompts=part.prompts, **fields)

    return figures(whole), {name: figures(each) for name, each in slices.items()}


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def with_margin(metrics: dict[str, float]) -> dict[str, float]:
    if {"chosen_reward", "rejected_reward"} - metrics.keys():
        return metrics
    return metrics | {"reward_margin": metrics["chosen_reward"] - metrics["rejected_reward"]}


def mean_of_present(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def missing_figure(record: EvalRecord, job: JobSpec) -> str | None:
    """What a reward or a loss logs shows only once it has run. Returns what the job names in vain."""
    if (right := job.eval.right) and right not in record.rewards:
        return f"eval.right: no reward is logged as '{right}'; {suggestion(right, record.rewards)}"
    known = ["reward_mean", "loss", *record.by_name(), *(f"rewards/{name}" for name in record.rewards)]
    if (best := job.checkpoint.best) and best not in known:
        return f"checkpoint.best: the evaluation has no '{best}'; {suggestion(best, known)}"
    return None


def _of_samples(part: Slice, floor: float) -> dict[str, Any]:
    """An unscored sample counts as `floor`."""
    samples = [sample for group in part.groups for sample in group]
    mean = mean_over_all([sample.reward for sample in samples], floor)
    means = [fmean(floor if each.reward is None else each.reward for each in group) for group in part.groups]
    names = dict.fromkeys(name for sample in samples for name in sample.rewards)
    return {
        "reward_mean": mean,
        "reward_stderr": None if mean is None else _standard_error(means, part.problems),
        "rewards": {name: mean_of_present(sample.rewards.get(name) for sample in samples) for name in names},
        "completion_length": fmean(sample.tokens for sample in samples),
        "truncated_share": fmean(sample.truncated for sample in samples),
        "unparsed": sum(sample.unparsed for sample in samples),
        "failed": sum(sample.error is not None for sample in samples),
        "unscored": sum(sample.reward is None for sample in samples if sample.rewards),
    }


def _of_correctness(part: Slice, job: JobSpec) -> dict[str, Any]:
    """A sample without a value of the deciding reward counts as wrong."""
    spec = job.eval
    values = ([sample.rewards.get(job.right_reward) for sample in group] for group in part.groups)
    counts = [sum(value is not None and value >= spec.threshold for value in own) for own in values]
    return {
        "pass_at": {k: fmean(pass_at(k, spec.samples, right) for right in counts) for k in spec.ks},
        "accuracy_stderr": _standard_error([right / spec.samples for right in counts], part.problems),
    }


def _standard_error(of_rows: list[float], problems: Sequence[int]) -> float | None:
    """It is clustered by problem, as files such as DAPO's AIME repeat each one to get several samples."""
    mean, residuals = fmean(of_rows), defaultdict[int, float](float)
    for problem, value in zip(problems, of_rows, strict=True):
        residuals[problem] += value - mean
    if (count := len(residuals)) == 1:
        return None
    return math.hypot(*residuals.values()) * math.sqrt(count / (count - 1)) / len(of_rows)


def _of_losses(results: Sequence[EvalResult]) -> dict[str, Any]:
    names = dict.fromkeys(name for result in results for name in result.loss_metrics)
    names.pop("logprob_gap", None)  # Evaluation samples from another distribution than the trainer scores.
    means = {
        name: _joined([r.loss_metrics[name] for r in results if name in r.loss_metrics]) for name in names
    }
    return {
        "loss": _joined([result.loss for result in results]),
        "metrics": with_margin({name: mean for name, mean in means.items() if mean is not None}),
    }


def _joined(means: list[WeightedMean]) -> float | None:
    total, weight = sum(mean.total for mean in means), sum(mean.weight for mean in means)
    return total / weight if weight and math.isfinite(total) else None
