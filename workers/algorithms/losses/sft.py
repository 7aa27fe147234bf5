"""Supervised fine-tuning raises the likelihood of a dataset's completions."""

import torch

from paceline.protocol.batch import Tokens, TokenScores
from paceline.workers.algorithms.losses.base import LossMetrics, Objective


class SftLoss(Objective):
    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return -scores.logprob

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        return {"nll": -scores.logprob, "entropy": scores.entropy}
