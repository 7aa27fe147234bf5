"""A readout turns a row's last hidden states [N, D] into log-probs, or into a scalar head's values.

The teacher's and the student's readouts are in `distillation`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch

from paceline.workers.engine.head.chunked import Head
from paceline.workers.engine.head.softmax import TruncatedSoftmax
from paceline.workers.engine.loss import Loss
from paceline.workers.engine.packing.micro_batches import MicroBatch


class HeadOutput(NamedTuple):
    loss: torch.Tensor | None
    fields: dict[str, torch.Tensor]  # [N, ...] each, detached; named as in `TokenScores` or `TeacherOutputs`


class Readout(Protocol):
    @property
    def fields(self) -> tuple[str, ...]: ...

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> HeadOutput: ...


@dataclass(frozen=True)
class LogprobReadout:
    head: Head
    loss: Loss | None = None
    fields = ("logprob", "entropy")

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> HeadOutput:
        head, loss, targets, total = self.head, self.loss, micro.targets, None
        if micro.sampling_masks is not None:
            head = replace(head, softmax=TruncatedSoftmax(whole=head.softmax))
            targets = TruncatedSoftmax.columns(targets, micro.sampling_masks)

        def chunk_loss(part: slice, logprob: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            assert loss is not None
            return loss(logprob, entropy, micro.tokens[part], micro.samples[part])

        # A row with nothing to train takes the first way too: it gives zero gradients without the loss.
        if loss is not None and (loss.level == "token" or not len(hidden)):
            total, logprob, entropy = head.loss(
                hidden, weight, bias, targets, chunk_loss, trains_entropy=loss.trains_entropy
            )
        else:
            logprob, entropy = head.scores(hidden, weight, bias, targets)
            if loss is not None:
                total = chunk_loss(slice(None), logprob, entropy)
        return HeadOutput(total, {"logprob": logprob.detach(), "entropy": entropy.detach()})


@dataclass(frozen=True)
class ValueReadout:
    copies: int  # Tensor-parallel ranks all compute the same values, and their gradients are summed.
    loss: Loss | None = None
    fields = ("value",)

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> HeadOutput:
        value, total = (hidden.float() * weight.float()).sum(1), None
        if self.loss is not None:
            value.register_hook(lambda gradient: gradient / self.copies)
            zeros = torch.zeros_like(value)
            total = self.loss(zeros, zeros, micro.tokens, micro.samples, value=value)
        return HeadOutput(total, {"value": value.detach()})
