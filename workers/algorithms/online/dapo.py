"""What DAPO adds to GRPO, besides its higher upper clip. Any online algorithm can take these."""

import math
from collections.abc import Iterable

import torch

from paceline.protocol.config.algorithms.online import PolicyGradientSpec


def overlong_penalties(lengths: torch.Tensor, spec: PolicyGradientSpec, max_new_tokens: int) -> torch.Tensor:
    """[S] Nothing up to the last `overlong_tokens`, then rising evenly to `overlong_penalty`."""
    ramp = spec.overlong_tokens or max(1, max_new_tokens // 5)
    return spec.overlong_penalty * (lengths.double() - (max_new_tokens - ramp)).clamp(min=0) / ramp


def has_signal(rewards: Iterable[float | None]) -> bool:
    """Of rewards as they were scored: penalties alone would make nearly every group differ."""
    return len({reward for reward in rewards if reward is not None and math.isfinite(reward)}) > 1
