"""torch.compile per block: one graph serves every layer and every row length."""

import torch

from workers.engine.attention import Layout

_INDUCTOR_OPTIONS = {
    # This fusion guards on the row's length, which would recompile as lengths change.
    "triton.mix_order_reduction": False,
}


def compile_block(block: torch.nn.Module, usual_length: int) -> None:
    compiled = torch.compile(block.forward, options=dict(_INDUCTOR_OPTIONS))

    def forward(hidden: torch.Tensor, layout: Layout, rotations: torch.Tensor) -> torch.Tensor:
        # Marked here, below FSDP, whose hooks hand on new tensors. The hint has kernels tuned for full
        # rows, whichever row comes first.
        if isinstance(layout, torch.Tensor):
            torch._dynamo.mark_dynamic(layout, 1, hint_override=usual_length)
            torch._dynamo.mark_dynamic(hidden, 1, hint_override=usual_length)
            torch._dynamo.mark_dynamic(rotations, 1, hint_override=usual_length)
        return compiled(hidden, layout, rotations)

    block.forward = forward
