"""This kernel adds a bfloat16 gradient to its float32 sum, as torch does not vectorise mixed types."""

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

from paceline.workers.engine.kernels.custom_ops import launch

BLOCK = 2048


@triton.jit(do_not_specialize=["blocks"])
def _add_kernel(Total: Array, Term: Array, blocks: Array, BLOCK: tl.constexpr) -> None:
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Total + cells, tl.load(Total + cells) + tl.load(Term + cells).to(tl.float32))


def add_(total: torch.Tensor, term: torch.Tensor) -> None:
    blocks, rest = divmod(total.numel(), BLOCK)
    if rest or not (total.is_contiguous() and term.is_contiguous()):
        total.add_(term)
    else:
        launch(_add_kernel, (blocks, 1), (total, term), blocks, BLOCK=BLOCK)
