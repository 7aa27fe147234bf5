"""The head applies this softmax to one chunk of logits. `kernels/softmax.py` does the same in Triton.

Shapes: logits [N, V], straight from the matrix product; all else [N], in float32.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

_NEVER = -1e9  # This logit has no probability. Minus infinity would make the entropy NaN.


class Statistics(NamedTuple):
    logprob: torch.Tensor  # of the target
    entropy: torch.Tensor
    log_normalizer: torch.Tensor


@dataclass(frozen=True)
class Softmax:
    """Computes the softmax of `cap * tanh(logits * logit_scale / cap) / temperature`. The cap is optional."""

    temperature: float = 1.0
    logit_scale: float = 1.0
    soft_cap: float | None = None

    def widest(self, columns: int) -> int:
        """Returns the most logits per token on any rank, where this rank has `columns`."""
        return columns

    def transform(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Returns the softmax's input, and its derivative in `logits`."""
        derivative = self.logit_scale / self.temperature
        if self.soft_cap is None:
            return logits.float() * derivative, derivative
        squashed = torch.tanh(logits.float() * (self.logit_scale / self.soft_cap))
        return squashed * (self.soft_cap / self.temperature), derivative * (1 - squashed**2)

    def statistics(self, logits: torch.Tensor, targets: torch.Tensor) -> Statistics:
        inputs, _ = self.transform(logits)
        logprobs = inputs.log_softmax(1)
        logprob = logprobs.gather(1, targets[:, None])[:, 0]
        entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs)
        return Statistics(logprob, entropy, inputs.gather(1, targets[:, None])[:, 0] - logprob)

    def direction_(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[Statistics, torch.Tensor]:
        """Also returns a factor per row. Times the overwritten row, it gives the log-prob's gradient."""
        statistics = self.statistics(logits, targets)
        ones = torch.ones_like(statistics.logprob)
        self.gradient_(logits, targets, statistics, ones, ones, None)
        return statistics, ones

    def gradient_(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        statistics: Statistics,
        d_logprob: torch.Tensor,
        d_all_logprobs: torch.Tensor,
        d_entropy: torch.Tensor | None,
    ) -> None:
        """Overwrite `logits` with their gradient.

        `d_all_logprobs` is `d_logprob`, but is not zeroed where the target's column lies on another rank.
        """
        inputs, derivative = self.transform(logits)
        logprobs = inputs.sub_(statistics.log_normalizer[:, None])
        pull = d_all_logprobs[:, None]
        if d_entropy is not None:
            pull = pull + d_entropy[:, None] * (logprobs + statistics.entropy[:, None])
        gradient = logprobs.exp_().mul_(-pull).scatter_add_(1, targets[:, None], d_logprob[:, None])
        logits.copy_(gradient.mul_(derivative))


@dataclass(frozen=True, kw_only=True)
class SplitSoftmax(Softmax):
    """The vocabulary is sharded over ranks, which exchange only three numbers per token."""

    own: Softmax
    group: dist.ProcessGroup
    width: int  # of each rank's run of ids; the last may be shorter

    @classmethod
    def of(cls, own: Softmax, group: dist.ProcessGroup, vocabulary: int) -> Self:
        width = math.ceil(vocabulary / group.size())
        return cls(own.temperature, own.logit_scale, own.soft_cap, own=own, group=group, width=width)

    def widest(self, columns: int) -> int:
        return self.width  # Ranks must cut their tokens into the same chunks.

    def statistics(self, logits: torch.Tensor, targets: torch.Tensor) -> Statistics:
        columns, is_local = self._columns(logits, targets)
        logprob, entropy, normalizer = self.own.statistics(logits, columns)
        mine = torch.stack([torch.where(is_local, logprob, -torch.inf), entropy, normalizer])
        gathered = mine.new_empty(self.group.size() * 3, len(targets))
        dist.all_gather_into_tensor(gathered, mine, self.group)
        logprobs, entropies, normalizers = gathered.unflatten(0, (-1, 3)).unbind(1)
        log_masses = normalizers.log_softmax(0)  # of the probability, by rank
        entropy = (log_masses.exp() * (entropies - log_masses)).sum(0)
        return Statistics((logprobs + log_masses).amax(0), entropy, normalizers.logsumexp(0))

    def gradient_(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        statistics: Statistics,
        d_logprob: torch.Tensor,
        d_all_logprobs: torch.Tensor,
        d_entropy: torch.Tensor | None,
    ) -> None:
        columns, is_local = self._columns(logits, targets)
        self.own.gradient_(logits, columns, statistics, d_logprob * is_local, d_all_logprobs, d_entropy)

    def _columns(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shifted = targets - self.group.rank() * self.width
        columns = shifted.clamp(0, logits.shape[1] - 1)
        return columns, columns == shifted


@dataclass(frozen=True, kw_only=True)
class TruncatedSoftmax(Softmax):
    """It covers only the ids that each token was drawn from, so the policy is the one that sampled.

    Its `targets` are [N, K], as `columns` makes them.
    """

    whole: Softmax

    @staticmethod
    def columns(targets: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        """Puts each target first, and the rest of its mask after it. -1 stands for no id."""
        return torch.cat([targets[:, None].int(), masks.where(masks != targets[:, None], -1)], 1)

    def widest(self, columns: int) -> int:
        return self.whole.widest(columns)

    def statistics(self, logits: torch.Tensor, targets: torch.Tensor) -> Statistics:
        inputs, _ = self._inputs(logits, targets)
        return Softmax().statistics(inputs, targets.new_zeros(len(targets), dtype=torch.long))

    def gradient_(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        statistics: Statistics,
        d_logprob: torch.Tensor,
        d_all_logprobs: torch.Tensor,
        d_entropy: torch.Tensor | None,
    ) -> None:
        gradient, derivative = self._inputs(logits, targets)
        first = targets.new_zeros(len(targets), dtype=torch.long)
        Softmax().gradient_(gradient, first, statistics, d_logprob, d_all_logprobs, d_entropy)
        columns, is_local = self._local(logits, targets)
        logits.zero_().scatter_add_(1, columns, (gradient * derivative * is_local).to(logits.dtype))

    def _inputs(self, logits: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        columns, is_local = self._local(logits, ids)
        kept = logits.gather(1, columns).float() * is_local
        if isinstance(self.whole, SplitSoftmax):
            dist.all_reduce(kept, group=self.whole.group)
        inputs, derivative = self.whole.transform(kept)
        return inputs.masked_fill_(ids < 0, _NEVER), derivative

    def _local(self, logits: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(self.whole, SplitSoftmax):
            return self.whole._columns(logits, ids.long())
        return ids.long().clamp(min=0), ids >= 0
