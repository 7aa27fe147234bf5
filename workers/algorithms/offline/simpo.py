"""SimPO: an answer's reward is its mean log-prob, and the chosen one must lead by a margin."""

from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores
from paceline.protocol.config.algorithms import SimpoSpec
from paceline.workers.algorithms.offline.pairs import PreferenceLoss, Sides, means, sigmoid_loss


@dataclass(frozen=True)
class SimpoLoss(PreferenceLoss):
    spec: SimpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return means(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        margin = self.rewards(scores, tokens, samples).margin
        return sigmoid_loss(margin - self.spec.margin, self.spec.label_smoothing)
