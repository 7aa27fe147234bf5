"""PPO's critic trains on the clipped value loss, which is aggregated as the policy's loss is."""

from dataclasses import dataclass

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.protocol.config.algorithms import PpoSpec
from paceline.workers.algorithms.losses.base import LossMetrics
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.loss import Level


@dataclass(frozen=True)
class ValueLoss(PolicyGradientLoss):
    spec: PpoSpec

    @property
    def level(self) -> Level:
        return "token"

    @property
    def needs_advantage(self) -> bool:
        return False

    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return torch.maximum(*self._squared_errors(scores, tokens)) / 2

    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        plain, clipped = self._squared_errors(scores, tokens)
        return {"value_clip_fraction": (clipped > plain).float()}

    def _squared_errors(self, scores: TokenScores, tokens: Tokens) -> tuple[torch.Tensor, torch.Tensor]:
        value, old, target = filled(scores.value), filled(tokens.old_value), filled(tokens.value_target)
        limit = self.spec.value_clip
        clipped = value if limit is None else value.clamp(old - limit, old + limit)
        return (value - target).square(), (clipped - target).square()


def explained_variance(values: torch.Tensor, targets: torch.Tensor) -> float | None:
    if len(targets) < 2 or not (spread := targets.var().item()):
        return None
    return 1 - (targets - values).var().item() / spread
