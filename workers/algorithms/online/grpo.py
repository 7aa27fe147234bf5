"""GRPO, Dr. GRPO and DAPO: each sample is judged against its group's mean."""

import math
from collections.abc import Callable, Sequence

from paceline.protocol.config.algorithms.online import CentredSpec

STD_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None], spec: CentredSpec) -> list[float | None]:
    def standard_scores(scored: list[float]) -> list[float]:
        offsets = centred(scored)
        if not spec.scale_rewards or not any(offsets):
            return offsets
        deviation = math.hypot(*offsets) / math.sqrt(len(offsets) - 1)
        return [offset / (deviation + STD_EPSILON) for offset in offsets]

    return among_scored(rewards, standard_scores)


def centred(rewards: list[float]) -> list[float]:
    # Equal rewards give exactly 0: a later division would blow up the rounding in their mean.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]


def among_scored(
    rewards: Sequence[float | None], judge: Callable[[list[float]], Sequence[float]]
) -> list[float | None]:
    """None for an unscored sample, which `judge` does not see."""
    scored = {place: r for place, r in enumerate(rewards) if r is not None and math.isfinite(r)}
    judged = dict(zip(scored, judge(list(scored.values())) if scored else (), strict=True))
    return [judged.get(place) for place in range(len(rewards))]
