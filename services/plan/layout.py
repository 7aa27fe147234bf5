"""A layout resolves a job's `auto` settings against a cluster, and assigns every actor to a bundle."""

import importlib.metadata
import math
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

from paceline.protocol.config.engines import Device, EngineSpec, Precision
from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.config.rollout import MAX_REPLICAS, RolloutEngineName, Transport
from paceline.protocol.errors import BadInput
from paceline.services.plan.limits.cluster import Cluster, Resources, count_gpus, fits, total_gpus
from paceline.services.plan.limits.feasibility import BEYOND_VLLM, check_offload
from paceline.workers.hf.routers import REPLAYED_ARCHITECTURES
from paceline.workers.hf.shape import ModelShape

Role = Literal[EngineRole, "rollout", "reward", "environment", "gateway"]
# A claim, not a limit: roles mostly take turns, and each then uses all of its node's cores.
ACTOR_CPUS = 0.2
SHARED_GPU = 0.25
POOL_CLAIM = 0.001  # A pool's resource marks nodes, and should never run out.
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
    waiting_gpus: int = 0  # that only train, and so wait while the others sample
    replays_routes: bool = False
    split_engines: int = 0  # that would fit one node, and may lie on several

    @property
    def gpus(self) -> int:
        return total_gpus(self.bundles)

    @property
    def widest_bundle(self) -> int:
        return max(total_gpus([bundle]) for bundle in self.bundles)

    @property
    def shares_gpus(self) -> bool:
        return self.device == "cuda" and self.colocated

    def describe(self, job: JobSpec) -> str:
        placement = "colocated" if self.colocated else "separate"
        where = f"{count_gpus(self.gpus)}, {placement}" if self.gpus else "CPU"
        splits: dict[Role, str] = {
            role: f" ({spec.parallel.describe()})"
            for role, spec in job.engines().items()
            if spec.parallel.ranks > 1
        }
        if job.rollout.tensor > 1:
            splits["rollout"] = f" (tensor {job.rollout.tensor})"
        roles = ", ".join(
            f"{len(own)} {role}{splits.get(role, '')}" for role, own in self.assignments.items() if own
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


def pauses_rollout(job: JobSpec, layout: Layout) -> bool:
    """Tell whether a rollout engine that runs ahead waits while the trainer works.

    Two processes on a GPU only take turns at it, and samples that wait then join the next ones in a fuller
    batch. Episodes never wait, as their tools would stand still too.
    """
    runs_ahead = job.rollout.max_staleness > 0 and not job.rollout.has_episodes
    return runs_ahead and layout.colocated and layout.rollout_engine == "vllm"


def compiles(spec: EngineSpec, shape: ModelShape, device: Device) -> bool:
    return device == "cuda" and shape.on_torchtitan if spec.compile is None else spec.compile


def device_of(job: JobSpec, has_gpus: bool) -> Device:
    if job.device != "auto":
        return job.device
    return "cuda" if has_gpus or job.gpus != "auto" else "cpu"


def precision_of(job: JobSpec, device: Device) -> Precision:
    if job.precision != "auto":
        return job.precision
    return "bfloat16" if device == "cuda" else "float32"


def placements(job: JobSpec) -> list[bool]:
    """Say whether the roles may be colocated, or separate, or both. The better comes first."""
    if job.pools.are_apart or job.placement != "auto":
        return [job.placement == "colocated"]
    return [False, True] if job.rollout.max_staleness else [True, False]


def make_layout(
    job: JobSpec,
    cluster: Cluster,
    *,
    architecture: str = "",
    has_experts: bool = False,
    colocated: bool | None = None,
    has_trainer: bool = True,
) -> Layout:
    """Lay the job out with its degrees as they stand. Unless told, it colocates the roles if it may."""
    device = device_of(job, cluster.gpus > 0)
    precision = precision_of(job, device)
    counts: dict[Role, int] = {"trainer": 0, "reference": 0}
    counts.update((role, engine.parallel.ranks) for role, engine in job.engines().items())
    counts["rollout"] = job.rollout.replicas if job.algorithm.is_online else 0
    if not has_trainer:
        counts["trainer"] = 0
    if colocated is None:
        colocated = any(placements(job))
    check_offload(job, on_cpu=device == "cpu", separate=not colocated)
    rollout_engine, warnings = _choose_rollout_engine(job, architecture, device, cluster.has_vllm)
    if (rollout_engine, precision) == ("vllm", "float32") and _vllm_lacks_float32(architecture, device):
        reason = f"vLLM runs '{architecture}' only in bfloat16"
        if job.rollout.needs_vllm:
            raise BadInput(
                f"the 'rollout' settings need vLLM, but {reason}; "
                "set precision: bfloat16, or leave rollout.engine, tensor and cache_gib unset"
            )
        rollout_engine, warnings = "transformers", [f"sampling with transformers, as {reason}"]
    if (rollout_engine, device) == ("vllm", "cpu") and job.rollout.kept_tokens:
        raise BadInput(
            "rollout.top_k and top_p need the ids that each token was drawn from, which vLLM reports only "
            "on a GPU; leave rollout.engine, tensor, cache_gib and vllm unset"
        )
    replays = (
        has_experts and has_trainer and job.algorithm.is_online and job.rollout.routing_replay is not False
    )
    if replays and (obstacle := _why_no_replay(job, architecture, rollout_engine, device)):
        if job.rollout.routing_replay:
            raise BadInput(f"rollout.routing_replay is set, but {obstacle}")
        replays = False
        if precision == "bfloat16":
            warnings.append(f"the trainer may choose other experts than those that sampled, as {obstacle}")
    transport = _choose_transport(job, device, colocated)
    if transport == "nccl" and colocated:
        warnings.append(
            "NCCL between ranks on one GPU goes through sockets; sync.transport: ipc is far faster"
        )
    waiting = _waiting_gpus(counts, job.rollout.tensor) if device == "cuda" and colocated else 0
    if waiting:
        warnings.append(
            f"only {counts['trainer'] - waiting} of the trainer's {counts['trainer']} GPUs will sample, "
            "while the others wait; see rollout.replicas and rollout.tensor"
        )
    if device == "cuda" and has_trainer and counts["rollout"] > job.groups_in_flight:
        warnings.append(
            f"only {job.groups_in_flight} of the {counts['rollout']} replicas will sample, as each takes "
            "whole groups; raise prompts_per_step"
        )
    # The widest bundles that the nodes can hold keep the most ranks on the fast links within a node.
    widths = range(max(1, cluster.node_gpus), 0, -1) if device == "cuda" else [0]
    ways = (_assign_bundles(job, counts, colocated, width, cluster.node_gpus) for width in widths)
    widest = next(ways)
    bundles, assignments = next((way for way in chain([widest], ways) if fits(way[0], cluster.nodes)), widest)
    node = max((each.get("GPU", 0) for each in cluster.nodes_in(job.pools.trainer)), default=0)
    split = [
        role
        for role in job.engines()
        if device == "cuda" and counts[role] <= node and len({each.bundle for each in assignments[role]}) > 1
    ]
    warnings += (
        f"the {role}'s {counts[role]} ranks may lie on several nodes, which is slower; see {role}.parallel"
        for role in split
    )
    return Layout(
        device,
        precision,
        rollout_engine,
        colocated,
        transport,
        bundles,
        assignments,
        warnings,
        waiting,
        replays,
        len(split),
    )


def _cpu_roles(job: JobSpec) -> dict[Role, bool]:
    """These roles run a user's code, or serve it."""
    return {
        "reward": bool(job.function_rewards),
        "environment": job.rollout.has_episodes,
        "gateway": bool(job.rollout.agent),
    }


def _waiting_gpus(counts: dict[Role, int], tensor: int) -> int:
    """A colocated rollout engine reads its weights from the trainer rank on its own GPU."""
    sampling, training = counts["rollout"] * tensor, counts["trainer"]
    if 0 < training < sampling:
        raise BadInput(
            f"placement: colocated needs a trainer rank on each of the rollout engine's {sampling} GPUs, "
            f"and trainer.parallel gives {training}"
        )
    return training - sampling if sampling and training else 0


def _choose_rollout_engine(
    job: JobSpec, architecture: str, device: Device, has_vllm: bool
) -> tuple[RolloutEngineName, list[str]]:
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


def _why_no_replay(job: JobSpec, architecture: str, engine: RolloutEngineName, device: Device) -> str | None:
    if architecture not in REPLAYED_ARCHITECTURES:
        return f"the routers of '{architecture}' cannot be replayed"
    if engine == "vllm" and device == "cpu":
        return "vLLM reports no experts on a CPU"
    if engine == "vllm" and job.rollout.vllm.enable_prefix_caching is False:
        return "vLLM reports no experts without prefix caching"
    return None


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
    job: JobSpec, counts: dict[Role, int], colocated: bool, width: int, node_gpus: int
) -> tuple[list[Resources], dict[Role, list[BundleAssignment]]]:
    """A bundle lies on one node, and Ray promises nothing more. So neighbouring ranks share a bundle.

    It has up to `width` GPUs, or more if a tensor-parallel group needs them. On the CPU, `width` is 0.
    """
    assignments: dict[Role, list[BundleAssignment]] = {role: [] for role in counts}
    gpus: list[int] = []  # per bundle
    spans = {role: job.rollout.tensor if role == "rollout" else 1 for role in counts}  # of one actor
    groups: dict[Role, int] = {
        role: spec.parallel.tensor
        for role, spec in job.engines().items()
        if spec.parallel.tensor <= node_gpus
    }
    for sharing in [list(counts)] if colocated else [[role] for role in counts]:
        first, total = len(gpus), max(counts[role] * spans[role] for role in sharing)
        if not width:
            for role in sharing:
                assignments[role] = [
                    BundleAssignment(0 if colocated else first + i) for i in range(counts[role])
                ]
            gpus += [0] * (1 if colocated else counts[sharing[0]])
            continue
        group = math.lcm(*(groups.get(role, spans[role]) for role in sharing))
        size = width if total <= width else max(group, width - width % group)
        if sharing == ["rollout"]:  # A replica that is added later copies the bundle of one.
            size = group
        gpus += [min(size, total - start) for start in range(0, total, size)]
        for role in sharing:
            span = spans[role]
            claim = min(SHARED_GPU, 1 / len(counts)) if colocated else span
            places = (divmod(index * span, size) for index in range(counts[role]))
            assignments[role] = [
                BundleAssignment(first + bundle, claim, tuple(range(gpu, gpu + span)))
                for bundle, gpu in places
            ]
    cpu_roles = _cpu_roles(job)
    assignments |= {role: [BundleAssignment(len(gpus))] if runs else [] for role, runs in cpu_roles.items()}
    if any(cpu_roles.values()):
        gpus.append(0)
    return _bundles(job, gpus, assignments), assignments


def _bundles(
    job: JobSpec, gpus: list[int], assignments: dict[Role, list[BundleAssignment]]
) -> list[Resources]:
    bundles: list[Resources] = [{"CPU": 0} | ({"GPU": width} if width else {}) for width in gpus]
    pools = {"rollout": job.pools.rollout} | dict.fromkeys(_cpu_roles(job), job.pools.episodes)
    for role, own in assignments.items():
        for assignment in own:
            bundle = bundles[assignment.bundle]
            bundle["CPU"] = round(bundle["CPU"] + ACTOR_CPUS, 4)
            if pool := pools.get(role, job.pools.trainer):
                bundle[pool] = POOL_CLAIM
    return bundles


def _vllm_needs_a_gpu() -> bool:
    try:
        return "cpu" not in importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:  # A build for CPUs may go by another name.
        return False
