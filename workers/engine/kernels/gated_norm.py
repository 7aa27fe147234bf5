"""These kernels fuse the norm that ends a layer of linear attention with the SiLU of its gate.

transformers' norm keeps four float32 copies for the backward pass. This one keeps only its inputs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

ROWS = tl.constexpr(32)  # of one program


@triton.jit
def _tile(rows: Array, D: tl.constexpr, BLOCK: tl.constexpr) -> Array:
    own = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return own * D + columns, columns, (own < rows) & (columns < D)


@triton.jit
def _read(
    X: Array, Gate: Array, Weight: Array, rows: Array, EPS: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr
) -> Array:
    cells, columns, exists = _tile(rows, D, BLOCK)
    x = tl.load(X + cells, exists, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + EPS)
    gate = tl.load(Gate + cells, exists, 0.0).to(tl.float32)
    return x * scale, scale, gate, tl.load(Weight + columns, columns < D, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_kernel(
    X: Array,
    Gate: Array,
    Weight: Array,
    Out: Array,
    rows: Array,
    EPS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cells, _, exists = _tile(rows, D, BLOCK)
    unit, _, gate, weight = _read(X, Gate, Weight, rows, EPS, D, BLOCK)
    tl.store(Out + cells, unit * weight * gate * tl.sigmoid(gate), exists)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm_gradient_kernel(
    X: Array,
    Gate: Array,
    Weight: Array,
    DOut: Array,
    DX: Array,
    DGate: Array,
    DWeight: Array,  # [programs, D]: atomic adds would sum in any order
    rows: Array,
    EPS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cells, columns, exists = _tile(rows, D, BLOCK)
    unit, scale, gate, weight = _read(X, Gate, Weight, rows, EPS, D, BLOCK)
    d_out, opening = tl.load(DOut + cells, exists, 0.0).to(tl.float32), tl.sigmoid(gate)
    tl.store(DGate + cells, d_out * unit * weight * opening * (1 + gate * (1 - opening)), exists)
    d_norm = d_out * gate * opening
    tl.store(DWeight + tl.program_id(0) * D + columns, tl.sum(d_norm * unit, 0, keep_dims=True), columns < D)
    d_unit = d_norm * weight
    tl.store(DX + cells, scale * (d_unit - unit * tl.sum(d_unit * unit, 1, keep_dims=True) / D), exists)


def _programs(x: torch.Tensor) -> int:
    return triton.cdiv(len(x), ROWS.value)


def _run(kernel: Any, eps: float, x: torch.Tensor, *others: torch.Tensor) -> None:
    kernel[(_programs(x),)](
        x, *others, len(x), eps, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8
    )


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> torch.Tensor:
        ctx.save_for_backward(x, gate, weight)
        ctx.eps = eps
        _run(_gated_norm_kernel, eps, x, gate, weight, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, None]:
        x, gate, weight = ctx.saved_tensors
        d_x, d_gate = torch.empty_like(x), torch.empty_like(gate)
        parts = x.new_empty((_programs(x), len(weight)), dtype=torch.float32)
        _run(_gated_norm_gradient_kernel, ctx.eps, x, gate, weight, d_out.contiguous(), d_x, d_gate, parts)
        return d_x, d_gate, parts.sum(0).to(weight.dtype), None


def gated_norm(norm: Any, x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """Replaces the `forward` of transformers' norm. `x` and `gate` are [heads of all tokens, D]."""
    return _GatedNorm.apply(x.contiguous(), gate.contiguous(), norm.weight, norm.variance_epsilon)
