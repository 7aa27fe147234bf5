"""The engine takes any loss that has this interface. The losses themselves are in `algorithms/losses/`."""

from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import torch

from paceline.protocol.batch import Tokens, filled

Level = Literal["token", "sequence", "pair"]


class Loss(Protocol):
    @property
    def level(self) -> Level:
        """Says which tokens the loss must be given together.

        At `token` it is a sum of one term per token, which the head may evaluate on any run of tokens. At
        `sequence` it gets whole samples, at the price of computing the logits twice. At `pair` it gets whole
        groups, which must be of two samples. If a sample or a pair does not fit in one row, the engine
        adds a forward pass.
        """

    @property
    def trains_entropy(self) -> bool:
        """Says whether its value depends on `entropy`."""

    def __call__(
        self,
        logprob: torch.Tensor,
        entropy: torch.Tensor,
        tokens: Tokens,
        samples: torch.Tensor,
        **others: torch.Tensor,
    ) -> torch.Tensor:
        """Returns these tokens' part of the update's loss. All are [N]; `samples` holds each token's sample.

        `others` are a scalar head's `value`, or a student's `divergence`. The parts are summed over
        micro-batches and ranks, so any divisor belongs in `tokens.loss_weight`.
        """


@runtime_checkable
class Divergence(Protocol):
    """A student's loss has this method too, and its level is `token`."""

    def divergence_terms(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor: ...


@dataclass(frozen=True)
class LinearLoss:
    """It has the gradients that the tokens hold, so it stands in for a loss whose unit spans several rows."""

    trains_entropy: bool
    level: Level = "token"

    def __call__(
        self,
        logprob: torch.Tensor,
        entropy: torch.Tensor,
        tokens: Tokens,
        samples: torch.Tensor,
        **others: torch.Tensor,
    ) -> torch.Tensor:
        terms = others.get("value", logprob) * filled(tokens.score_gradient)
        if self.trains_entropy:
            terms = terms + entropy * filled(tokens.entropy_gradient)
        return terms.sum()
