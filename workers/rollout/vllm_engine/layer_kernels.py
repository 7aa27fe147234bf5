"""Triton kernels for the small steps between a burst's matrix products, where launching is most of the cost.

vLLM's own give a whole row to one program, and cannot start before the product ahead of them has ended.
"""

import math

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_CHUNK = 1024  # channels for one program
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


def dependent_launch(device: torch.device) -> dict[str, bool]:
    """Since Hopper, a kernel may start while the one before it runs. It must then call `await_inputs`."""
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"PDL": is_supported, "launch_pdl": is_supported}


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Before this, a kernel may write nothing, and read only what was there when the step began."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


def activate_and_mul(gate_up: torch.Tensor, *, is_gelu: bool = False) -> torch.Tensor:
    """Maps [..., 2 * width] to [..., width], by SiLU or by GELU's tanh form.

    Models that vLLM takes from transformers have a batch axis.
    """
    width = gate_up.shape[-1] // 2
    output = gate_up.new_empty(*gate_up.shape[:-1], width)
    _activate_and_mul[(output.numel() // width, triton.cdiv(width, _CHUNK))](
        gate_up.contiguous(),
        output,
        GELU=is_gelu,
        WIDTH=width,
        CHUNK=_CHUNK,
        **dependent_launch(output.device),
    )
    return output


def add_and_normalize(
    hidden: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the RMS norm of the sum, with gains of `offset + weight`, and the sum. Each is [..., width]."""
    width, (normed, total) = hidden.shape[-1], hidden.new_empty(2, *hidden.shape)
    lanes = triton.next_power_of_2(width)
    _add_and_normalize[(hidden.numel() // width,)](
        hidden.contiguous(), None if residual is None else residual.contiguous(), weight, normed, total,
        epsilon, OFFSET=offset, WIDTH=width, LANES=lanes, num_warps=max(4, min(16, lanes // 256)),
        **dependent_launch(hidden.device),
    )  # fmt: skip
    return normed, total


@triton.jit
def _activate_and_mul(
    gate_up: Array,
    output: Array,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(PDL)
    gate = tl.load(gate_up + 2 * row * WIDTH + channel, channel < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + channel, channel < WIDTH).to(tl.float32)
    # (1 + tanh(x)) / 2 is sigmoid(2 * x), so the two differ only in the sigmoid's argument.
    logit = _GELU_SLOPE * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(output + row * WIDTH + channel, gate * tl.sigmoid(logit) * up, channel < WIDTH)


@triton.jit
def _add_and_normalize(
    hidden: Array, residual: Array, weight: Array, normed: Array, total: Array, epsilon: Array,
    OFFSET: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.arange(0, LANES)
    places, exists = tl.program_id(0) * WIDTH + channel, channel < WIDTH
    gains = OFFSET + tl.load(weight + channel, exists).to(tl.float32)
    await_inputs(PDL)
    sums = tl.load(hidden + places, exists, 0.0)
    if residual is not None:
        sums += tl.load(residual + places, exists, 0.0)
    tl.store(total + places, sums, exists)
    sums = sums.to(tl.float32)
    tl.store(normed + places, sums * tl.rsqrt(tl.sum(sums * sums) / WIDTH + epsilon) * gains, exists)
