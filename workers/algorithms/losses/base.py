"""Every loss is a sum of one term per token, times that token's loss weight.

The weights are fixed for the whole update before it is split, so no micro-batch or rank needs a divisor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from paceline.protocol.batch import Batch, Tokens, TokenScores, filled
from paceline.workers.engine.loss import Level

ScoreFn = Callable[[Batch, torch.Tensor], TokenScores]  # the model's own pass over a mask, without gradients
LossMetrics = dict[str, torch.Tensor]  # by name in `StepMetrics`, values to be averaged


@dataclass(frozen=True)
class Objective(ABC):
    """`scores`, `tokens` and `samples` are [N]; `samples` holds each token's sample."""

    spec: Any
    version: int = 0  # of the weights that the step starts from
    max_new_tokens: int = 1

    @property
    def level(self) -> Level:
        return "token"

    @property
    def trains_entropy(self) -> bool:
        return False

    @property
    def needs_advantage(self) -> bool:
        """Says whether a sample whose advantages are all zero adds nothing to the loss and its gradient."""
        return False

    @abstractmethod
    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        """Returns each token's loss [N]. A sample's or a pair's loss is repeated on each of its tokens."""

    @abstractmethod
    def metrics(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        """It is called once, on all tokens of an update."""

    def token_weights(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        """Returns [T], in any scale: the update's loss is the mean of its terms under these weights."""
        if self.spec.aggregation == "sequence":
            return equal_weights(mask, batch.sample_of_tokens())
        return mask.float()

    def divisor(self, batch: Batch, weights: torch.Tensor) -> float:
        return weights.sum(dtype=torch.float64).item()

    def for_update(self, batch: Batch, mask: torch.Tensor, score: ScoreFn) -> Self:
        """Sets `loss_weight`. A loss that needs other constants of the update returns a copy with them."""
        weights = self.token_weights(batch, mask)
        batch.tokens.loss_weight = weights / self.divisor(batch, weights)
        return self

    def total(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        return (self.terms(scores, tokens, samples) * filled(tokens.loss_weight)).sum()

    def __call__(
        self,
        logprob: torch.Tensor,
        entropy: torch.Tensor,
        tokens: Tokens,
        samples: torch.Tensor,
        **others: torch.Tensor,
    ) -> torch.Tensor:
        scores = TokenScores(logprob=logprob, entropy=entropy, **others, batch_size=logprob.shape)
        return self.total(scores, tokens, samples)


def equal_weights(mask: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    """Returns weights [T] under which each owner's tokens in `mask` add up to 1."""
    counts = torch.bincount(owners, mask.float()).float()
    return mask / counts.clamp(min=1)[owners]


def win_rate(margin: torch.Tensor) -> torch.Tensor:
    """A tie, as between an untrained policy and its reference, counts half."""
    return (margin.sign() + 1) / 2


class SegmentReducer:
    """Reduces over neighbours with the same key, such as a sample's tokens, without waiting for the device.

    Every result is [N]: each token gets its segment's value.
    """

    def __init__(self, keys: torch.Tensor) -> None:
        self.is_first = keys.diff(prepend=keys[:1] - 1) != 0
        self._run = self.is_first.cumsum(0) - 1

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).index_add(0, self._run, values).index_select(0, self._run)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.sum(values) / self.sum(torch.ones_like(values))
