"""A layout resolves a job's `auto` settings against a cluster, and assigns every actor to a bundle."""

import importlib.metadata
import importlib.util
import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from paceline.protocol.config.engines import EngineSpec
from paceline.protocol.config.job import (
    MAX_REPLICAS,
    Device,
    EngineRole,
    JobSpec,
    Precision,
    RolloutEngineName,
    Transport,
)
from paceline.protocol.errors import BadInput
from paceline.services.plan.feasibility import BEYOND_VLLM, check_offload
from paceline.workers.hf.shape import ModelShape

Role = Literal[EngineRole, "rollout", "reward", "world", "gateway"]
Resources = dict[str, float]
# A claim, not a limit: roles mostly take turns, and each then uses all of its node's cores.
ACTOR_CPUS = 0.2
SHARED_GPU = 0.25
_POOL_CLAIM = 0.001  # A pool's resource marks nodes, and should never run out.
GET_VLLM = "it needs a GPU, and comes with Paceline's `vllm` extra, as in `pip install '.[vllm]'`"


class BundleAssignment(NamedTuple):
    bundle: int
    gpu_claim: float = 0
    gpus: tuple[int, ...] = ()  # which of the bundle's GPUs the actor sees


@dataclass(frozen=True)
class Layout:
    device: Device
    precision: Precision
    rollout_engine: RolloutEngineName
    colocated: bool
    transport: Transport
    bundles: list[Resources]
    assignments: dict[Role, list[BundleAssignment]]
    warnings: list[str]
    cluster_gpus: float = math.inf

    @property
    def gpus(self) -> int:
        return int(sum(bundle.get("GPU", 0) for bundle in self.bundles))

    @property
    def shares_gpus(self) -> bool:
        return self.device == "cuda" and self.colocated

    def describe(self) -> str:
        placement = "colocated" if self.colocated else "separate"
        where = f"{count_gpus(self.gpus)}, {placement}" if self.gpus else "CPU"
        roles = ", ".join(
            f"{len(assignments)} {role}" for role, assignments in self.assignments.items() if assignments
        )
        sampling = (
            f"; {self.rollout_engine} samples; sync by {self.transport}"
            if self.assignments["rollout"]
            else ""
        )
        return f"{where}, {self.precision}; actors: {roles}{sampling}"


def most_replicas(job: JobSpec, layout: Layout) -> int:
    """Return how many replicas a running job can grow to, or 0 if their number cannot change."""
    if not job.algorithm.is_online or job.deterministic:
        return 0
    return job.rollout.replicas if layout.shares_gpus or layout.transport == "ipc" else MAX_REPLICAS


def count_gpus(gpus: float) -> str:
    return "1 GPU" if gpus == 1 else f"{gpus:g} GPUs"


def compiles(spec: EngineSpec, shape: ModelShape, device: Device) -> bool:
    return device == "cuda" and shape.on_torchtitan if spec.compile is None else spec.compile


def make_layout(
    job: JobSpec,
    cluster_gpus: float,
    *,
    architecture: str = "",
    assume_vllm: bool = False,
    has_trainer: bool = True,
) -> Layout:
    """`assume_vllm` is for a cluster that is only asked about, whose packages are not this machine's."""
    device: Device = job.device if job.device != "auto" else "cuda" if cluster_gpus else "cpu"
    precision: Precision = (
        job.precision if job.precision != "auto" else "bfloat16" if device == "cuda" else "float32"
    )
    counts: dict[Role, int] = {"trainer": 0, "reference": 0}
    counts.update((role, engine.parallel.ranks) for role, engine in job.engines().items())
    counts["rollout"] = job.rollout.replicas if job.algorithm.is_online else 0
    colocated = _is_colocated(job, counts, device, cluster_gpus)
    if not has_trainer:
        counts["trainer"] = 0
    check_offload(job, on_cpu=device == "cpu", separate=not colocated)
    rollout_engine, warnings = _choose_rollout_engine(job, architecture, device, assume_vllm)
    if (rollout_engine, precision) == ("vllm", "float32") and _vllm_lacks_float32(architecture, device):
        reason = f"vLLM runs '{architecture}' only in bfloat16"
        if job.rollout.needs_vllm:
            raise BadInput(
                f"the 'rollout' settings need vLLM, but {reason}; "
                "set precision: bfloat16, or leave rollout.engine, tensor and cache_gib unset"
            )
        rollout_engine, warnings = "transformers", [f"sampling with transformers, as {reason}"]
    transport = _choose_transport(job, device, colocated)
    if transport == "nccl" and colocated:
        warnings.append(
            "NCCL between ranks on one GPU goes through sockets; sync.transport: ipc is far faster"
        )
    if device == "cuda" and colocated and 0 < counts["rollout"] * job.rollout.tensor < counts["trainer"]:
        warnings.append(
            f"only {counts['rollout'] * job.rollout.tensor} of the trainer's {counts['trainer']} GPUs will "
            "sample, while the others wait; raise rollout.replicas"
        )
    bundles, assignments = _assign_bundles(counts, job.rollout.tensor, device, colocated, _cpu_roles(job))
    for role in counts:
        pool = job.pools.rollout if role == "rollout" else job.pools.trainer
        for assignment in assignments[role] if pool else ():
            bundles[assignment.bundle][str(pool)] = _POOL_CLAIM
    return Layout(
        device, precision, rollout_engine, colocated, transport, bundles, assignments, warnings, cluster_gpus
    )


