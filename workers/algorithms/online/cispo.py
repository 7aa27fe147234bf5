"""CISPO: the clipped ratio only weighs a token's gradient, so no token stops learning."""

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.workers.algorithms.online.policy_gradient import (
    PolicyGradientLoss,
    Surrogate,
    bounded_exp,
    old_logprob,
)


class CispoLoss(PolicyGradientLoss):
    def surrogate(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Surrogate:
        ratio = bounded_exp(scores.logprob.detach() - old_logprob(scores, tokens))
        weight = ratio.clamp(*self.spec.ratio_bounds)
        return Surrogate(-weight * filled(tokens.advantage) * scores.logprob, weight != ratio)
