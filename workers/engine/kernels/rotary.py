"""One operator norms and rotates the queries and keys of a fused QKV projection, and then attends.

Importing this registers `paceline::rotary_attention`. As one operator, it writes all three gradients into
one tensor, which the projections' backward pass then reads without a copy.
Shapes: qkv [1, L, HEADS + 2 * KV_HEADS, 2 * HALF]; norms' weights [2 * HALF]; rotations [1, L, 2, HALF].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Array  # a pointer, a block or a scalar

from paceline.workers.engine.kernels.attention_ops import Pattern, attend, attend_backward, empty_outputs
from paceline.workers.engine.kernels.custom_ops import launch, operator

TOKENS = 16  # per program, which visits all of their query heads or all of their key heads


@triton.jit
def _halves(Cells: Array, exists: Array, HALF: tl.constexpr) -> Array:
    first, second = tl.load(Cells, mask=exists, other=0.0), tl.load(Cells + HALF, mask=exists, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def _norm_and_rotate_kernel(
    QKV: Array,
    QWeight: Array,
    KWeight: Array,
    Rotations: Array,
    Result: Array,
    dWeights: Array,
    length: Array,
    BACKWARD: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Forward, `Result` gets the output. Backward, its gradient of the output becomes that of the input,
    and `dWeights` gets partial sums. Without weights there is no norm."""
    is_key = tl.program_id(1)
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    exists = (tokens < length) & (columns < HALF)
    cos, sin = _halves(Rotations + tokens * (2 * HALF) + columns, exists, HALF)
    if QWeight is not None:
        w1, w2 = _halves((KWeight if is_key else QWeight) + columns, columns < HALF, HALF)
    d_w1, d_w2 = tl.zeros(cos.shape, tl.float32), tl.zeros(cos.shape, tl.float32)
    for head in range(is_key * HEADS, HEADS + is_key * KV_HEADS):
        cells = (tokens * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + columns
        x1, x2 = _halves((Result if BACKWARD else QKV) + cells, exists, HALF)
        if BACKWARD:
            if QWeight is not None:
                n1, n2 = _halves(QKV + cells, exists, HALF)
            x1, x2 = x1 * cos + x2 * sin, x2 * cos - x1 * sin
            if QWeight is not None:
                scale = tl.rsqrt(tl.sum(n1 * n1 + n2 * n2, 1) / (2 * HALF) + EPS)[:, None]
                n1, n2 = n1 * scale, n2 * scale
                d_w1, d_w2 = d_w1 + x1 * n1, d_w2 + x2 * n2
                along = tl.sum(x1 * w1 * n1 + x2 * w2 * n2, 1)[:, None] / (2 * HALF)
                x1, x2 = (x1 * w1 - n1 * along) * scale, (x2 * w2 - n2 * along) * scale
        else:
            if QWeight is not None:
                scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + EPS)[:, None]
                x1, x2 = x1 * scale * w1, x2 * scale * w2
            x1, x2 = x1 * cos - x2 * sin, x2 * cos + x1 * sin
        tl.store(Result + cells, x1, mask=exists)
        tl.store(Result + cells + HALF, x2, mask=exists)
    if dWeights is not None:
        partial = dWeights + (tl.program_id(0) * 2 + is_key) * (2 * HALF) + columns
        tl.store(partial, tl.sum(d_w1, 0)[None, :], mask=columns < HALF)
        tl.store(partial + HALF, tl.sum(d_w2, 0)[None, :], mask=columns < HALF)


def _programs(length: int) -> int:
    return length // TOKENS + 2  # Never 1, which torch.compile would treat as a new case.


def _norm_and_rotate(tensors: tuple, heads: int, eps: float, *, backward: bool) -> None:
    _, length, count, dim = tensors[0].shape
    shape = {"HEADS": heads, "KV_HEADS": (count - heads) // 2, "HALF": dim // 2, "TOKENS": TOKENS}
    grid = (_programs(length), 2)
    launch(_norm_and_rotate_kernel, grid, tensors, length, BACKWARD=backward, EPS=eps, **shape)


def _split(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    kv_heads = (qkv.shape[2] - heads) // 2
    return qkv.split_with_sizes([heads, kv_heads, kv_heads], 2)


def _rotated(qkv: Tensor, *operands: Tensor | None, heads: int, eps: float) -> tuple[Tensor, ...]:
    rotated = torch.empty_like(qkv)  # The values' part stays unused, so that all three have one stride.
    _norm_and_rotate((qkv, *operands, rotated, None), heads, eps, backward=False)
    return *_split(rotated, heads)[:2], _split(qkv, heads)[2]


@operator(lambda qkv, *others: empty_outputs(qkv[:, :, : others[5]]))
def rotary_attention(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    rotations: Tensor,
    table: Tensor,
    positions: Tensor,
    heads: int,
    eps: float,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    q, k, v = _rotated(qkv.contiguous(), q_weight, k_weight, rotations.contiguous(), heads=heads, eps=eps)
    return attend(q, k, v, Pattern(table, positions, scale, window))


def _empty_gradients(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocates the gradient of qkv, and each program's partial sums for the two norms' weights."""
    partial_sums = qkv.new_empty((_programs(qkv.shape[1]), 2, qkv.shape[3]), dtype=torch.float32)
    return qkv.new_empty(qkv.shape), partial_sums


@operator(_empty_gradients)
def rotary_attention_backward(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    rotations: Tensor,
    table: Tensor,
    positions: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    heads: int,
    eps: float,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    operands = (qkv.contiguous(), q_weight, k_weight, rotations.contiguous())
    d_qkv, partial_sums = _empty_gradients(qkv)
    rotated = _rotated(*operands, heads=heads, eps=eps)
    attend_backward(rotated, _split(d_qkv, heads), Pattern(table, positions, scale, window), out, lse, d_out)
    _norm_and_rotate((*operands, d_qkv, partial_sums), heads, eps, backward=True)
    return d_qkv, partial_sums


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.settings = inputs[6:]
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple:
    saved = ctx.saved_tensors
    d_qkv, partial_sums = rotary_attention_backward(*saved, d_out, *ctx.settings)
    d_weights = [
        None if saved[1] is None else partial.sum(0).to(saved[1].dtype) for partial in partial_sums.unbind(1)
    ]
    return d_qkv, *d_weights, *[None] * 7


torch.library.register_autograd(rotary_attention, _backward, setup_context=_setup_context)
