"""torch.compile per block: one graph serves every layer and every row length."""

from collections.abc import Callable
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from workers.engine.attention import Layout

_INDUCTOR_OPTIONS = {
    # This fusion guards on the row's length, which would recompile as lengths change.
    "triton.mix_order_reduction": False,
    "size_asserts": False,  # fifty calls a layer, on a host that barely keeps ahead of the GPU
}


def compile_block(block: torch.nn.Module, usual_length: int, *, triton: bool) -> None:
    """Plain PyTorch attention breaks the graph in two, and compiles once more at the second length."""
    compiled = torch.compile(
        _recomputing(block.forward) if triton else block.forward, options=dict(_INDUCTOR_OPTIONS)
    )

    def forward(hidden: torch.Tensor, layout: Layout, rotations: torch.Tensor) -> torch.Tensor:
        # Marked here, below FSDP, whose hooks hand on new tensors. The hint has kernels tuned for full
        # rows, whichever row comes first.
        if triton:
            for tensor, axis in ((hidden, 1), (rotations, 1), (layout.trees, 1), (layout.positions, 0)):
                torch._dynamo.mark_dynamic(tensor, axis, hint_override=usual_length)
        return compiled(hidden, layout, rotations)

    block.forward = forward


def _recomputing(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Keep only what is costly to make again: a third less memory per token, for 2% more time."""
    costly = [
        torch.ops.aten.mm.default,
        torch.ops.aten.addmm.default,
        torch.ops.paceline.rotary_attention.default,
    ]
    policy = partial(create_selective_checkpoint_contexts, costly)
    return lambda *inputs: checkpoint(forward, *inputs, use_reentrant=False, context_fn=policy)
