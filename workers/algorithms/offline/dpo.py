"""DPO: an answer's reward is how much likelier the policy finds it than the reference does."""

from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.protocol.config.algorithms import DpoSpec
from paceline.workers.algorithms.offline.pairs import PreferenceLoss, Sides, means, sigmoid_loss, sums


@dataclass(frozen=True)
class DpoLoss(PreferenceLoss):
    spec: DpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return sums(self.spec.beta * (scores.logprob - filled(tokens.reference_logprob)), samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        if self.spec.loss == "ipo":
            per_token = means(scores.logprob - filled(tokens.reference_logprob), samples)
            return (per_token.margin - 1 / (2 * self.spec.beta)).square()
        margin = self.rewards(scores, tokens, samples).margin
        if self.spec.loss == "hinge":
            return (1 - margin).relu()
        return sigmoid_loss(margin, self.spec.label_smoothing)
