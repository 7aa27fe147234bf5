"""GSPO: one ratio per sample, the geometric mean of its tokens', is clipped in place of each token's."""

import torch

from paceline.protocol.batch import Tokens, TokenScores, filled
from paceline.workers.algorithms.online.policy_gradient import PolicyGradientLoss, Surrogate, old_logprob
from paceline.workers.algorithms.runs import Runs
from paceline.workers.engine.loss import Level


class GspoLoss(PolicyGradientLoss):
    @property
    def level(self) -> Level:
        # With one update to a step, every ratio is 1 wherever a sample is cut.
        return super().level if self.spec.passes == (1, 1) else "sequence"

    def surrogate(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> Surrogate:
        logprob = scores.logprob
        of_sample = Runs(samples).mean(logprob.detach() - old_logprob(scores, tokens))
        # The sample's ratio in value, and each token's own in gradient.
        return self.clipped(of_sample + (logprob - logprob.detach()), filled(tokens.advantage))
