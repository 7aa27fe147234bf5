"""KTO moves each labelled answer above or below a baseline, the policy's KL from the reference.

Sample 2i of a batch is row i's answer. Sample 2i + 1 is another row's answer to the same prompt, and only
serves the baseline.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch

from paceline.protocol.batch import Batch, Tokens, TokenScores, filled
from paceline.protocol.config.algorithms import KtoSpec
from paceline.workers.algorithms.losses.base import (
    LossMetrics,
    Objective,
    ScoreFn,
    SegmentReducer,
    equal_weights,
    win_rate,
)
from paceline.workers.engine.loss import Level


@dataclass(frozen=True)
class KtoLoss(Objective):
    spec: KtoSpec
    baseline: float = 0.0

    @property
    def level(self) -> Level:
        return "sequence"

    def token_weights(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        samples = batch.sample_of_tokens()
        return equal_weights(mask & (samples % 2 == 0), samples)

    def for_update(self, batch: Batch, mask: torch.Tensor, score: ScoreFn) -> Self:
        """The baseline is taken over the whole update, so that its split cannot change it."""
        super().for_update(batch, mask, score)
        swapped = mask & (batch.sample_of_tokens() % 2 == 1)
        log_ratio = (score(batch, swapped).logprob - filled(batch.tokens.reference_logprob))[swapped].sum()
        rows = batch.per_sample(swapped.long()).count_nonzero().clamp(min=1)
        return replace(self, baseline=(log_ratio / rows).clamp(min=0).item())

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        spec = self.spec
        margin = self._rewards(scores, tokens, samples) - spec.beta * self.baseline
        good = spec.desirable_weight * torch.sigmoid(-margin)
        bad = spec.undesirable_weight * torch.sigmoid(margin)
        return torch.where(filled(tokens.is_desirable), good, bad)

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        once = SegmentReducer(samples).is_first
        rewards = self._rewards(scores, tokens, samples)[once]
        is_desirable = filled(tokens.is_desirable)[once]
        return {
            "chosen_reward": rewards[is_desirable],
            "rejected_reward": rewards[~is_desirable],
            "accuracy": win_rate(torch.where(is_desirable, rewards, -rewards)),
            "kl": torch.full_like(rewards, self.baseline),
            "entropy": scores.entropy,
        }

    def _rewards(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return self.spec.beta * SegmentReducer(samples).sum(scores.logprob - filled(tokens.reference_logprob))
