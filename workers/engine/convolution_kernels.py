"""Linear attention's short causal convolution and its SiLU, in Triton.

PyTorch's needs the channels first, which costs four transposed copies. flash-linear-attention's tunes itself
anew for each 1,024 tokens of length.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

TOKENS, CHANNELS = tl.constexpr(32), tl.constexpr(128)  # of one program


@triton.jit
def _tile(total: Array, C: tl.constexpr) -> Array:
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    return tokens * C + channels, tokens.to(tl.int32), channels, (tokens < total) & (channels < C)


@triton.jit
def _shifted(X: Array, shift: Array, total: Array, length: Array, C: tl.constexpr) -> Array:
    """Zero past either end of a sequence."""
    cells, tokens, _, exists = _tile(total, C)
    place = tokens % length + shift
    return tl.load(X + cells + shift * C, exists & (place >= 0) & (place < length), 0.0).to(tl.float32)


@triton.jit
def _windowed(
    X: Array, Weight: Array, total: Array, length: Array, C: tl.constexpr, W: tl.constexpr, WAY: tl.constexpr
) -> Array:
    """Over earlier tokens if WAY is -1, and later ones if it is 1."""
    _, _, channels, _ = _tile(total, C)
    out = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for lag in tl.static_range(W):
        weight = tl.load(Weight + channels * W + (W - 1 - lag), channels < C, 0.0).to(tl.float32)
        out += weight * _shifted(X, WAY * lag, total, length, C)
    return out


@triton.jit(do_not_specialize=["total", "length"])
def _convolve_kernel(
    X: Array, Weight: Array, Out: Array, total: Array, length: Array, C: tl.constexpr, W: tl.constexpr
) -> None:
    cells, _, _, exists = _tile(total, C)
    linear = _windowed(X, Weight, total, length, C, W, -1)
    tl.store(Out + cells, linear * tl.sigmoid(linear), exists)


@triton.jit(do_not_specialize=["total", "length"])
def _convolve_weight_gradient_kernel(
    X: Array,
    Weight: Array,
    DOut: Array,
    DLinear: Array,
    DWeight: Array,  # [programs along the tokens, W, C]: atomic adds would sum in any order
    total: Array,
    length: Array,
    C: tl.constexpr,
    W: tl.constexpr,
) -> None:
    cells, _, channels, exists = _tile(total, C)
    linear = _windowed(X, Weight, total, length, C, W, -1)
    gate = tl.sigmoid(linear)
    d_linear = tl.load(DOut + cells, exists, 0.0).to(tl.float32) * gate * (1 + linear * (1 - gate))
    tl.store(DLinear + cells, d_linear, exists)
    for lag in tl.static_range(W):
        part = tl.sum(d_linear * _shifted(X, -lag, total, length, C), 0, keep_dims=True)
        tl.store(DWeight + (tl.program_id(0) * W + (W - 1 - lag)) * C + channels, part, channels < C)


@triton.jit(do_not_specialize=["total", "length"])
def _convolve_input_gradient_kernel(
    DLinear: Array, Weight: Array, DX: Array, total: Array, length: Array, C: tl.constexpr, W: tl.constexpr
) -> None:
    cells, _, _, exists = _tile(total, C)
    tl.store(DX + cells, _windowed(DLinear, Weight, total, length, C, W, 1), exists)


def _grid(x: torch.Tensor) -> tuple[int, int]:
    return triton.cdiv(x.shape[0] * x.shape[1], TOKENS.value), triton.cdiv(x.shape[2], CHANNELS.value)


def _run(kernel: Any, x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor) -> None:
    kernel[_grid(x)](x, weight, *others, x.shape[0] * x.shape[1], x.shape[1], *weight.shape, num_warps=8)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        _run(_convolve_kernel, x, weight, out := torch.empty_like(x))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, weight = ctx.saved_tensors
        d_linear, d_x = torch.empty_like(x), torch.empty_like(x)
        parts = x.new_empty((_grid(x)[0], *weight.T.shape), dtype=torch.float32)
        _run(_convolve_weight_gradient_kernel, x, weight, d_out.contiguous(), d_linear, parts)
        _run(_convolve_input_gradient_kernel, d_linear, weight, d_x)
        return d_x, parts.sum(0).T.to(weight.dtype)


def convolved(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[sequences, L, C] by [C, width], whose last column weighs the token itself."""
    return _Convolution.apply(x.contiguous(), weight.contiguous())
