"""These collectives let tensor- and context-parallel ranks share one row.

Between layers, each rank holds a run of the row's tokens (sequence parallelism). Tensor-parallel ranks
all-gather their runs before a layer's matrices, and reduce-scatter the result. Context-parallel ranks trade
tokens for heads around attention, as in Ulysses, so the work is even whatever the row's trees are.
"""

import torch
from torch.distributed import _functional_collectives as collectives

from paceline.workers.engine.parallel.mesh import Mesh


class RowSplit:
    """Tokens lie on axis 1, after a batch axis of 1. Every method is the identity on one rank."""

    def __init__(self, mesh: Mesh) -> None:
        self.tensor, self.context = mesh.tensor.size, mesh.context.size
        self._context_rank = mesh.context.rank
        # torch.compile can trace process groups, but not meshes.
        self._tensor_group = mesh.tensor.group if self.tensor > 1 else None
        self._context_group = mesh.context.group if self.context > 1 else None

    def local_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """Maps [L] to [1, L / context]."""
        return ids.view(self.context, 1, -1)[self._context_rank]

    def gather(self, hidden: torch.Tensor) -> torch.Tensor:
        return _gather(hidden, self._tensor_group)

    def gather_row(self, hidden: torch.Tensor) -> torch.Tensor:
        return _gather(self.gather(hidden), self._context_group)

    def reduce_scatter(self, partial: torch.Tensor) -> torch.Tensor:
        if self._tensor_group is None:
            return partial
        summed = collectives.reduce_scatter_tensor_autograd(partial[0], "sum", 0, self._tensor_group)
        return _waited(summed)[None]

    def scatter_heads(self, qkv: torch.Tensor, heads: int) -> torch.Tensor:
        """Maps [1, L / context, query, key and value heads, dim] to [1, L, this rank's part of each, dim]."""
        if self._context_group is None:
            return qkv
        kv_heads = (qkv.shape[2] - heads) // 2
        q, k, v = qkv[0].split([heads, kv_heads, kv_heads], 1)
        if kv_heads < self.context:  # Several ranks then need the same one.
            k, v = (x.repeat_interleave(self.context // kv_heads, 1) for x in (k, v))
        chunks = torch.cat([x.unflatten(1, (self.context, -1)).transpose(0, 1) for x in (q, k, v)], 2)
        return _all_to_all(chunks, self._context_group).flatten(0, 1)[None]

    def gather_heads(self, out: torch.Tensor) -> torch.Tensor:
        """Maps [1, L, heads / context, dim] to [1, L / context, heads, dim]."""
        if self._context_group is None:
            return out
        chunks = _all_to_all(out[0].unflatten(0, (self.context, -1)), self._context_group)
        return chunks.transpose(0, 1).flatten(1, 2)[None]


def _all_to_all(chunks: torch.Tensor, group: torch.distributed.ProcessGroup) -> torch.Tensor:
    return _waited(collectives.all_to_all_single_autograd(chunks.contiguous(), None, None, group))


def _gather(hidden: torch.Tensor, group: torch.distributed.ProcessGroup | None) -> torch.Tensor:
    if group is None:
        return hidden
    return _waited(collectives.all_gather_tensor_autograd(hidden[0].contiguous(), 0, group))[None]


class _Waited(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, tensor: collectives.AsyncCollectiveTensor) -> torch.Tensor:
        return tensor.trigger_wait().detach()

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.contiguous()


def _waited(tensor: torch.Tensor) -> torch.Tensor:
    """Unwraps the result of an uncompiled collective, which Triton's kernels could not read."""
    is_wrapped = not torch.compiler.is_compiling() and isinstance(tensor, collectives.AsyncCollectiveTensor)
    return _Waited.apply(tensor) if is_wrapped else tensor
