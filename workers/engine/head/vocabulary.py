"""Distillation needs whole distributions. Each tensor-parallel rank holds [N, its columns] of them."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist

from paceline.workers.engine.parallel.mesh import Axis

_ABSENT = -1e9  # a log-prob; minus infinity would give gradients of NaN


@dataclass(frozen=True)
class Vocabulary:
    """Every rank gets each result, so a gradient that flows back from all of them counts `ranks` times."""

    ids: range  # this rank's
    ranks: Axis

    @classmethod
    def of(cls, size: int, used: int, ranks: Axis) -> Self:
        """Covers the first `used` ids of a head with `size` rows."""
        width = math.ceil(size / ranks.size)
        return cls(range(used)[ranks.rank * width : (ranks.rank + 1) * width], ranks)

    def log_softmax(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs[:, : len(self.ids)]
        if self.ranks.size == 1:
            return inputs.log_softmax(1)
        return inputs - self.logsumexp(inputs)[:, None]

    def logsumexp(self, values: torch.Tensor) -> torch.Tensor:
        own = values.logsumexp(1)
        if self.ranks.size == 1:
            return own
        largest = own.detach().clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.ranks.group)
        return largest + self._all_reduce((own - largest).exp()).log()

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return self._all_reduce(values.sum(1))

    def top_ids(self, logprobs: torch.Tensor, count: int) -> torch.Tensor:
        values, columns = logprobs.topk(min(count, len(self.ids)))
        if self.ranks.size == 1:
            return columns
        values = torch.nn.functional.pad(values, (0, count - values.shape[1]), value=-math.inf)
        ids = torch.nn.functional.pad(columns + self.ids.start, (0, count - columns.shape[1]))
        return self._all_gather(ids).gather(1, self._all_gather(values).topk(count).indices)

    def top_k_and_rest(self, logprobs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Returns [N, k + 1]: the log-probs of `ids` [N, k], then that of all other tokens together."""
        columns = ids - self.ids.start
        is_local = (columns >= 0) & (columns < len(self.ids))
        if not self.ids:  # This rank holds nothing but padding.
            logprobs = torch.nn.functional.pad(logprobs, (0, 1), value=_ABSENT)
        columns = columns.clamp(0, logprobs.shape[1] - 1)
        picked = self._all_reduce(logprobs.gather(1, columns) * is_local)
        # The rest is summed directly: 1 minus the picked ones is mere rounding where they hold nearly all.
        others = logprobs.scatter_add(1, columns, is_local * _ABSENT)
        return torch.cat([picked, self.logsumexp(others)[:, None]], 1)

    def _all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.ranks.size == 1 else _AllReduce.apply(values, self.ranks.group)

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(own) for _ in range(self.ranks.size)]
        dist.all_gather(parts, own.contiguous(), self.ranks.group)
        return torch.cat(parts, 1)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