def _cpu_roles(job: JobSpec) -> dict[Role, bool]:
    """These roles run a user's code, or serve it."""
    return {
        "reward": bool(job.function_rewards),
        "world": job.rollout.has_episodes,
        "gateway": bool(job.rollout.agent),
    }


def _is_colocated(job: JobSpec, counts: dict[Role, int], device: Device, cluster_gpus: float) -> bool:
    if job.pools.are_apart:
        return False
    if device == "cpu":
        return job.placement != "separate"
    rollout_gpus = counts["rollout"] * job.rollout.tensor
    # A colocated rollout engine reads its weights from the trainer rank on its own GPU.
    can_share = rollout_gpus <= counts["trainer"]
    if job.placement == "colocated" and not can_share:
        raise BadInput(
            f"placement: colocated needs a trainer rank on each of the rollout engine's {rollout_gpus} GPUs, "
            f"and trainer.parallel gives {counts['trainer']}"
        )
    if job.placement != "auto":
        return job.placement == "colocated"
    has_room_apart = cluster_gpus >= sum(counts.values()) - counts["rollout"] + rollout_gpus
    return can_share and not (job.rollout.max_staleness and has_room_apart)


def _choose_rollout_engine(
    job: JobSpec, architecture: str, device: Device, assume_vllm: bool
) -> tuple[RolloutEngineName, list[str]]:
    has_vllm = assume_vllm or importlib.util.find_spec("vllm") is not None
    if job.rollout.needs_vllm and not has_vllm:
        raise BadInput(f"the 'rollout' settings need vLLM, which is missing: {GET_VLLM}")
    if job.rollout.needs_vllm:  # This only warns, as a head node without a GPU may check a job for others.
        warning = "this build of vLLM needs a GPU, and will not start on the CPU; unset rollout.engine there"
        return "vllm", [warning] if device == "cpu" and _vllm_needs_a_gpu() else []
    # vLLM's official build cannot run on a CPU, so being installed is no reason to take it there.
    if (
        job.rollout.engine == "transformers"
        or job.deterministic
        or device == "cpu"
        or not job.algorithm.is_online
    ):
        return "transformers", []
    if architecture in BEYOND_VLLM:
        return "transformers", [
            f"sampling with transformers, as vLLM's '{architecture}' weights cannot be verified"
        ]
    if has_vllm:
        return "vllm", []
    return "transformers", [f"sampling with transformers, as the far faster vLLM is missing: {GET_VLLM}"]


def _vllm_lacks_float32(architecture: str, device: Device) -> bool:
    """Its kernels for linear attention lack float32, as do those for latent attention on a GPU."""
    return architecture.startswith("qwen3_5") or (architecture, device) == ("deepseek_v3", "cuda")


def _choose_transport(job: JobSpec, device: Device, colocated: bool) -> Transport:
    usable: list[Transport] = ["gloo", "ipc"] if device == "cpu" else ["ipc", "nccl"]
    if not colocated:
        usable.remove("ipc")
    if job.sync.transport == "auto":
        return usable[0]
    if job.sync.transport not in usable:
        where = f"{'colocated' if colocated else 'separate'} roles on {device}"
        raise BadInput(f"sync.transport: {job.sync.transport} cannot link {where}; use {' or '.join(usable)}")
    return job.sync.transport


def _assign_bundles(
    counts: dict[Role, int], tensor: int, device: Device, colocated: bool, cpu_roles: dict[Role, bool]
) -> tuple[list[Resources], dict[Role, list[BundleAssignment]]]:
    """A bundle lies on one node, so one that holds a replica is as wide as its tensor parallelism."""
    assignments: dict[Role, list[BundleAssignment]] = {role: [] for role in counts}
    gpus: list[int] = []  # per bundle
    if device == "cuda" and colocated:
        engines: dict[Role, int] = {role: count for role, count in counts.items() if role != "rollout"}
        total = max(counts["rollout"] * tensor, *engines.values())
        claim = min(SHARED_GPU, 1 / len(counts))
        gpus = [min(tensor, total - first) for first in range(0, total, tensor)]
        for role, count in engines.items():
            assignments[role] = [
                BundleAssignment(rank // tensor, claim, (rank % tensor,)) for rank in range(count)
            ]
        assignments["rollout"] = [
            BundleAssignment(replica, claim, tuple(range(tensor))) for replica in range(counts["rollout"])
        ]
    else:
        for role, count in counts.items():
            width = 0 if device == "cpu" else tensor if role == "rollout" else 1
            assignments[role] = [
                BundleAssignment(0 if colocated else len(gpus) + i, width, tuple(range(width)))
                for i in range(count)
            ]
            gpus = [0] if colocated else gpus + [width] * count
    assignments |= {role: [BundleAssignment(len(gpus))] if runs else [] for role, runs in cpu_roles.items()}
    if any(cpu_roles.values()):
        gpus.append(0)
    actors = Counter(
        assignment.bundle for role_assignments in assignments.values() for assignment in role_assignments
    )
    bundles = [
        {"CPU": round(ACTOR_CPUS * actors[index], 4)} | ({"GPU": width} if width else {})
        for index, width in enumerate(gpus)
    ]
    return bundles, assignments


def _vllm_needs_a_gpu() -> bool:
    try:
        return "cpu" not in importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:  # A build for CPUs may go by another name.
        return False
