"""These kernels implement `Softmax` with one program per row of logits, in float32 and in place."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

from paceline.workers.engine.head.softmax import Softmax, Statistics

BLOCK, WARPS = 2048, 8
# A logit may exceed the shift by this much before the row is rescaled. e**30 leaves ample range.
HEADROOM = tl.constexpr(30.0)


@triton.jit
def _transform(logits: Array, SCALE: tl.constexpr, CAP: tl.constexpr, TEMPERATURE: tl.constexpr) -> Array:
    if CAP is None:
        return logits.to(tl.float32) * (SCALE / TEMPERATURE), SCALE / TEMPERATURE
    else:  # noqa: RET505 - Triton compiles whatever follows a constant branch.
        tanh = 2 * tl.sigmoid(logits.to(tl.float32) * (2 * SCALE / CAP)) - 1
        return tanh * (CAP / TEMPERATURE), (1 - tanh * tanh) * (SCALE / TEMPERATURE)


@triton.jit
def _statistics_kernel(
    Logits: Array,
    Targets: Array,
    Logprob: Array,
    Entropy: Array,
    LogNormalizer: Array,
    Factor: Array,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    TEMPERATURE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `Factor`, also overwrites the row with exp(input - shift) in the same pass.

    A softmax needs no exact maximum, only a shift that avoids overflow, and a floating-point format is
    as float32_names at any scale. So the target's logit serves as the shift, known before the pass begins.
    """
    index = tl.program_id(0)
    row = Logits + index.to(tl.int64) * WIDTH
    target = tl.load(Targets + index)
    target_input, target_derivative = _transform(tl.load(row + target), SCALE, CAP, TEMPERATURE)
    tl.debug_barrier()  # Every thread has read the target before any overwrites it.
    shift = target_input
    lanes = tl.arange(0, BLOCK)
    others = tl.zeros([BLOCK], tl.float32)  # It omits the target, so that 1 - p keeps its digits.
    moment = tl.zeros([BLOCK], tl.float32)
    upcoming = tl.load(row + lanes, mask=lanes < WIDTH, other=0.0)
    for first in range(0, WIDTH, BLOCK):
        exists = first + lanes < WIDTH
        inputs, derivative = _transform(upcoming, SCALE, CAP, TEMPERATURE)
        # This is loaded a step early: the reduction below would otherwise leave memory idle.
        upcoming = tl.load(row + first + BLOCK + lanes, mask=first + BLOCK + lanes < WIDTH, other=0.0)
        shifted = tl.where(exists, inputs - shift, -1e30)
        excess = tl.max(shifted)
        if excess > HEADROOM:
            decay = tl.exp(-excess)
            moment = (moment - excess * others) * decay
            others *= decay
            shift += excess
            shifted -= excess
            if Factor is not None:
                tl.debug_barrier()
                for done in range(0, first, BLOCK):
                    tl.store(row + done + lanes, tl.load(row + done + lanes).to(tl.float32) * decay)
        weights = tl.where(first + lanes == target, 0.0, tl.exp(shifted))
        others += weights
        moment += weights * shifted
        if Factor is not None:
            tl.store(row + first + lanes, weights * derivative, mask=exists)
    other_mass = tl.sum(others)
    target_shifted = target_input - shift
    mass = other_mass + tl.exp(target_shifted)
    tl.store(Logprob + index, target_shifted - tl.log(mass))
    tl.store(
        Entropy + index, tl.log(mass) - (tl.sum(moment) + tl.exp(target_shifted) * target_shifted) / mass
    )
    tl.store(LogNormalizer + index, shift + tl.log(mass))
    if Factor is not None:
        tl.debug_barrier()
        tl.store(row + target, -other_mass * target_derivative)
        tl.store(Factor + index, -1.0 / mass)


@triton.jit
def _gradient_kernel(
    Logits: Array,
    Targets: Array,
    Entropy: Array,
    LogNormalizer: Array,
    dLogprob: Array,
    dAllLogprobs: Array,
    dEntropy: Array,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    TEMPERATURE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = Logits + index.to(tl.int64) * WIDTH + columns
    inputs, derivative = _transform(tl.load(cells, mask=columns < WIDTH, other=0.0), SCALE, CAP, TEMPERATURE)
    logprobs = inputs - tl.load(LogNormalizer + index)
    pull = tl.load(dAllLogprobs + index)
    if dEntropy is not None:
        pull += tl.load(dEntropy + index) * (logprobs + tl.load(Entropy + index))
    push = tl.where(columns == tl.load(Targets + index), tl.load(dLogprob + index), 0.0)
    tl.store(cells, (push - tl.exp(logprobs) * pull) * derivative, mask=columns < WIDTH)


class TritonSoftmax(Softmax):
    def statistics(self, logits: torch.Tensor, targets: torch.Tensor) -> Statistics:
        return self._statistics(logits, targets, None)

    def direction_(self, logits: torch.Tensor, targets: torch.Tensor) -> tuple[Statistics, torch.Tensor]:
        factor = logits.new_empty(len(logits), dtype=torch.float32)
        return self._statistics(logits, targets, factor), factor

    def gradient_(
        self,
        logits: torch.Tensor,
        targets: torch.Tensor,
        statistics: Statistics,
        d_logprob: torch.Tensor,
        d_all_logprobs: torch.Tensor,
        d_entropy: torch.Tensor | None,
    ) -> None:
        gradients = (None if d is None else d.contiguous() for d in (d_logprob, d_all_logprobs, d_entropy))
        _gradient_kernel[len(logits), triton.cdiv(logits.shape[1], BLOCK)](
            logits,
            targets,
            statistics.entropy,
            statistics.log_normalizer,
            *gradients,
            **self._constants(logits),
        )

    def _statistics(
        self, logits: torch.Tensor, targets: torch.Tensor, factor: torch.Tensor | None
    ) -> Statistics:
        statistics = Statistics(*(logits.new_empty(len(logits), dtype=torch.float32) for _ in range(3)))
        _statistics_kernel[(len(logits),)](logits, targets, *statistics, factor, **self._constants(logits))
        return statistics

    def _constants(self, logits: torch.Tensor) -> dict[str, Any]:
        transform = {"SCALE": self.logit_scale, "CAP": self.soft_cap, "TEMPERATURE": self.temperature}
        return {"WIDTH": logits.shape[1], "BLOCK": BLOCK, "num_warps": WARPS, **transform}
