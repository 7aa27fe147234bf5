"""Distillation weighs a divergence from the teacher's distribution against the token's likelihood."""

import math
from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.protocol.config.algorithms import DistillSpec
from paceline.workers.algorithms.losses.base import LossMetrics, Objective


@dataclass(frozen=True)
class DistillLoss(Objective):
    spec: DistillSpec

    def divergence_terms(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """Takes log-probs and works entry by entry. The head sums the terms over the sharded vocabulary."""
        if self.spec.divergence == "forward_kl":
            return _kl_terms(teacher, student)
        if self.spec.divergence == "reverse_kl":
            return _kl_terms(student, teacher)
        beta = self.spec.beta
        mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
        return beta * _kl_terms(teacher, mixture) + (1 - beta) * _kl_terms(student, mixture)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return self.spec.soft_weight * filled(scores.divergence) - self.spec.hard_weight * scores.logprob

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        metrics = {"divergence": filled(scores.divergence), "nll": -scores.logprob, "entropy": scores.entropy}
        if self.spec.is_online:
            metrics["logprob_gap"] = (scores.logprob - tokens.sampler_logprob).abs()
        return metrics


def _kl_terms(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return first.exp() * (first - second)
