"""What the engine needs to know of a loss."""

from typing import Literal, Protocol, runtime_checkable

import torch

from paceline.protocol.batch import Tokens, filled

Level = Literal["token", "sequence", "pair"]


class Loss(Protocol):
    @property
    def level(self) -> Level:
        """`token`: a sum of one term per token, which the head may evaluate on any run of tokens.
        `sequence`: it is given whole samples, at the price of computing the logits twice.
        `pair`: likewise whole groups, which must be of two samples."""

    @property
    def trains_entropy(self) -> bool:
        """Whether its value depends on `entropy`."""

    def __call__(
        self,
        logprob: torch.Tensor,
        entropy: torch.Tensor,
        tokens: Tokens,
        samples: torch.Tensor,
        **others: torch.Tensor,
    ) -> torch.Tensor:
        """These tokens' share of the update's loss; `samples` says whose each one is. All are [N].

        `others` are a scalar head's `value`, or a student's `divergence`.
        Shares are summed over micro-batches and ranks, so any divisor belongs in `tokens.loss_weight`.
        """


@runtime_checkable
class Divergence(Protocol):
    """What a student's loss has besides. Its level is `token`."""

    def divergence_terms(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor: ...


class Linear:
    """A loss whose slope in each token's value, or else in its log-prob, is that token's `loss_weight`."""

    level: Level = "token"
    trains_entropy = False

    def __call__(
        self,
        logprob: torch.Tensor,
        entropy: torch.Tensor,
        tokens: Tokens,
        samples: torch.Tensor,
        **others: torch.Tensor,
    ) -> torch.Tensor:
        return (others.get("value", logprob) * filled(tokens.loss_weight)).sum()
