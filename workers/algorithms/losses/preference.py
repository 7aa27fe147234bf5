"""What losses on pairs share. Sample 2i of a batch is pair i's chosen answer, and 2i + 1 its rejected one."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F

from paceline.protocol.batch import Batch, Tokens, TokenScores, filled
from paceline.protocol.config.algorithms import CpoSpec, DpoSpec, OrpoSpec, RewardModelSpec, SimpoSpec
from paceline.workers.algorithms.losses.base import (
    LossMetrics,
    Objective,
    Runs,
    Score,
    equal_weights,
    is_ahead,
)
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


@dataclass(frozen=True)
class SimpoLoss(PreferenceLoss):
    spec: SimpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return means(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        margin = self.rewards(scores, tokens, samples).margin
        return sigmoid_loss(margin - self.spec.margin, self.spec.label_smoothing)


@dataclass(frozen=True)
class CpoLoss(PreferenceLoss):
    spec: CpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return sums(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return sigmoid_loss(self.rewards(scores, tokens, samples).margin, self.spec.label_smoothing)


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


@dataclass(frozen=True)
class RewardModelLoss(PairLoss):
    spec: RewardModelSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Sides:
        return sums(filled(scores.value), samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        chosen, rejected = self.rewards(scores, tokens, samples)
        return sigmoid_loss(chosen - rejected) + self.spec.center_coef * (chosen + rejected).square()
