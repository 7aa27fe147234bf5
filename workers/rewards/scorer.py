"""A request is split into samples here, and their outcomes are summed into rewards."""

import math
from collections.abc import Sequence

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.messages import Reward, RewardRequest, RewardSetup, Row
from paceline.workers.rewards.builtin.marks import answer_part
from paceline.workers.rewards.calls import Context, Outcome, RewardGroup, Sample, Turns


def context_of(setup: RewardSetup) -> Context:
    return Context(setup.steps, setup.max_new_tokens, setup.scoring.seconds, setup.has_environment)


def without_samples(row: Row) -> RewardGroup:
    return RewardGroup(row.prompt, row.answer, row.columns, [], as_written=row.as_written, chat=row.chat)


def group_of(request: RewardRequest) -> RewardGroup:
    no_turns: Sequence[Turns | None] = [None] * len(request.completions)
    turns = request.turns or no_turns
    answers = [each or "" for each in request.answers or map(answer_part, request.completions)]
    attributes = request.attributes or [None for _ in answers]
    samples = zip(
        request.completions,
        request.completion_ids,
        request.truncated,
        turns,
        answers,
        attributes,
        strict=True,
    )
    return without_samples(request.row)._replace(
        samples=[Sample(*each) for each in samples], step=request.step
    )


def combined(
    specs: Sequence[RewardSpec], outcomes: Sequence[Sequence[Outcome]], samples: int
) -> list[Reward]:
    """`outcomes` is indexed by reward, then by sample."""
    return [
        summed(*(_weighted(spec, each[place]) for spec, each in zip(specs, outcomes, strict=True)))
        for place in range(samples)
    ]


def summed(*rewards: Reward) -> Reward:
    """Those that abstain are left out. If any other has no total, neither has the sum."""
    applying = [each for each in rewards if not each.abstains]
    partial_total = sum(each.partial_total if each.total is None else each.total for each in applying)
    failures = [each for each in rewards if each.error]
    worst = max(failures, key=lambda each: (each.is_at_fault, not each.abstains), default=None)
    error = worst.error if worst else None
    is_whole = bool(applying) and all(each.total is not None for each in applying)
    if not math.isfinite(partial_total):
        partial_total, is_whole, error = 0.0, False, error or "the weighted sum of the rewards is not finite"
    return Reward(
        total=partial_total if is_whole else None,
        partial_total=partial_total,
        parts={name: value for each in rewards for name, value in each.parts.items()},
        error=error,
        traceback=worst.traceback if worst else None,
        is_at_fault=any(each.is_at_fault for each in rewards),
        abstains=not applying,
        unparsed=any(each.unparsed for each in rewards),
    )


def _weighted(spec: RewardSpec, outcome: Outcome) -> Reward:
    """A reward of weight 0 is only logged: its failure is counted, and changes no sum."""
    name, value, error = spec.logged_as, outcome.value, outcome.error
    is_at_fault = error is not None and outcome.is_at_fault and bool(spec.weight)
    if value is not None and not math.isfinite(value):
        error = "gave NaN" if math.isnan(value) else "gave infinity"
        value = None
    return Reward(
        total=None if value is None else spec.weight * value,
        parts={name: value} | {f"{name}/{key}": extra for key, extra in outcome.extras.items()},
        error=error and f"reward '{name}' {error}",
        traceback=outcome.traceback,
        is_at_fault=is_at_fault,
        abstains=not (spec.weight and outcome.applies) or (value is None and error is None),
        unparsed=outcome.unparsed,
    )
