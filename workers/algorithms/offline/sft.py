"""Supervised fine-tuning: the likelihood of the given completions."""

import torch

from paceline.protocol.batch import Scores, Tokens
from paceline.workers.algorithms.objective import Objective, Report


class SftLoss(Objective):
    def terms(self, scores: Scores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return -scores.logprob

    def report(self, scores: Scores, tokens: Tokens, samples: torch.Tensor) -> Report:
        return {"nll": -scores.logprob, "entropy": scores.entropy}
