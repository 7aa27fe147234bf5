"""A model's parameters are sharded by tensor and expert parallelism first, and then by FSDP2."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torchtitan.distributed.fsdp import disable_fsdp_gradient_division

from paceline.protocol.messages import EngineSetup
from paceline.workers.engine.models.decoder import Decoder
from paceline.workers.engine.models.torchtitan_layers import StackedExperts
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.engine.parallel.shards import local
from paceline.workers.hf.splitting import fsdp_axis, reshards

# Tensor parallelism splits these axes, by module and parameter. All else is whole on each rank.
_COLWISE, _ROWWISE = {"weight": 0, "bias": 0, "lora_B": 0}, {"weight": 1, "lora_A": 1}
_TENSOR_AXES = dict.fromkeys(("tok_embeddings", "lm_head", "wq", "wk", "wv", "w1", "w3"), _COLWISE) | {
    "wo": _ROWWISE,
    "w2": _ROWWISE,
}


def split_parameters(decoder: Decoder, mesh: Mesh) -> None:
    """The parameters become DTensors, which FSDP, checkpoints and weight syncs understand."""
    for path, module in decoder.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            axis, dim = mesh.tensor, _TENSOR_AXES.get(path.rpartition(".")[2], {}).get(name)
            if isinstance(module, StackedExperts):
                axis, dim = mesh.expert, 0
            if axis.mesh is not None:
                split = distribute_tensor(
                    parameter.detach(), axis.mesh, [Replicate() if dim is None else Shard(dim)]
                )
                module.register_parameter(name, torch.nn.Parameter(split, parameter.requires_grad))


def fsdp_units(decoder: Decoder, mesh: Mesh) -> list[torch.nn.Module]:
    """Lists the inner units first. The last holds the embedding, the final norm and the head."""
    experts = [module for module in decoder.modules() if isinstance(module, StackedExperts)]
    return [*(experts if mesh.expert.size > 1 else []), *decoder.blocks(), decoder]


def with_local_shards(unit: torch.nn.Module, units: list[torch.nn.Module], forward: Callable) -> Callable:
    """Runs `forward` with plain tensors in place of the unit's DTensors, so that no layer sees one."""
    places = [
        (module._parameters, name) for module in _own_modules(unit, units) for name in module._parameters
    ]

    def run(*args: Any, **kwargs: Any) -> Any:
        split = [(table, name, table[name]) for table, name in places if isinstance(table[name], DTensor)]
        try:
            for table, name, parameter in split:
                table[name] = parameter.to_local(
                    grad_placements=[*map(_gradient_placement, parameter.placements)]
                )
            return forward(*args, **kwargs)
        finally:
            for table, name, parameter in split:
                table[name] = parameter

    return run


def apply_fsdp(units: list[torch.nn.Module], mesh: Mesh, setup: EngineSetup) -> None:
    """Gradients are summed over ranks, not averaged: the loss carries its own divisor."""
    precision = MixedPrecisionPolicy(
        getattr(torch, setup.precision), torch.float32, cast_forward_inputs=False
    )
    policies: dict[str, Any] = {"mp_policy": precision}
    if setup.cpu_offload:
        policies["offload_policy"] = CPUOffloadPolicy(pin_memory=setup.device == "cuda")
    frees = reshards(setup.parallel, setup.reshard_after_forward)
    for unit in units:
        ranks = mesh.expert_fsdp if isinstance(unit, StackedExperts) else mesh.fsdp
        assert ranks is not None
        fully_shard(
            unit,
            mesh=ranks,
            shard_placement_fn=partial(_fsdp_placement, ranks.shape[-1]),
            reshard_after_forward=frees and unit is not units[-1],  # The head's backward pass comes next.
            **policies,
        ).set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
    disable_fsdp_gradient_division(units[-1])


def _fsdp_placement(ranks: int, parameter: torch.nn.Parameter) -> Shard:
    return Shard(fsdp_axis(local(parameter).shape, ranks))


def _gradient_placement(placement: Placement) -> Placement:
    # Ranks that hold the same weight apply it to different tokens or heads.
    return Partial() if placement.is_replicate() else placement


def _own_modules(module: torch.nn.Module, units: list[torch.nn.Module]) -> Iterator[Any]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _own_modules(child, units)
