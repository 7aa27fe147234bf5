"""RMS norm and rotation of queries and keys, in Triton. Importing this registers `paceline::norm_and_rotate`.

Shapes: heads [1, L, HEADS, 2 * HALF]; weight [2 * HALF]; rotations [1, L, 2, HALF].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Array  # a pointer, a block or a scalar

from workers.engine.custom_ops import operator

TOKENS = 16  # per program, which visits all of their heads


@triton.jit
def _halves(Cells: Array, exists: Array, HALF: tl.constexpr) -> Array:
    first, second = tl.load(Cells, mask=exists, other=0.0), tl.load(Cells + HALF, mask=exists, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def _norm_and_rotate_kernel(
    Heads: Array,
    Weight: Array,
    Rotations: Array,
    Result: Array,
    dOut: Array,
    dWeights: Array,
    length: Array,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """`Result` gets the output. With `dOut` it gets the input's gradient, and `dWeights` a partial sum."""
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    exists = (tokens < length) & (columns < HALF)
    w1, w2 = _halves(Weight + columns, columns < HALF, HALF)
    cos, sin = _halves(Rotations + tokens * (2 * HALF) + columns, exists, HALF)
    d_w1, d_w2 = tl.zeros(cos.shape, tl.float32), tl.zeros(cos.shape, tl.float32)
    for head in range(HEADS):
        cells = (tokens * HEADS + head) * (2 * HALF) + columns
        x1, x2 = _halves(Heads + cells, exists, HALF)
        if dOut is not None:
            g1, g2 = _halves(dOut + cells, exists, HALF)
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + EPS)[:, None]
        n1, n2 = x1 * scale, x2 * scale
        if dOut is None:
            first, second = n1 * w1 * cos - n2 * w2 * sin, n2 * w2 * cos + n1 * w1 * sin
        else:
            g1, g2 = g1 * cos + g2 * sin, g2 * cos - g1 * sin
            d_w1, d_w2 = d_w1 + g1 * n1, d_w2 + g2 * n2
            along = tl.sum(g1 * w1 * n1 + g2 * w2 * n2, 1)[:, None] / (2 * HALF)
            first, second = (g1 * w1 - n1 * along) * scale, (g2 * w2 - n2 * along) * scale
        tl.store(Result + cells, first, mask=exists)
        tl.store(Result + cells + HALF, second, mask=exists)
    if dOut is not None:
        share = dWeights + tl.program_id(0) * (2 * HALF) + columns
        tl.store(share, tl.sum(d_w1, 0)[None, :], mask=columns < HALF)
        tl.store(share + HALF, tl.sum(d_w2, 0)[None, :], mask=columns < HALF)


def _run(heads: Tensor, weight: Tensor, rotations: Tensor, eps: float, *backward: Tensor | None) -> Tensor:
    _, length, count, dim = heads.shape
    result = heads.new_empty(heads.shape)
    _norm_and_rotate_kernel[(triton.cdiv(length, TOKENS),)](
        heads.contiguous(),
        weight,
        rotations.contiguous(),
        result,
        *backward,
        length,
        eps,
        count,
        dim // 2,
        TOKENS,
    )
    return result


def _empty_gradients(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), q.new_empty((2, q.shape[3]), dtype=torch.float32)


@operator(lambda q, k, *_: (q.new_empty(q.shape), k.new_empty(k.shape)))
def norm_and_rotate(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, rotations: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    return _run(q, q_weight, rotations, eps, None, None), _run(k, k_weight, rotations, eps, None, None)


@operator(_empty_gradients)
def norm_and_rotate_backward(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    rotations: Tensor,
    eps: float,
    d_q: Tensor,
    d_k: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    shares = q.new_empty((2, triton.cdiv(q.shape[1], TOKENS), q.shape[3]), dtype=torch.float32)
    d_q = _run(q, q_weight, rotations, eps, d_q.contiguous(), shares[0])
    d_k = _run(k, k_weight, rotations, eps, d_k.contiguous(), shares[1])
    return d_q, d_k, shares.sum(1)


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple:
    inputs = ctx.saved_tensors
    d_q, d_k, d_weights = norm_and_rotate_backward(*inputs, ctx.eps, d_q, d_k)
    return d_q, d_k, *(share.to(inputs[2].dtype, copy=True) for share in d_weights), None, None


torch.library.register_autograd(norm_and_rotate, _backward, setup_context=_remember)
