"""A Bradley-Terry reward model. Each sample has one trained token, whose value is the sample's score."""

from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.protocol.config.algorithms import RewardModelSpec
from paceline.workers.algorithms.offline.pairs import PairLoss, Sides, sigmoid_loss, sums


@dataclass(frozen=True)
class RewardModelLoss(PairLoss):
    spec: RewardModelSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return sums(filled(scores.value), samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        chosen, rejected = self.rewards(scores, tokens, samples)
        return sigmoid_loss(chosen - rejected) + self.spec.center_coef * (chosen + rejected).square()
