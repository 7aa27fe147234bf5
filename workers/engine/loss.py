"""What the engine needs to know of a loss."""

from typing import Literal, Protocol

import torch

from protocol.batch import Tokens


class Loss(Protocol):
    @property
    def level(self) -> Literal["token", "sequence"]:
        """`token`: a sum of one term per token, which the head may evaluate on any run of tokens.
        `sequence`: it is given whole samples, at the price of computing the logits twice."""

    @property
    def trains_entropy(self) -> bool:
        """Whether its value depends on `entropy`."""

    def __call__(
        self, logprob: torch.Tensor, entropy: torch.Tensor, tokens: Tokens, samples: torch.Tensor
    ) -> torch.Tensor:
        """These tokens' share of the update's loss; `samples` says whose each one is. All are [N].

        Shares are summed over micro-batches and ranks, so any divisor belongs in `tokens.loss_weight`.
        """
