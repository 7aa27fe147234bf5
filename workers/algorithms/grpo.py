"""GRPO: each sample is judged against the others of its group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from protocol.algorithms import GrpoSpec
from protocol.batch import Tokens, filled

STD_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None], spec: GrpoSpec) -> list[float | None]:
    """None for an unscored sample, which also stays out of its group's mean and deviation."""
    cleaned = [reward if reward is not None and math.isfinite(reward) else None for reward in rewards]
    scored = [reward for reward in cleaned if reward is not None]
    # Equal rewards give exactly 0: rounding in their mean would be blown up by the division.
    if len(set(scored)) < 2:
        return [None if reward is None else 0.0 for reward in cleaned]
    mean = math.fsum(scored) / len(scored)
    deviation = math.hypot(*(reward - mean for reward in scored)) / math.sqrt(len(scored) - 1)
    divisor = deviation + STD_EPSILON if spec.scale_rewards else 1.0
    return [None if reward is None else (reward - mean) / divisor for reward in cleaned]


@dataclass(frozen=True)
class GrpoLoss:
    spec: GrpoSpec
    version: int  # of the weights that the step starts from
    level: Literal["token"] = "token"

    @property
    def trains_entropy(self) -> bool:
        return self.spec.entropy_coef > 0

    def __call__(
        self, logprob: torch.Tensor, entropy: torch.Tensor, tokens: Tokens, samples: torch.Tensor
    ) -> torch.Tensor:
        old = _old_logprob(logprob, tokens)
        losses = -torch.minimum(*self._objectives(logprob - old, tokens))
        # A token from older weights counts by how likely it is now, up to a cap that bounds the variance.
        importance = (old - tokens.sampler_logprob).exp().clamp(max=self.spec.importance_cap)
        losses = torch.where(tokens.policy_version < self.version, importance, 1.0) * losses
        if self.spec.kl_coef:
            losses = losses + self.spec.kl_coef * _k3(logprob, filled(tokens.reference_logprob))
        if self.trains_entropy:
            losses = losses - self.spec.entropy_coef * entropy
        return (losses * filled(tokens.loss_weight)).sum()

    def metrics(
        self, logprob: torch.Tensor, entropy: torch.Tensor, tokens: Tokens
    ) -> dict[str, torch.Tensor]:
        """Per token; the trainer averages them."""
        old = _old_logprob(logprob, tokens)
        plain, clipped = self._objectives(logprob - old, tokens)
        metrics = {
            "entropy": entropy,
            "clip_fraction": (clipped < plain).float(),
            "logprob_gap": (old - tokens.sampler_logprob).abs(),
        }
        if self.spec.kl_coef:
            metrics["kl"] = _k3(logprob, filled(tokens.reference_logprob))
        return metrics

    def _objectives(self, log_ratio: torch.Tensor, tokens: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
        ratio, advantage = log_ratio.exp(), filled(tokens.advantage)
        return ratio * advantage, ratio.clamp(1 - self.spec.clip, 1 + self.spec.clip) * advantage


def _old_logprob(logprob: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    # In a step's first update the old policy is the current one, so it needs no pass of its own.
    return logprob.detach() if tokens.old_logprob is None else tokens.old_logprob


def _k3(logprob: torch.Tensor, reference_logprob: torch.Tensor) -> torch.Tensor:
    log_ratio = (reference_logprob - logprob).clamp(-20, 20)  # One freak token must not overflow the step.
    return log_ratio.expm1() - log_ratio
