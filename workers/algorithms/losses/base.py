"""What every loss shares: one term per token, times that token's share of the update.

The shares are fixed for the whole update before it is split, so no micro-batch or rank needs a divisor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from paceline.protocol.batch import Batch, Tokens, TokenScores, filled
from paceline.workers.engine.loss import Level

Score = Callable[[Batch, torch.Tensor], TokenScores]  # the model's own pass over a mask, without gradients
LossMetrics = dict[str, torch.Tensor]  # by name in `StepMetrics`, values to be averaged


@dataclass(frozen=True)
class Objective(ABC):
    """`scores`, `tokens` and `samples` are [N]; `samples` says whose each token is."""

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
        """Whether a sample whose advantages are all zero adds nothing to the loss and its gradient."""
        return False

    @abstractmethod
    def terms(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> torch.Tensor:
        """[N] A sample's or a pair's loss is repeated on each of its tokens."""

    @abstractmethod
    def report(self, scores: TokenScores, tokens: Tokens, samples: torch.Tensor) -> LossMetrics:
        """On all tokens of an update."""

    def shares(self, batch: Batch, mask: torch.Tensor) -> torch.Tensor:
        """[T] In any scale: the update's loss is the mean of its terms under these weights."""
        if self.spec.aggregation == "sequence":
            return equal_weights(mask, batch.sample_of_tokens())
        return mask.float()

    def divisor(self, batch: Batch, shares: torch.Tensor) -> float:
        return shares.sum(dtype=torch.float64).item()

    def for_update(self, batch: Batch, mask: torch.Tensor, score: Score) -> Self:
        """Sets `loss_weight`. A loss that needs other constants of the update returns a copy with them."""
        shares = self.shares(batch, mask)
        batch.tokens.loss_weight = shares / self.divisor(batch, shares)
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
    """[T] Each owner's tokens in `mask` add up to 1."""
    counts = torch.bincount(owners, mask.float()).float()
    return mask / counts.clamp(min=1)[owners]


def is_ahead(lead: torch.Tensor) -> torch.Tensor:
    """For accuracies. A tie, as between an untrained policy and its reference, counts half."""
    return (lead.sign() + 1) / 2


class Runs:
    """Neighbours with the same key form a run. Every result is [N]: each token gets its run's value."""

    def __init__(self, keys: torch.Tensor) -> None:
        self.is_first = keys.diff(prepend=keys[:1] - 1) != 0
        self._run = self.is_first.cumsum(0) - 1

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).index_add(0, self._run, values).index_select(0, self._run)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.sum(values) / self.sum(torch.ones_like(values))
