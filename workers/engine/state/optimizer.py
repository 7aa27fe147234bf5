"""AdamW updates the engine's sharded master weights."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.optim.adamw import adamw

from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.workers.engine.parallel.shards import distinct_shards, local


def warmup_of(spec: OptimizerSpec, steps: int) -> int:
    return spec.warmup_steps or math.ceil(round(spec.warmup_ratio * steps, 9))


def learning_rate(spec: OptimizerSpec, step: int, steps: int) -> float:
    """Returns the rate of `step`, counted from 1. No step trains at 0: the floor lies just past the last."""
    warmup = warmup_of(spec, steps)
    if step <= warmup:
        return spec.lr * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    height = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return spec.lr * (spec.min_lr_ratio + (1 - spec.min_lr_ratio) * height[spec.schedule])


class Optimizer:
    """It works on plain local shards: DTensors on different meshes could not share a fused kernel."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], spec: OptimizerSpec, stages: int = 1) -> None:
        self._parameters, self._spec, self._ranks = parameters, spec, dist.get_world_size()
        # A shard that several ranks of a stage hold must count once in the norm.
        stage_ranks = self._ranks // stages
        self._norm_weights = {
            name: distinct_shards(tensor) / stage_ranks for name, tensor in parameters.items()
        }
        # The state is made before the first step, so that a checkpoint has somewhere to load into and
        # a lack of memory shows at once.
        self._state = {
            name: {
                "step": torch.zeros((), device=local(parameter).device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for name, parameter in parameters.items()
        }

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clips, applies and clears the gradients, and returns their norm before clipping.

        If that norm is not finite, weights and moments stay as they were.
        """
        gradients = {name: local(p.grad) for name, p in self._parameters.items() if p.grad is not None}
        norm, limit = self._norm(gradients), self._spec.max_grad_norm
        if math.isfinite(norm) and gradients:
            if limit is not None and norm > limit:
                torch._foreach_mul_(list(gradients.values()), limit / (norm + 1e-6))
            for decays in (True, False):
                group = {name: g for name, g in gradients.items() if _is_matrix(name, g) == decays}
                self._update(group, lr, self._spec.weight_decay if decays else 0.0)
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def state(self) -> dict[str, torch.Tensor]:
        """Returns the live tensors, under names that no layout changes."""
        return {
            f"{kind}/{name}": tensor for name, state in self._state.items() for kind, tensor in state.items()
        }

    def moments(self) -> list[torch.Tensor]:
        return [state[kind] for state in self._state.values() for kind in ("exp_avg", "exp_avg_sq")]

    def _norm(self, gradients: dict[str, torch.Tensor]) -> float:
        norms = torch.stack(torch._foreach_norm(list(gradients.values()))).tolist() if gradients else []
        square = math.fsum(
            self._norm_weights[name] * norm * norm for name, norm in zip(gradients, norms, strict=True)
        )
        total = torch.tensor(square, dtype=torch.float64)
        if self._ranks > 1:
            dist.all_reduce(total)
        return total.sqrt().item()

    def _update(self, gradients: dict[str, torch.Tensor], lr: float, weight_decay: float) -> None:
        def of(kind: str) -> list[torch.Tensor]:
            return [local(self._state[name][kind]) for name in gradients]

        adamw(
            [local(self._parameters[name]) for name in gradients],
            list(gradients.values()),
            of("exp_avg"),
            of("exp_avg_sq"),
            [],
            of("step"),
            fused=True,
            amsgrad=False,
            beta1=self._spec.betas[0],
            beta2=self._spec.betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=self._spec.eps,
            maximize=False,
        )


def _is_matrix(name: str, tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and not name.endswith("bias")  # Experts' biases are stacked.
