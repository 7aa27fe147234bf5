"""AdamW on the engine's sharded master weights."""

import math
from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from protocol.job import OptimizerSpec
from workers.engine.meters import wait_for


def learning_rate(spec: OptimizerSpec, step: int, steps: int) -> float:
    """The rate of `step`, counted from 1. No step trains at 0: the floor lies just past the last one."""
    warmup = spec.warmup_steps or math.ceil(round(spec.warmup_ratio * steps, 9))
    if step <= warmup:
        return spec.lr * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    height = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return spec.lr * (spec.min_lr_ratio + (1 - spec.min_lr_ratio) * height[spec.schedule])


class Optimizer:
    def __init__(self, parameters: Mapping[str, torch.Tensor], spec: OptimizerSpec) -> None:
        self._parameters = parameters
        self._max_grad_norm = spec.max_grad_norm
        groups = [
            {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": spec.weight_decay},
            {"params": [p for p in parameters.values() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, betas=spec.betas, eps=spec.eps, fused=True)
        # Made now, not at the first step: a checkpoint needs somewhere to load into, and memory that is
        # short should fail at once.
        for parameter in parameters.values():
            self._adamw.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }

    def step(self, lr: float) -> float:
        """Clip, update and clear the gradients; returns their norm before clipping.

        If that norm is not finite, weights and moments stay as they were.
        """
        total = torch.nn.utils.get_total_norm(
            [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        )
        total = total.full_tensor() if isinstance(total, DTensor) else total
        norm = total.item()
        if math.isfinite(norm):
            if self._max_grad_norm is not None and norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(self._parameters.values(), self._max_grad_norm, total)
            for group in self._adamw.param_groups:
                group["lr"] = lr
            self._adamw.step()
        self._adamw.zero_grad()
        return norm

    def state(self) -> dict[str, torch.Tensor]:
        """The live tensors, under names that no layout changes."""
        return {
            f"{kind}/{name}": tensor
            for name, parameter in self._parameters.items()
            for kind, tensor in self._adamw.state[parameter].items()
        }

    def move(self, device: torch.device) -> None:
        """Move the moments: to the host while a sampler needs their memory, and back before a step."""
        for state in self._adamw.state.values():
            for kind in ("exp_avg", "exp_avg_sq"):
                state[kind] = state[kind].to(device, non_blocking=True)
        wait_for(next(iter(self._parameters.values())).device)
