"""ORPO: the chosen answers' likelihood, plus a term on the odds ratio of the two answers."""

from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores
from paceline.protocol.config.algorithms import OrpoSpec
from paceline.workers.algorithms.offline.pairs import PreferenceLoss, Sides, means, sigmoid_loss


@dataclass(frozen=True)
class OrpoLoss(PreferenceLoss):
    spec: OrpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return means(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        chosen, rejected = means(scores.logprob, samples)
        return self.spec.beta * sigmoid_loss(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(logprob: torch.Tensor) -> torch.Tensor:
    # An answer that is learnt by heart has a log-prob of exactly 0, and infinite odds.
    return logprob - (-logprob.clamp(max=-1e-7).expm1()).log()
