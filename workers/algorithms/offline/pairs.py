"""What losses on pairs share. Sample 2i of a batch is pair i's chosen answer, and 2i + 1 its rejected one."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F

from paceline.protocol.batch import Batch, Tokens, TokenScores
from paceline.workers.algorithms.objective import LossMetrics, Objective, Score, equal_weights, is_ahead
from paceline.workers.algorithms.runs import Runs
from paceline.workers.engine.loss import Level


class Sides(NamedTuple):
    """[N] Each token holds its pair's two values."""

    chosen: torch.Tensor
    rejected: torch.Tensor

    @property
    def margin(self) -> torch.Tensor:
        return self.chosen - self.rejected


def sums(values: torch.Tensor, samples: torch.Tensor) -> Sides:
    pairs, is_chosen = Runs(samples // 2), samples % 2 == 0
    return Sides(pairs.sum(values * is_chosen), pairs.sum(values * ~is_chosen))


def means(values: torch.Tensor, samples: torch.Tensor) -> Sides:
    return sums(values / Runs(samples).sum(torch.ones_like(values)), samples)


def sigmoid_loss(margin: torch.Tensor, label_smoothing: float = 0.0) -> torch.Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


class PairLoss(Objective):
    @property
    def level(self) -> Level:
        return "pair"

    @abstractmethod
    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides: ...

    def shares(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        return equal_weights(mask, batch.sample_of_tokens() // 2)

    def report(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        once = Runs(samples // 2).is_first
        chosen, rejected = (side[once] for side in self.rewards(scores, tokens, samples))
        return {"chosen_reward": chosen, "rejected_reward": rejected, "accuracy": is_ahead(chosen - rejected)}


@dataclass(frozen=True)
class PreferenceLoss(PairLoss):
    """For a language model. The mean over pairs, plus `sft_weight` times the mean over chosen tokens."""

    chosen_tokens: int = 1  # in the update

    def for_update(self, batch: Batch, mask: torch.Tensor, score: Score) -> Self:
        super().for_update(batch, mask, score)
        return replace(self, chosen_tokens=int(batch.per_sample(mask.long())[::2].sum()))

    def total(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        nll = -(scores.logprob * (samples % 2 == 0)).sum() / self.chosen_tokens
        return super().total(scores, tokens, samples) + self.spec.sft_weight * nll

    def report(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        likelihood = {"nll": -scores.logprob[samples % 2 == 0], "entropy": scores.entropy}
        return super().report(scores, tokens, samples) | likelihood
