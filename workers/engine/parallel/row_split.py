"""The collectives that let tensor- and context-parallel ranks share one row.

Between layers, each rank holds a run of the row's tokens. Tensor-parallel ranks gather their runs before a
layer's matrices, and sum and split the result. Context-parallel ranks trade tokens for heads around
attention, so each attends over the whole row, and the work is even whatever the row's trees are.
"""

import torch
from torch.distributed import _functional_collectives as collectives

from paceline.workers.engine.parallel.mesh import Mesh


class RowSplit:
    """Tokens lie on axis 1, after a batch axis of 1. Every method is the identity on one rank."""

    def __init__(self, mesh: Mesh) -> None:
        self.tensor, self.context = mesh.tensor.size, mesh.context.size
        self._context_rank = mesh.context.rank
        # Groups, not meshes: torch.compile knows these.
        self._tensor_group = mesh.tensor.group if self.tensor > 1 else None
        self._context_group = mesh.context.group if self.context > 1 else None

    def own_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """[L] -> [1, L / context]"""
        return ids.view(self.context, 1, -1)[self._context_rank]

    def gather(self, hidden: torch.Tensor) -> torch.Tensor:
        return _gather(hidden, self._tensor_group)

    def gather_row(self, hidden: torch.Tensor) -> torch.Tensor:
        return _gather(self.gather(hidden), self._context_group)

    def sum_and_split(self, partial: torch.Tensor) -> torch.Tensor:
        if self._tensor_group is None:
            return partial
        summed = collectives.reduce_scatter_tensor_autograd(partial[0], "sum", 0, self._tensor_group)
        return _arrived(summed)[None]

    def tokens_for_heads(self, qkv: torch.Tensor, heads: int) -> torch.Tensor:
        """[1, L / context, query, key and value heads, dim] -> [1, L, this rank's share of each, dim]"""
        if self._context_group is None:
            return qkv
        kv_heads = (qkv.shape[2] - heads) // 2
        q, k, v = qkv[0].split([heads, kv_heads, kv_heads], 1)
        if kv_heads < self.context:  # Several ranks then need the same one.
            k, v = (x.repeat_interleave(self.context // kv_heads, 1) for x in (k, v))
        shares = torch.cat([x.unflatten(1, (self.context, -1)).transpose(0, 1) for x in (q, k, v)], 2)
        return _trade(shares, self._context_group).flatten(0, 1)[None]

    def heads_for_tokens(self, out: torch.Tensor) -> torch.Tensor:
        """[1, L, heads / context, dim] -> [1, L / context, heads, dim]"""
        if self._context_group is None:
            return out
        shares = _trade(out[0].unflatten(0, (self.context, -1)), self._context_group)
        return shares.transpose(0, 1).flatten(1, 2)[None]


def _trade(shares: torch.Tensor, group: torch.distributed.ProcessGroup) -> torch.Tensor:
    return _arrived(collectives.all_to_all_single_autograd(shares.contiguous(), None, None, group))


def _gather(hidden: torch.Tensor, group: torch.distributed.ProcessGroup | None) -> torch.Tensor:
    if group is None:
        return hidden
    return _arrived(collectives.all_gather_tensor_autograd(hidden[0].contiguous(), 0, group))[None]


class _Arrived(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: collectives.AsyncCollectiveTensor) -> torch.Tensor:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.contiguous()


def _arrived(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor. Uncompiled, a collective returns a wrapper that Triton's kernels cannot read."""
    is_wrapped = not torch.compiler.is_compiling() and isinstance(tensor, collectives.AsyncCollectiveTensor)
    return _Arrived.apply(tensor) if is_wrapped else tensor
