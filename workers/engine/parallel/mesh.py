"""A `Mesh` holds one rank's place on each axis of torchtitan's device meshes."""

import functools
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed import parallel_dims
from torchtitan.distributed.utils import set_spmd_backend

from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.config.job import Device

SPMD_BACKEND = "partial_dtensor"
set_spmd_backend(SPMD_BACKEND)


class Axis(NamedTuple):
    size: int = 1
    rank: int = 0
    mesh: DeviceMesh | None = None  # None at size 1

    @property
    def group(self) -> dist.ProcessGroup:
        assert self.mesh is not None
        return self.mesh.get_group()


class Mesh(NamedTuple):
    data: Axis = Axis()
    context: Axis = Axis()
    tensor: Axis = Axis()
    pipeline: Axis = Axis()
    expert: Axis = Axis()
    fsdp: DeviceMesh | None = None  # None where one rank does without FSDP
    expert_fsdp: DeviceMesh | None = None

    @property
    def is_first_stage(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1


@functools.cache  # Process groups are never freed.
def make_mesh(parallel: ParallelSpec, device: Device, *, has_experts: bool) -> Mesh:
    parallel_dims.device_type = device  # It guesses once, at import, and says "cuda" on a CPU.
    dims = parallel_dims.ParallelDims(
        dp_replicate=parallel.replicate,
        dp_shard=parallel.shards,
        cp=parallel.context,
        tp=parallel.tensor,
        pp=parallel.pipeline,
        ep=parallel.expert_ranks if has_experts else 1,
        world_size=parallel.ranks,
        spmd_backend=SPMD_BACKEND,
    )

    def axis(name: str) -> Axis:
        mesh = dims.get_optional_mesh(name)
        return Axis() if mesh is None else Axis(mesh.size(), mesh.get_local_rank(), mesh)

    copies = ["dp_replicate"] if parallel.replicate > 1 else []
    return Mesh(
        data=axis("batch"),
        context=axis("cp"),
        tensor=axis("tp"),
        pipeline=axis("pp"),
        expert=axis("ep"),
        fsdp=dims.get_mesh([*copies, "fsdp"]),
        expert_fsdp=dims.get_optional_mesh([*copies, "efsdp"]),
    )
