"""The online algorithms share the clipped policy gradient. GSPO and CISPO change its surrogate."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from paceline.protocol.batch import Batch, Tokens, TokenScores, filled
from paceline.protocol.config.algorithms.online import Estimator, PolicyGradientSpec
from paceline.workers.algorithms.losses.base import LossMetrics, Objective, SegmentReducer
from paceline.workers.engine.loss import Level

MAX_LOG_RATIO = 20  # One outlier must not overflow the step.
_LARGEST_BOUND = torch.finfo(torch.float32).max  # `clamp` raises on a larger one.


class Surrogate(NamedTuple):
    losses: torch.Tensor
    is_clipped: torch.Tensor | None


@dataclass(frozen=True)
class PolicyGradientLoss(Objective):
    spec: PolicyGradientSpec

    @property
    def level(self) -> Level:
        return "sequence" if self.spec.sampler_correction == "sequence" else "token"

    @property
    def trains_entropy(self) -> bool:
        return self.spec.entropy_coef > 0

    @property
    def needs_advantage(self) -> bool:
        return not (self.spec.kl_coef or self.spec.entropy_coef)

    def surrogate(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Surrogate:
        return self.clipped(scores.logprob - old_logprob(scores, tokens), filled(tokens.advantage))

    def clipped(self, log_ratio: torch.Tensor, advantage: torch.Tensor) -> Surrogate:
        """A ratio stops counting once it has moved far enough in its advantage's direction."""
        ratio, (low, high) = bounded_exp(log_ratio), self.spec.ratio_bounds
        dual_clip = self.spec.dual_clip and min(self.spec.dual_clip, _LARGEST_BOUND)
        counted = torch.where(advantage < 0, ratio.clamp(low, dual_clip), ratio.clamp(max=high))
        return Surrogate(-counted * advantage, (counted != ratio) & (advantage != 0))

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        weights = self._importance_weights(scores, tokens, samples)
        losses = weights * self.surrogate(scores, tokens, samples).losses
        if spec.kl_coef and spec.kl_in == "loss":
            losses = losses + spec.kl_coef * self._kl(scores, tokens)
        return losses - spec.entropy_coef * scores.entropy if spec.entropy_coef else losses

    def divisor(self, batch: Batch, weights: torch.Tensor) -> float:
        if self.spec.aggregation == "constant":
            return int(batch.per_sample(weights).count_nonzero()) * self.max_new_tokens
        return super().divisor(batch, weights)

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        gap = (old_logprob(scores, tokens) - tokens.sampler_logprob).abs()
        metrics = {"entropy": scores.entropy, "logprob_gap": gap}
        if (is_clipped := self.surrogate(scores, tokens, samples).is_clipped) is not None:
            metrics["clip_fraction"] = is_clipped.float()
        return metrics | ({"kl": self._kl(scores, tokens)} if self.spec.kl_coef else {})

    def _kl(self, scores: TokenScores, tokens: Tokens) -> torch.Tensor:
        return kl_estimate(scores.logprob, filled(tokens.reference_logprob), self.spec.kl_estimator)

    def _importance_weights(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        """Returns truncated importance weights: the trainer's probability over the rollout's, up to a cap."""
        correction = self.spec.sampler_correction
        log_ratio = old_logprob(scores, tokens) - tokens.sampler_logprob
        if correction == "sequence":
            log_ratio = SegmentReducer(samples).sum(log_ratio)
        weight = log_ratio.exp().clamp(max=min(self.spec.importance_cap, _LARGEST_BOUND))
        if correction == "stale":
            return torch.where(tokens.policy_version < self.version, weight, 1.0)
        return weight


def old_logprob(scores: TokenScores, tokens: Tokens) -> torch.Tensor:
    # In a step's first update the old policy is the current one, so it needs no pass of its own.
    return scores.logprob.detach() if tokens.old_logprob is None else tokens.old_logprob


def bounded_exp(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


class GspoLoss(PolicyGradientLoss):
    """It clips one ratio per sample, the geometric mean of its tokens', in place of each token's."""

    @property
    def level(self) -> Level:
        # With one update to a step, every ratio is 1 wherever a sample is cut.
        return super().level if self.spec.passes == (1, 1) else "sequence"

    def surrogate(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Surrogate:
        logprob = scores.logprob
        sequence_log_ratio = SegmentReducer(samples).mean(logprob.detach() - old_logprob(scores, tokens))
        # The value is the sample's ratio, and the gradient is each token's own.
        return self.clipped(sequence_log_ratio + (logprob - logprob.detach()), filled(tokens.advantage))


class CispoLoss(PolicyGradientLoss):
    """The clipped ratio only weighs a token's gradient, so no token stops learning."""

    def surrogate(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Surrogate:
        ratio = bounded_exp(scores.logprob.detach() - old_logprob(scores, tokens))
        weight = ratio.clamp(*self.spec.ratio_bounds)
        return Surrogate(-weight * filled(tokens.advantage) * scores.logprob, weight != ratio)


def kl_estimate(logprob: torch.Tensor, reference_logprob: torch.Tensor, estimator: Estimator) -> torch.Tensor:
    """Estimates KL(policy, reference) from one sampled token."""
    log_ratio = reference_logprob - logprob
    if estimator == "k1":
        return -log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio
