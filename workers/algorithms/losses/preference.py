"""These losses train on pairs. Sample 2i of a batch is pair i's chosen answer, and 2i + 1 the rejected."""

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
    ScoreFn,
    SegmentReducer,
    equal_weights,
    win_rate,
)
from paceline.workers.engine.loss import Level


class PairValues(NamedTuple):
    """Both are [N]: each token holds its pair's two values."""

    chosen: torch.Tensor
    rejected: torch.Tensor

    @property
    def margin(self) -> torch.Tensor:
        return self.chosen - self.rejected


def pair_sums(values: torch.Tensor, samples: torch.Tensor) -> PairValues:
    pairs, is_chosen = SegmentReducer(samples // 2), samples % 2 == 0
    return PairValues(pairs.sum(values * is_chosen), pairs.sum(values * ~is_chosen))


def pair_means(values: torch.Tensor, samples: torch.Tensor) -> PairValues:
    return pair_sums(values / SegmentReducer(samples).sum(torch.ones_like(values)), samples)


def sigmoid_loss(margin: torch.Tensor, label_smoothing: float = 0.0) -> torch.Tensor:
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


class PairLoss(Objective):
    @property
    def level(self) -> Level:
        return "pair"

    @abstractmethod
    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> PairValues: ...

    def token_weights(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        return equal_weights(mask, batch.sample_of_tokens() // 2)

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        once = SegmentReducer(samples // 2).is_first
        chosen, rejected = (side[once] for side in self.rewards(scores, tokens, samples))
        return {"chosen_reward": chosen, "rejected_reward": rejected, "accuracy": win_rate(chosen - rejected)}


@dataclass(frozen=True)
class PreferenceLoss(PairLoss):
    """It is the mean over pairs, plus `sft_weight` times the mean NLL of the chosen tokens."""

    chosen_tokens: int = 1  # in the update

    def for_update(self, batch: Batch, mask: torch.Tensor, score: ScoreFn) -> Self:
        super().for_update(batch, mask, score)
        return replace(self, chosen_tokens=int(batch.per_sample(mask.long())[::2].sum()))

    def total(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        nll = -(scores.logprob * (samples % 2 == 0)).sum() / self.chosen_tokens
        return super().total(scores, tokens, samples) + self.spec.sft_weight * nll

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        likelihood = {"nll": -scores.logprob[samples % 2 == 0], "entropy": scores.entropy}
        return super().metrics(scores, tokens, samples) | likelihood


@dataclass(frozen=True)
class DpoLoss(PreferenceLoss):
    """An answer's reward is its log-prob ratio between the policy and the reference."""

    spec: DpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> PairValues:
        return pair_sums(self.spec.beta * (scores.logprob - filled(tokens.reference_logprob)), samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        if self.spec.loss == "ipo":
            per_token = pair_means(scores.logprob - filled(tokens.reference_logprob), samples)
            return (per_token.margin - 1 / (2 * self.spec.beta)).square()
        margin = self.rewards(scores, tokens, samples).margin
        if self.spec.loss == "hinge":
            return (1 - margin).relu()
        return sigmoid_loss(margin, self.spec.label_smoothing)


@dataclass(frozen=True)
class SimpoLoss(PreferenceLoss):
    """An answer's reward is its mean log-prob, and the chosen one must lead by a margin."""

    spec: SimpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> PairValues:
        return pair_means(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        margin = self.rewards(scores, tokens, samples).margin
        return sigmoid_loss(margin - self.spec.margin, self.spec.label_smoothing)


@dataclass(frozen=True)
class CpoLoss(PreferenceLoss):
    """It is DPO without a reference, held in place by the chosen answers' likelihood."""

    spec: CpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> PairValues:
        return pair_sums(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return sigmoid_loss(self.rewards(scores, tokens, samples).margin, self.spec.label_smoothing)


@dataclass(frozen=True)
class OrpoLoss(PreferenceLoss):
    """It adds a term on the two answers' odds ratio to the chosen answers' likelihood."""

    spec: OrpoSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> PairValues:
        return pair_means(self.spec.beta * scores.logprob, samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        chosen, rejected = pair_means(scores.logprob, samples)
        return self.spec.beta * sigmoid_loss(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(logprob: torch.Tensor) -> torch.Tensor:
    # An answer that is learnt by heart has a log-prob of exactly 0, and infinite odds.
    return logprob - (-logprob.clamp(max=-1e-7).expm1()).log()


@dataclass(frozen=True)
class RewardModelLoss(PairLoss):
    """It is the Bradley-Terry loss. Each sample has one trained token, whose value is its score."""

    spec: RewardModelSpec

    def rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> PairValues:
        return pair_sums(filled(scores.value), samples)

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        chosen, rejected = self.rewards(scores, tokens, samples)
        return sigmoid_loss(chosen - rejected) + self.spec.center_coef * (chosen + rejected).square()
