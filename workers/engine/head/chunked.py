"""The head computes log-probs, entropy and loss from hidden states, one chunk of logits at a time.

Shapes: hidden [N, D]; weight [V, D]; bias [V]; targets [N]. N may be 0: gradients are then zeros.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from paceline.workers.engine.head.softmax import Softmax, Statistics

# On a GPU, fewer chunks mean fewer passes over the weight's gradient; on a CPU, temporaries triple this.
CHUNK_BYTES = {"cuda": 1280 * 2**20, "cpu": 64 * 2**20}
SLICE_LOGITS = {"cuda": 2**24, "cpu": 2**20}  # Distillation takes a chunk in slices of this size.

# (which of the N tokens, their log-probs, their entropies) -> their summed loss
ChunkLoss = Callable[[slice, torch.Tensor, torch.Tensor], torch.Tensor]


class HeadScores(NamedTuple):
    logprob: torch.Tensor  # [N]
    entropy: torch.Tensor  # [N]


class HeadLoss(NamedTuple):
    loss: torch.Tensor
    logprob: torch.Tensor  # [N], like the entropy without a gradient
    entropy: torch.Tensor


@dataclass(frozen=True)
class Head:
    softmax: Softmax
    chunk_bytes: int | None = None

    def scores(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, targets: torch.Tensor
    ) -> HeadScores:
        """Returns scores that any loss can differentiate. The backward pass recomputes the logits."""
        return HeadScores(*_Scores.apply(hidden, weight, bias, targets, self))

    def loss(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        chunk_loss: ChunkLoss,
        *,
        trains_entropy: bool,
    ) -> HeadLoss:
        """Evaluates a loss that sums over tokens. Taking gradients while the logits exist saves a matmul."""
        return HeadLoss(*_Loss.apply(hidden, weight, bias, targets, chunk_loss, trains_entropy, self))

    def logits(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yields chunks of even size, which all reuse one buffer."""
        tokens, row_bytes = len(hidden), self.softmax.widest(len(weight)) * weight.itemsize
        most = max(1, (self.chunk_bytes or CHUNK_BYTES[hidden.device.type]) // row_bytes)
        size = math.ceil(tokens / math.ceil(tokens / most)) if tokens else 1
        size = min(most, math.ceil(size / 256) * 256)  # whole tiles for the matrix product
        buffer = hidden.new_empty(min(size, tokens), len(weight))
        for start in range(0, tokens, size):
            part = slice(start, min(start + size, tokens))
            logits = buffer[: part.stop - start]
            if bias is None:
                yield part, torch.mm(hidden[part], weight.T, out=logits)
            else:
                yield part, torch.addmm(bias, hidden[part], weight.T, out=logits)


class Gradients:
    """Turns chunks of the logits' gradient into those of hidden, weight and bias. Sums are in float32."""

    def __init__(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, trains_weight: bool
    ) -> None:
        self._hidden, self._weight = hidden, weight
        self.d_hidden = torch.empty_like(hidden)
        # The first chunk overwrites, which spares a pass of zeros.
        allocate = torch.empty_like if len(hidden) else torch.zeros_like
        self.d_weight = allocate(weight, dtype=torch.float32) if trains_weight else None
        self.d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)

    def add(self, part: slice, d_logits: torch.Tensor, factor: torch.Tensor | None = None) -> None:
        """The gradient is `factor[:, None] * d_logits`; the factor goes on the products' small sides."""
        hidden = self._hidden[part]
        torch.mm(d_logits, self._weight, out=self.d_hidden[part])
        if factor is not None:
            self.d_hidden[part] *= factor[:, None]
            hidden = torch.mul(hidden, factor[:, None], out=torch.empty_like(hidden))
        if self.d_weight is not None:
            _accumulate(self.d_weight, d_logits.T, hidden, keep=part.start > 0)
        if self.d_bias is not None:
            row_weights = hidden.new_ones(len(hidden)) if factor is None else factor.to(hidden.dtype)
            _accumulate(self.d_bias[None], row_weights[None], d_logits, keep=True)

    def result(self, scale: torch.Tensor | float = 1.0) -> tuple[torch.Tensor | None, ...]:
        def finish(total: torch.Tensor) -> torch.Tensor:
            dtype = self._weight.dtype
            return torch.mul(
                total, scale, out=total if total.dtype == dtype else torch.empty_like(total, dtype=dtype)
            )

        return tuple(None if d is None else finish(d) for d in (self.d_hidden, self.d_weight, self.d_bias))


def _accumulate(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, keep: bool) -> None:
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, torch.float32, beta=int(keep), out=total)
    else:
        total.addmm_(left.float(), right.float(), beta=int(keep))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        chunk_loss: ChunkLoss,
        trains_entropy: bool,
        head: Head,
    ) -> tuple[torch.Tensor, ...]:
        ctx.gradients = Gradients(hidden, weight, bias, ctx.needs_input_grad[1])
        total = hidden.new_zeros((), dtype=torch.float32)
        logprobs, entropies = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for part, logits in head.logits(hidden, weight, bias):
            # The entropy's gradient depends on the entropy itself, so it takes a second pass.
            if trains_entropy:
                statistics, factor = head.softmax.statistics(logits, targets[part]), None
            else:
                statistics, factor = head.softmax.direction_(logits, targets[part])
            with torch.enable_grad():
                scores = [score.detach().requires_grad_() for score in statistics[:2]]
                loss = chunk_loss(part, *scores)
                d_logprob, d_entropy = torch.autograd.grad(loss, scores, allow_unused=True)
            if d_logprob is None:
                d_logprob = torch.zeros_like(statistics.logprob)
            if factor is None:
                head.softmax.gradient_(logits, targets[part], statistics, d_logprob, d_logprob, d_entropy)
            elif d_entropy is not None:
                raise ValueError("this loss depends on the entropy, so it must declare `trains_entropy`")
            ctx.gradients.add(part, logits, None if factor is None else factor * d_logprob)
            total += loss.detach()
            logprobs[part], entropies[part] = statistics[:2]
        ctx.mark_non_differentiable(logprobs, entropies)
        return total, logprobs, entropies

    @staticmethod
    def backward(ctx: Any, d_loss: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *gradients.result(d_loss), None, None, None, None


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        head: Head,
    ) -> tuple[torch.Tensor, ...]:
        statistics = Statistics(*(hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3)))
        for part, logits in head.logits(hidden, weight, bias):
            for whole, chunk in zip(statistics, head.softmax.statistics(logits, targets[part]), strict=True):
                whole[part] = chunk
        ctx.head = head
        ctx.save_for_backward(hidden, weight, bias, targets, *statistics)
        ctx.set_materialize_grads(False)
        return statistics.logprob, statistics.entropy

    @staticmethod
    def backward(ctx: Any, *gradients_out: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, *statistics = ctx.saved_tensors
        d_logprob, d_entropy = gradients_out
        softmax, gradients = ctx.head.softmax, Gradients(hidden, weight, bias, ctx.needs_input_grad[1])
        if d_logprob is None:
            d_logprob = torch.zeros_like(statistics[0])
        for part, logits in ctx.head.logits(hidden, weight, bias):
            chunk = Statistics(*(whole[part] for whole in statistics))
            d_chunk_entropy = None if d_entropy is None else d_entropy[part]
            softmax.gradient_(logits, targets[part], chunk, d_logprob[part], d_logprob[part], d_chunk_entropy)
            gradients.add(part, logits)
        return *gradients.result(), None, None
