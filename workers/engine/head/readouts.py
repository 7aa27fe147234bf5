"""What the engine makes of a row's last hidden states [N, D]: log-probs, or a scalar head's values.

`distillation` has a teacher's and a student's.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from paceline.workers.engine.head.chunked import Head
from paceline.workers.engine.loss import Loss
from paceline.workers.engine.packing.micro_batches import MicroBatch


class Reading(NamedTuple):
    loss: torch.Tensor | None
    fields: dict[
        str, torch.Tensor
    ]  # [N, ...] each, without gradients, named as in `TokenScores` or `TeacherOutputs`


class Reader(Protocol):
    @property
    def fields(self) -> tuple[str, ...]: ...

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Reading: ...


@dataclass(frozen=True)
class TokenReader:
    head: Head
    loss: Loss | None = None
    fields = ("logprob", "entropy")

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Reading:
        head, loss, total = self.head, self.loss, None

        def chunk_loss(part: slice, logprob: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            assert loss is not None
            return loss(logprob, entropy, micro.tokens[part], micro.samples[part])

        # A row with nothing to train takes the first way too: it gives zero gradients without the loss.
        if loss is not None and (loss.level == "token" or not len(hidden)):
            total, logprob, entropy = head.loss(
                hidden, weight, bias, micro.targets, chunk_loss, trains_entropy=loss.trains_entropy
            )
        else:
            logprob, entropy = head.scores(hidden, weight, bias, micro.targets)
            if loss is not None:
                total = chunk_loss(slice(None), logprob, entropy)
        return Reading(total, {"logprob": logprob.detach(), "entropy": entropy.detach()})


@dataclass(frozen=True)
class ValueReader:
    copies: int  # Tensor-parallel ranks all compute the same values, and their gradients are summed.
    loss: Loss | None = None
    fields = ("value",)

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Reading:
        value, total = (hidden.float() * weight.float()).sum(1), None
        if self.loss is not None:
            value.register_hook(lambda gradient: gradient / self.copies)
            zeros = torch.zeros_like(value)
            total = self.loss(zeros, zeros, micro.tokens, micro.samples, value=value)
        return Reading(total, {"value": value.detach()})
