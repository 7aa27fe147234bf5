"""AdamW updates the engine's sharded master weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.optim.adamw import adamw

from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.workers.engine.parallel.shards import distinct_shards, local
from paceline.workers.engine.state.offload import Offload

_KINDS = ("exp_avg", "exp_avg_sq")
_STREAMS = 3  # One piece can then be copied in, another updated and a third copied out.
_PIECE_VALUES = 2**24


class _Operands(NamedTuple):
    weight: torch.Tensor
    gradient: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    step: torch.Tensor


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

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        spec: OptimizerSpec,
        stages: int = 1,
        *,
        starts_offloaded: bool = False,
    ) -> None:
        self._parameters, self._spec, self._ranks = parameters, spec, dist.get_world_size()
        # A shard that several ranks of a stage hold must count once in the norm.
        stage_ranks = self._ranks // stages
        self._norm_weights = {
            name: distinct_shards(tensor) / stage_ranks for name, tensor in parameters.items()
        }
        # The state is made before the first step, so that a checkpoint has somewhere to load into and
        # a lack of memory shows at once.
        self._offloaded = Offload()
        likes = [parameter for parameter in parameters.values() for _ in _KINDS]
        zeros = iter(self._offloaded.zeros_like(likes) if starts_offloaded else map(torch.zeros_like, likes))
        self._state = {
            name: {"step": torch.zeros((), device=local(each).device)}
            | {kind: next(zeros) for kind in _KINDS}
            for name, each in parameters.items()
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
        """Returns the live tensors, on the host if they are offloaded, under names that no layout changes."""
        return {
            f"{kind}/{name}": self._offloaded.view(tensor)
            for name, state in self._state.items()
            for kind, tensor in state.items()
        }

    def moments(self) -> list[torch.Tensor]:
        return [state[kind] for state in self._state.values() for kind in _KINDS]

    def offload(self) -> None:
        """The moments stay on the host until `restore`. A step meanwhile streams them through the GPU."""
        self._offloaded.move_out(self.moments())

    def restore(self) -> None:
        self._offloaded.move_back()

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
        def update(group: Sequence[_Operands]) -> None:
            weights, grads, first, second, steps = map(list, zip(*group, strict=True))
            adamw(
                weights,
                grads,
                first,
                second,
                [],
                steps,
                fused=True,
                amsgrad=False,
                beta1=self._spec.betas[0],
                beta2=self._spec.betas[1],
                lr=lr,
                weight_decay=weight_decay,
                eps=self._spec.eps,
                maximize=False,
            )

        def operands(name: str) -> _Operands:
            state = (self._offloaded.view(self._state[name][kind]) for kind in (*_KINDS, "step"))
            return _Operands(local(self._parameters[name]), gradients[name], *map(local, state))

        if not gradients:
            return
        if self._offloaded:
            _update_streamed(update, list(map(operands, gradients)))
        else:
            update(list(map(operands, gradients)))


def _update_streamed(update: Callable[[Sequence[_Operands]], None], group: Sequence[_Operands]) -> None:
    """Updates piece by piece, with moments that are on the host. They are there once the device is idle."""
    device = group[0].weight.device
    runtime = torch.get_device_module(device)
    size = min(_PIECE_VALUES, max(each.weight.numel() for each in group))
    lanes = [(runtime.Stream(), torch.empty(2, size, device=device)) for _ in range(_STREAMS)]
    for stream, _ in lanes:
        stream.wait_stream(runtime.current_stream())
    turns = cycle(lanes)
    for *tensors, step in group:
        pieces = (tensor.view(-1).split(_PIECE_VALUES) for tensor in tensors)
        for weight, gradient, *on_host in zip(*pieces, strict=True):
            stream, buffers = next(turns)
            with runtime.stream(stream):
                moments = buffers[:, : len(weight)].unbind()
                for moment, stored in zip(moments, on_host, strict=True):
                    moment.copy_(stored, non_blocking=True)
                # AdamW counts each call as a step.
                update([_Operands(weight, gradient, moments[0], moments[1], step.clone())])
                for moment, stored in zip(moments, on_host, strict=True):
                    stored.copy_(moment, non_blocking=True)
    for stream, _ in lanes:
        runtime.current_stream().wait_stream(stream)
    torch._foreach_add_([each.step for each in group], 1)


def _is_matrix(name: str, tensor: torch.Tensor) -> bool:
    return tensor.ndim > 1 and not name.endswith("bias")  # Experts' biases are stacked.
