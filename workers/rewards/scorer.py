"""From a request to its samples, and from their outcomes to rewards."""

import math
from collections.abc import Sequence

from protocol.messages import Reward, RewardRequest, RewardSetup, Row
from protocol.rewards import RewardSpec
from workers.rewards.calls import Context, Group, Outcome, Sample, Turns


def context_of(setup: RewardSetup) -> Context:
    return Context(setup.chat, setup.steps, setup.max_new_tokens, setup.scoring.seconds)


def without_samples(row: Row) -> Group:
    return Group(row.prompt, row.answer, row.columns, [], as_written=row.as_written)


def group_of(request: RewardRequest) -> Group:
    no_turns: Sequence[Turns | None] = [None] * len(request.completions)
    turns = request.turns or no_turns
    samples = zip(request.completions, request.completion_ids, request.truncated, turns, strict=True)
    return without_samples(request.row)._replace(
        samples=[Sample(*each) for each in samples], step=request.step
    )


def combined(
    specs: Sequence[RewardSpec], outcomes: Sequence[Sequence[Outcome]], samples: int
) -> list[Reward]:
    """`outcomes` is indexed by reward, then by sample."""
    return [_weighted_sum(specs, [each[place] for each in outcomes]) for place in range(samples)]


def _weighted_sum(specs: Sequence[RewardSpec], outcomes: Sequence[Outcome]) -> Reward:
    """A reward that gives None does not apply, nor does one of weight 0. Any fault leaves it unscored."""
    parts: dict[str, float | None] = {}
    weighted, error, traceback = [], None, None
    for spec, outcome in zip(specs, outcomes, strict=True):
        name, value = spec.logged_as, math.nan if outcome.error else outcome.value
        parts[name] = _if_finite(value)
        parts |= {f"{name}/{key}": extra for key, extra in outcome.extras.items()}
        if outcome.error or (value is not None and spec.weight):
            weighted.append(spec.weight * (value or 0.0))
        if outcome.error and not error:
            error, traceback = f"reward '{name}' {outcome.error}", outcome.traceback
    return Reward(
        total=_if_finite(sum(weighted)) if weighted else None,
        parts=parts,
        error=error,
        traceback=traceback,
        abstains=not weighted,
        unparsed=any(outcome.unparsed for outcome in outcomes),
    )


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
