"""What a plan knows of the nodes that a job may run on."""

import importlib.util
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.operations import PoolSpec
from paceline.protocol.errors import BadInput
from paceline.services.plan.limits.feasibility import check_gpu
from paceline.workers.runtime.hardware import inspect_gpus, visible_gpus

Resources = dict[str, float]
GIB = 2**30
H100_GIB = 79.1  # what is free on an idle 80 GB card
NODE_GPUS = 8  # of a cluster that is only asked about
_RAYS_OWN = ("CPU", "GPU", "memory", "object_store_memory", "node:", "accelerator_type:", "bundle_")


@dataclass(frozen=True)
class Cluster:
    nodes: list[Resources]  # with those that are expected to come
    offered_gpus: int  # what `gpus: all` takes
    gpu_bytes: int = int(H100_GIB * GIB)  # of the smallest GPU, when it is idle
    host_bytes: float = math.inf  # of the smallest node with GPUs
    is_shared: bool = False
    has_vllm: bool = True
    advice: str = ""  # ends a refusal

    @classmethod
    def of(cls, gpus: int, pools: PoolSpec | None = None, *, node_gpus: int = NODE_GPUS) -> Self:
        """Describe a cluster that is only asked about. Its nodes have ample CPUs, and are in every pool."""
        names = [name for _, name in pools or () if name]
        plenty = dict.fromkeys(["CPU", *names], math.inf)
        widths = [min(node_gpus, gpus - first) for first in range(0, gpus, node_gpus)]
        return cls([plenty | {"GPU": width} for width in widths or [0]], gpus)

    @property
    def gpus(self) -> int:
        return total_gpus(self.nodes)

    @property
    def node_gpus(self) -> int:
        """No node has more."""
        return int(max(node.get("GPU", 0) for node in self.nodes))

    def nodes_in(self, pool: str | None) -> list[Resources]:
        return [node for node in self.nodes if pool is None or pool in node]


def this_machine(job: JobSpec) -> Cluster:
    """This is the cluster of a job that starts its own."""
    gpus = visible_gpus() if job.device != "cpu" else []
    cluster = replace(Cluster.of(len(gpus), job.pools, node_gpus=max(1, len(gpus))), has_vllm=has_vllm())
    if not gpus:
        return cluster
    hardware, advice = inspect_gpus(gpus, when_idle=True), ""
    if len({inspect_gpus([gpu]).gpu_name for gpu in gpus}) > 1:
        advice = ". This machine's GPUs differ, and the weakest counts; choose some by CUDA_VISIBLE_DEVICES"
    try:
        check_gpu(job, hardware)
    except BadInput as error:
        raise BadInput(f"{error}{advice}") from None
    return replace(cluster, gpu_bytes=hardware.gpu_bytes, host_bytes=hardware.host_bytes, advice=advice)


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def total_gpus(parts: list[Resources]) -> int:
    return int(sum(part.get("GPU", 0) for part in parts))


def count_gpus(gpus: int) -> str:
    return "1 GPU" if gpus == 1 else f"{gpus} GPUs"


def fits(bundles: list[Resources], nodes: list[Resources]) -> bool:
    free = [dict(node) for node in nodes]
    for bundle in sorted(bundles, key=lambda bundle: (-bundle.get("GPU", 0), -bundle["CPU"])):
        homes = (
            node for node in free if all(node.get(kind, 0) + 1e-6 >= need for kind, need in bundle.items())
        )
        if (home := next(homes, None)) is None:
            return False
        for kind, need in bundle.items():
            home[kind] -= need
    return True


def describe_resources(parts: list[Resources]) -> str:
    def bracket(part: Resources) -> str:
        pools = "".join(f", pool '{name}'" for name in sorted(part) if not name.startswith(_RAYS_OWN))
        cpus = "" if part.get("CPU") == math.inf else f"{part.get('CPU', 0):g} CPU, "
        return f"[{cpus}{part.get('GPU', 0):g} GPU{pools}]"

    return " + ".join(f"{count} x {kind}" for kind, count in Counter(map(bracket, parts)).items())


def describe_supply(bundles: list[Resources], nodes: list[Resources]) -> str:
    need, supply = describe_resources(bundles), describe_resources(nodes)
    return f"the job needs {need}, and the cluster's nodes have {supply}"
