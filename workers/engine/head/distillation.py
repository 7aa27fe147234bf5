"""These readouts serve distillation. Neither model's logits ever exist whole or leave their rank.

The matrix products take large chunks. The divergence has many float32 temporaries, so it takes small slices.
Compiled, it has few, and its slices have enough rows to fill a GPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from paceline.protocol.batch import TeacherHead, TeacherOutputs, filled
from paceline.protocol.messages import DistillationSetup
from paceline.workers.engine.head.chunked import CHUNK_BYTES, SLICE_LOGITS, Gradients, Head
from paceline.workers.engine.head.readouts import HeadOutput
from paceline.workers.engine.head.softmax import Softmax
from paceline.workers.engine.head.vocabulary import Vocabulary
from paceline.workers.engine.loss import Divergence, Loss
from paceline.workers.engine.packing.micro_batches import MicroBatch

_COMPILED_SLICES = 4  # A compiled divergence takes so many slices at once.


@dataclass(frozen=True)
class _DistillationReadout:
    head: Head
    distillation: DistillationSetup
    vocabulary: Vocabulary

    def logprobs(self, logits: torch.Tensor, transform: Softmax | TeacherHead) -> torch.Tensor:
        softmax = Softmax(self.distillation.temperature, transform.logit_scale, transform.soft_cap)
        return self.vocabulary.log_softmax(softmax.transform(logits)[0])

    def chunks(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields chunks of half the usual size, which leaves room for the teacher's logits."""
        size = (self.head.chunk_bytes or CHUNK_BYTES[hidden.device.type]) // 2
        return replace(self.head, chunk_bytes=size).logits(hidden, weight, bias)

    def slices(self, logits: torch.Tensor, together: int = 1) -> Iterator[slice]:
        size = together * max(
            1, SLICE_LOGITS[logits.device.type] // self.head.softmax.widest(logits.shape[1])
        )
        return (slice(start, min(start + size, len(logits))) for start in range(0, len(logits), size))


class TeacherReadout(_DistillationReadout):
    @property
    def fields(self) -> tuple[str, ...]:
        return ("top_ids", "top_logprobs") if self.distillation.top_k else ("hidden",)

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> HeadOutput:
        if self.distillation.top_k is None:
            return HeadOutput(None, {"hidden": hidden})
        top_k = min(self.distillation.top_k, self.distillation.vocabulary)
        ids = micro.targets.new_empty(len(hidden), top_k)
        top = hidden.new_empty(len(hidden), top_k + 1, dtype=torch.float32)
        for part, logits in self.chunks(hidden, weight, bias):
            for rows in self.slices(logits):
                logprobs = self.logprobs(logits[rows], self.head.softmax)
                ids[part][rows] = self.vocabulary.top_ids(logprobs, top_k)
                top[part][rows] = self.vocabulary.top_k_and_rest(logprobs, ids[part][rows])
        return HeadOutput(None, {"top_ids": ids, "top_logprobs": top})


@dataclass(frozen=True)
class StudentReadout(_DistillationReadout):
    teacher: TeacherHead | None  # this rank's rows of it; None under top-k
    loss: Loss
    compiles: bool = False
    fields = ("logprob", "entropy", "divergence")

    def __call__(
        self, micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> HeadOutput:
        total, scores = _DistillationLoss.apply(hidden, weight, bias, micro, self, torch.is_grad_enabled())
        return HeadOutput(total, dict(zip(self.fields, scores, strict=True)))

    def teacher_logits(self, teacher_outputs: TeacherOutputs, dtype: torch.dtype) -> torch.Tensor | None:
        if teacher_outputs.hidden is None:
            return None
        if self.teacher is None:
            raise ValueError("the student has the teacher's states, but not its head")
        return F.linear(teacher_outputs.hidden.to(dtype), self.teacher.weight, self.teacher.bias)

    def divergence(
        self, logits: torch.Tensor, teacher_outputs: TeacherOutputs, teacher_logits: torch.Tensor | None
    ) -> torch.Tensor:
        assert isinstance(self.loss, Divergence)
        function: Callable[..., torch.Tensor] = _full_divergence
        given = [teacher_logits]
        if teacher_logits is None:
            function, given = _top_k_divergence, [teacher_outputs.top_ids, teacher_outputs.top_logprobs]
        # A compiler would guard on the size of the tensor that a view came from.
        tensors = [logits, *(filled(each).detach() for each in given)]
        if self.compiles and len(logits) > 1:  # One row would get a graph of its own.
            function = _compiled(function)
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return function(self, self.loss, *tensors)


def _full_divergence(
    readout: StudentReadout, loss: Divergence, logits: torch.Tensor, teacher_logits: torch.Tensor
) -> torch.Tensor:
    assert readout.teacher is not None
    student = readout.logprobs(logits, readout.head.softmax)
    return readout.vocabulary.sum(
        loss.divergence_terms(student, readout.logprobs(teacher_logits, readout.teacher))
    )


def _top_k_divergence(
    readout: StudentReadout, loss: Divergence, logits: torch.Tensor, ids: torch.Tensor, teacher: torch.Tensor
) -> torch.Tensor:
    student = readout.vocabulary.top_k_and_rest(readout.logprobs(logits, readout.head.softmax), ids)
    return loss.divergence_terms(student, teacher).sum(1)


@cache
def _compiled(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return torch.compile(function)


class _DistillationLoss(torch.autograd.Function):
    """Like the head's own loss, it takes gradients while the logits exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        micro: MicroBatch,
        readout: StudentReadout,
        trains: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.gradients = Gradients(hidden, weight, bias, trains and ctx.needs_input_grad[1])
        total = hidden.new_zeros((), dtype=torch.float32)
        scores = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        softmax, all_outputs = readout.head.softmax, micro.teacher_outputs
        assert all_outputs is not None
        for part, chunk in readout.chunks(hidden, weight, bias):
            teacher_logits = readout.teacher_logits(all_outputs[part], weight.dtype)
            for rows in readout.slices(chunk, _COMPILED_SLICES if readout.compiles else 1):
                own = slice(part.start + rows.start, part.start + rows.stop)
                logits, targets = chunk[rows], micro.targets[own]
                statistics = softmax.statistics(logits, targets)
                with torch.set_grad_enabled(trains):
                    logprob, leaf = (x.detach().requires_grad_(trains) for x in (statistics[0], logits))
                    divergence = readout.divergence(
                        leaf, all_outputs[own], None if teacher_logits is None else teacher_logits[rows]
                    )
                    loss = readout.loss(
                        logprob,
                        statistics.entropy,
                        micro.tokens[own],
                        micro.samples[own],
                        divergence=divergence,
                    )
                if trains:
                    d_logprob, d_logits = torch.autograd.grad(loss, (logprob, leaf))
                    softmax.gradient_(logits, targets, statistics, d_logprob, d_logprob, None)
                    logits.add_(d_logits, alpha=1 / readout.vocabulary.ranks.size)
                total += loss.detach()
                scores[:, own] = torch.stack([*statistics[:2], divergence.detach()])
            if trains:
                ctx.gradients.add(part, chunk)
        ctx.mark_non_differentiable(scores)
        return total, scores

    @staticmethod
    def backward(ctx: Any, d_loss: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *gradients.result(d_loss), None, None, None
