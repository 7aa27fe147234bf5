"""Spreading a model over ranks with torchtitan."""

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.distributed import parallel_dims
from torchtitan.distributed.fsdp import apply_fsdp_to_decoder
from torchtitan.distributed.utils import set_spmd_backend

from protocol.job import Device, ParallelSpec

SPMD_BACKEND = "partial_dtensor"
set_spmd_backend(SPMD_BACKEND)


def shard(model: torch.nn.Module, parallel: ParallelSpec, device: Device, compute_dtype: torch.dtype) -> None:
    """Apply FSDP2. Gradients are summed over ranks, not averaged: the loss carries its own divisor."""
    parallel_dims.device_type = device  # It guesses once, at import, and says "cuda" on a CPU.
    dims = parallel_dims.ParallelDims(
        dp_replicate=1,
        dp_shard=parallel.fsdp,
        cp=1,
        tp=1,
        pp=1,
        ep=1,
        world_size=parallel.ranks,
        spmd_backend=SPMD_BACKEND,
    )
    apply_fsdp_to_decoder(
        model,
        dims.get_mesh("fsdp"),
        param_dtype=compute_dtype,
        reduce_dtype=torch.float32,
        pp_enabled=False,
        reshard_after_forward_policy="default",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
