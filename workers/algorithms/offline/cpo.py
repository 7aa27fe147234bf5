"""CPO: DPO without a reference, held in place by the chosen answers' likelihood."""

from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores
from paceline.protocol.config.algorithms import CpoSpec
from paceline.workers.algorithms.offline.pairs import PreferenceLoss, Sides, sigmoid_loss, sums


@dataclass(frozen=True)
class CpoLoss(PreferenceLoss):
    spec: CpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return sums(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return sigmoid_loss(self.rewards(scores, tokens, samples).margin, self.spec.label_smoothing)
