"""These kernels fuse linear attention's causal convolution, its SiLU and its query and key norms.

PyTorch's convolution needs the channels first, which costs four transposed copies. flash-linear-attention's
convolution and norm tune themselves anew as rows change in length.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

TOKENS = tl.constexpr(32)  # of one program, which takes the D channels of one head
EPSILON = tl.constexpr(1e-6)


@triton.jit
def _tile(total: Array, C: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr) -> Array:
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    channels = tl.program_id(1) * D + columns
    return tokens, channels, tokens < total, (columns < D) & (channels < C)


@triton.jit
def _shifted(X: Array, shift: Array, tile: Array, length: Array, C: tl.constexpr) -> Array:
    """Loads zeros past either end of a sequence."""
    tokens, channels, is_token, is_channel = tile
    place = tokens.to(tl.int32) % length + shift
    exists = is_token & is_channel & (place >= 0) & (place < length)
    return tl.load(X + (tokens + shift) * C + channels, exists, 0.0).to(tl.float32)


@triton.jit
def _windowed(
    X: Array, Weight: Array, tile: Array, length: Array, C: tl.constexpr, W: tl.constexpr, WAY: tl.constexpr
) -> Array:
    """Convolves over earlier tokens if WAY is -1, and over later ones if it is 1."""
    tokens, channels, _, is_channel = tile
    out = tl.zeros((tokens + channels).shape, tl.float32)
    for lag in tl.static_range(W):
        weight = tl.load(Weight + channels * W + (W - 1 - lag), is_channel, 0.0).to(tl.float32)
        out += weight * _shifted(X, WAY * lag, tile, length, C)
    return out


@triton.jit
def _in_its_part(
    Q: Array, K: Array, V: Array, tile: Array, C: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr
) -> Array:
    """Returns the tile's addresses among queries, keys or values, and whether that part has a norm."""
    tokens, channels, _, _ = tile
    part = tl.minimum(tl.program_id(1) // (KEYS // D), 2)
    start, width = tl.where(part == 0, Q, tl.where(part == 1, K, V)), tl.where(part < 2, KEYS, C - 2 * KEYS)
    return start + tokens * width + (channels - part * KEYS), part < 2


@triton.jit
def _inverse_length(x: Array) -> Array:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + EPSILON)


@triton.jit(do_not_specialize=["total", "length"])
def _convolve_kernel(
    X: Array,
    Weight: Array,
    Q: Array,
    K: Array,
    V: Array,
    total: Array,
    length: Array,
    C: tl.constexpr,
    W: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = _tile(total, C, D, BLOCK)
    _, _, is_token, is_channel = tile
    linear = _windowed(X, Weight, tile, length, C, W, -1)
    out = linear * tl.sigmoid(linear)
    cells, has_norm = _in_its_part(Q, K, V, tile, C, KEYS, D)
    if has_norm:
        out *= _inverse_length(out)
    tl.store(cells, out, is_token & is_channel)


@triton.jit(do_not_specialize=["total", "length"])
def _convolve_weight_gradient_kernel(
    X: Array,
    Weight: Array,
    DQ: Array,
    DK: Array,
    DV: Array,
    DLinear: Array,
    DWeight: Array,  # [programs along the tokens, W, C]: atomic adds would sum in any order
    total: Array,
    length: Array,
    C: tl.constexpr,
    W: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = _tile(total, C, D, BLOCK)
    tokens, channels, is_token, is_channel = tile
    linear = _windowed(X, Weight, tile, length, C, W, -1)
    gate = tl.sigmoid(linear)
    cells, has_norm = _in_its_part(DQ, DK, DV, tile, C, KEYS, D)
    d_out = tl.load(cells, is_token & is_channel, 0.0).to(tl.float32)
    if has_norm:
        scale = _inverse_length(linear * gate)
        unit = linear * gate * scale
        d_out = scale * (d_out - unit * tl.sum(d_out * unit, 1, keep_dims=True))
    d_linear = d_out * gate * (1 + linear * (1 - gate))
    tl.store(DLinear + tokens * C + channels, d_linear, is_token & is_channel)
    for lag in tl.static_range(W):
        part = tl.sum(d_linear * _shifted(X, -lag, tile, length, C), 0, keep_dims=True)
        tl.store(DWeight + (tl.program_id(0) * W + (W - 1 - lag)) * C + channels, part, is_channel)


@triton.jit(do_not_specialize=["total", "length"])
def _convolve_input_gradient_kernel(
    DLinear: Array,
    Weight: Array,
    DX: Array,
    total: Array,
    length: Array,
    C: tl.constexpr,
    W: tl.constexpr,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = _tile(total, C, D, BLOCK)
    tokens, channels, is_token, is_channel = tile
    d_x = _windowed(DLinear, Weight, tile, length, C, W, 1)
    tl.store(DX + tokens * C + channels, d_x, is_token & is_channel)


def _programs(x: torch.Tensor) -> int:
    return triton.cdiv(x.shape[0] * x.shape[1], TOKENS.value)


def _run(
    kernel: Any, key_dim: int, head_dim: int, x: torch.Tensor, weight: torch.Tensor, *others: Any
) -> None:
    sizes = (
        x.shape[0] * x.shape[1],
        x.shape[1],
        *weight.shape,
        key_dim,
        head_dim,
        triton.next_power_of_2(head_dim),
    )
    kernel[_programs(x), triton.cdiv(x.shape[2], head_dim)](x, weight, *others, *sizes, num_warps=8)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, key_dim: int, head_dim: int) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.sizes = key_dim, head_dim
        parts = tuple(
            x.new_empty(*x.shape[:2], width) for width in (key_dim, key_dim, x.shape[2] - 2 * key_dim)
        )
        _run(_convolve_kernel, key_dim, head_dim, x, weight, *parts)
        return parts

    @staticmethod
    def backward(ctx: Any, *d_parts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None, None]:
        x, weight = ctx.saved_tensors
        d_linear, d_x = torch.empty_like(x), torch.empty_like(x)
        sums = x.new_empty((_programs(x), *weight.T.shape), dtype=torch.float32)
        d_parts = tuple(part.contiguous() for part in d_parts)
        _run(_convolve_weight_gradient_kernel, *ctx.sizes, x, weight, *d_parts, d_linear, sums)
        _run(_convolve_input_gradient_kernel, *ctx.sizes, d_linear, weight, d_x)
        return d_x, sums.sum(0).T.to(weight.dtype), None, None


def convolved(x: torch.Tensor, weight: torch.Tensor, key_dim: int, head_dim: int) -> tuple[torch.Tensor, ...]:
    """Convolves `x` [sequences, L, C] with `weight` [C, width], whose last column weighs the token itself.

    Returns queries and keys of `key_dim` channels, with each head scaled to unit norm, and the rest as
    values.
    """
    return _Convolution.apply(x.contiguous(), weight.contiguous(), key_dim, head_dim)
