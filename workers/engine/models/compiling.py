"""Blocks are checkpointed and compiled one by one, and one graph serves every layer and row length."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from paceline.protocol.config.engines import Checkpointing
from paceline.protocol.messages import EngineSetup
from paceline.workers.engine.models.attention import AttentionLayout

_INDUCTOR_OPTIONS = {
    # This fusion guards on the row's length, which would recompile as lengths change.
    "triton.mix_order_reduction": False,
    "size_asserts": False,  # fifty calls a layer, on a host that barely keeps ahead of the GPU
}


def compiled(forward: Callable[..., torch.Tensor], setup: EngineSetup) -> Callable[..., torch.Tensor]:
    """Plain PyTorch attention breaks the graph in two, and compiles once more at the second length."""
    graph = torch.compile(forward, options=dict(_INDUCTOR_OPTIONS))

    def run(hidden: torch.Tensor, layout: AttentionLayout, rotations: torch.Tensor) -> torch.Tensor:
        # FSDP hands on new tensors, so they are marked below it. The hint has kernels tuned for full
        # rows, whichever row comes first.
        if setup.kernels == "triton":
            local_tokens = setup.token_budget // (setup.parallel.tensor * setup.parallel.context)
            torch._dynamo.mark_dynamic(hidden, 1, hint_override=local_tokens)
            for tensor, axis in ((rotations, 1), (layout.trees, 1), (layout.positions, 0)):
                torch._dynamo.mark_dynamic(tensor, axis, hint_override=setup.token_budget)
            torch._dynamo.mark_dynamic(layout.trees, 0)  # A row of deep trees has one more table.
        return graph(hidden, layout, rotations)

    return run


def checkpointed(
    forward: Callable[..., Any], mode: Checkpointing, setup: EngineSetup, *, in_graph: bool = False
) -> Callable[..., Any]:
    """`selective` keeps what is costly to recompute. In a graph, it saves a third of the memory for 2% more
    time.
    """
    if mode == "none":
        return forward
    policy: dict[str, Any] = {}
    if mode == "selective":
        costly = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        if setup.kernels == "triton":
            costly += [torch.ops.paceline.rotary_attention.default, torch.ops.paceline.tree_attention.default]
        if in_graph:  # where a sum over ranks is then kept in place of its larger terms
            costly.append(torch.ops._c10d_functional.reduce_scatter_tensor.default)
        policy["context_fn"] = partial(create_selective_checkpoint_contexts, costly)
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **policy, **kwargs)
