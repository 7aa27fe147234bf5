"""A job is laid out for its cluster, and all of its resources are reserved as one placement group."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.messages import Hardware
from paceline.services.cluster.nodes import declared_nodes, live_nodes, lost_nodes, read_on_node
from paceline.services.plan.layout import ACTOR_CPUS, POOL_CLAIM, Layout, device_of, make_layout
from paceline.services.plan.limits.cluster import (
    Cluster,
    Resources,
    describe_resources,
    describe_supply,
    fits,
    has_vllm,
    this_machine,
    total_gpus,
)
from paceline.services.plan.limits.feasibility import check_gpu
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.plan import Plan
from paceline.services.plan.search.advice import plan_cluster
from paceline.services.plan.search.layouts import Search, layout_keys
from paceline.workers.runtime.hardware import free_host_bytes, inspect_gpus, visible_gpus

KEEP_VISIBLE_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
_PATIENCE_SECONDS = 5  # before saying that the job waits
_WAS_ON_GPUS = "and the run was on GPUs before (device: cpu would go on without them)"


async def lay_out(
    plan: Plan,
    on_wait: Callable[[str], None],
    *,
    is_shared: bool,
    is_patient: bool = False,
    has_trainer: bool = True,
    was_on_gpus: bool = False,
) -> tuple[Plan, Layout]:
    """Return the plan with its derived keys filled in, and its layout on this cluster."""
    job = plan.job
    cluster = await _survey(job, on_wait, is_patient, was_on_gpus) if is_shared else this_machine(job)
    if device_of(job, cluster.gpus > 0) == "cpu":
        if was_on_gpus and job.device == "auto":
            raise BadInput(f"this machine shows no GPU, {_WAS_ON_GPUS}")
        shape = plan.model.shape
        layout = make_layout(
            job,
            cluster,
            architecture=shape.architecture,
            has_experts=bool(shape.experts),
            has_trainer=has_trainer,
        )
    elif has_trainer:
        job, layout, _ = await asyncio.to_thread(
            plan_cluster, MemoryInputs.of(plan), cluster, plan.layout_keys
        )
    else:  # The advice is about layouts for training.
        job, layout, _ = Search(MemoryInputs.of(plan), cluster, has_trainer=False).choose()
    return replace(plan, job=job, layout_keys=layout_keys(job, layout)), layout


async def _survey(
    job: JobSpec, on_wait: Callable[[str], None], is_patient: bool, was_on_gpus: bool
) -> Cluster:
    """A layout depends on the size of the GPUs, so this waits until a node can be asked."""
    pool, has_gpus = job.pools.trainer, total_gpus([*_running_nodes(), *declared_nodes()]) > 0
    if device_of(job, has_gpus or was_on_gpus) == "cpu":
        return Cluster(_running_nodes(), 0, is_shared=True, has_vllm=has_vllm())
    if not (found := await _inspect_nodes(job)):
        one_gpu = {"CPU": ACTOR_CPUS, "GPU": 1} | ({pool: POOL_CLAIM} if pool else {})
        # A head that has been replaced knows nothing of the nodes that have yet to join it again.
        unknown = f"a GPU node, as none is known, {_WAS_ON_GPUS}" if was_on_gpus and not has_gpus else None
        async with reserve([one_gpu], job.timeouts.start, on_wait, is_patient=is_patient, unknown=unknown):
            found = await _inspect_nodes(job)
    if not found:
        raise JobFailed("no node with GPUs answered")
    for hardware in found:
        try:
            check_gpu(job, hardware)
        except BadInput as error:
            raise BadInput(
                f"on a node of the cluster, {error}; 'pools' keeps a job off other nodes"
            ) from None
    running = _running_nodes()
    offers = ([node for node in nodes if _offers(node, job)] for nodes in (running, declared_nodes(0)))
    return Cluster(
        nodes=max(running, declared_nodes(), key=total_gpus),
        offered_gpus=max(map(total_gpus, offers)),
        gpu_bytes=min(hardware.gpu_bytes for hardware in found),
        host_bytes=min(hardware.host_bytes for hardware in found),
        is_shared=True,
        has_vllm=has_vllm(),
    )


def _running_nodes() -> list[Resources]:
    """A node that is being replaced still counts."""
    return [*live_nodes().values(), *lost_nodes()]


def _offers(node: Resources, job: JobSpec) -> bool:
    pools = job.pools
    return "GPU" in node and (not pools.trainer or pools.trainer in node or pools.rollout in node)


async def _inspect_nodes(job: JobSpec) -> list[Hardware]:
    """Other jobs may hold the GPUs, so these tasks claim none. A node that goes meanwhile is left out."""
    task = ray.remote(lambda: inspect_gpus(visible_gpus(), when_idle=True))

    async def inspect(node: str) -> Hardware | None:
        options = {"num_cpus": 0, "runtime_env": {"env_vars": KEEP_VISIBLE_GPUS}}
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        try:
            async with asyncio.timeout(job.timeouts.start):
                return await task.options(scheduling_strategy=strategy, **options).remote()
        except ray.exceptions.RayTaskError as error:
            raise JobFailed(f"a GPU node did not answer: {error.cause}") from error
        except (ray.exceptions.RayError, TimeoutError):
            return None

    nodes = [node for node, resources in live_nodes().items() if _offers(resources, job)]
    return [hardware for hardware in await asyncio.gather(*map(inspect, nodes)) if hardware]


class Reservation:
    def __init__(self, group: Any, bundles: list[Resources], is_patient: bool) -> None:
        self._group, self._bundles, self._is_patient = group, bundles, is_patient
        self._settling = asyncio.Lock()
        self.nodes: dict[int, str] = {}  # by bundle, as are these:
        self.node_cpus: dict[int, int] = {}
        self.hardware: dict[int, Hardware] = {}  # for those with GPUs
        self.host_capacity = math.inf

    @property
    def gpu_capacity(self) -> int | None:
        """Return the free bytes of the fullest GPU, or None on the CPU."""
        return min((bundle.gpu_bytes for bundle in self.hardware.values()), default=None)

    async def measure_hosts(self) -> None:
        """Find the free bytes of the fullest node with GPUs or, on the CPU, of all nodes together."""
        if self.hardware:
            self.host_capacity = min(bundle.host_bytes for bundle in self.hardware.values())
            return
        free = await asyncio.gather(
            *(read_on_node(node, free_host_bytes) for node in set(self.nodes.values()))
        )
        self.host_capacity = sum(math.inf if each is None else each for each in free)

    def strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._group, bundle)

    async def settle(self, seconds: float, wanted: Collection[int] | None = None) -> None:
        """Wait for these bundles, or all, to lie on live nodes. Ray moves those of a lost node by itself."""
        wanted = range(len(self._bundles)) if wanted is None else wanted
        try:
            async with asyncio.timeout(None if self._is_patient else seconds):
                while True:
                    nodes, homes = (
                        live_nodes(),
                        ray.util.placement_group_table(self._group)["bundles_to_node_id"],
                    )
                    if all(homes[index] in nodes for index in wanted):
                        break
                    await asyncio.sleep(0.5)
                # An inspection needs all GPUs of its bundle, so none may follow an actor's start there.
                async with self._settling:
                    moved = [index for index in wanted if homes[index] != self.nodes.get(index)]
                    await asyncio.gather(*(self._inspect(i) for i in moved if "GPU" in self._bundles[i]))
                    self.nodes |= {index: homes[index] for index in moved}
                    self.node_cpus |= {index: int(nodes[homes[index]].get("CPU", 1)) for index in moved}
        except TimeoutError:
            need = describe_resources([self._bundles[index] for index in wanted])
            raise JobFailed(f"no live nodes held {need} within timeouts.start: {seconds:g} s") from None

    async def _inspect(self, index: int) -> None:
        # Ray lists them in any order, and tensor-parallel ranks should get neighbours.
        task = ray.remote(lambda: inspect_gpus(sorted(map(str, ray.get_gpu_ids()))))
        options = {"num_gpus": self._bundles[index]["GPU"], "scheduling_strategy": self.strategy(index)}
        try:
            self.hardware[index] = await task.options(num_cpus=0, **options).remote()
        except ray.exceptions.RayError as error:
            raise JobFailed(f"a GPU node did not answer: {getattr(error, 'cause', error)}") from error


@asynccontextmanager
async def reserve(
    bundles: list[Resources],
    seconds: float,
    on_wait: Callable[[str], None],
    *,
    is_patient: bool = False,
    unknown: str | None = None,
) -> AsyncIterator[Reservation]:
    """Ray would wait forever, and in silence, for bundles that no node can hold.

    They are refused, unless `unknown` describes a node that is expected all the same.
    """
    nodes, running = list(live_nodes().values()), _running_nodes()
    situation = describe_supply(bundles, nodes)
    if fits(bundles, nodes):
        awaited = "other jobs"
    elif fits(bundles, running):
        awaited = "a lost node's replacement"
        if live := total_gpus(nodes):
            situation += f"; if none will come, start the job with gpus={live} or fewer"
    elif fits(bundles, declared_nodes()):
        awaited = "the autoscaler"
    elif unknown:
        awaited = unknown
    else:
        raise BadInput(f"{situation}; each bracket of the job must fit on one node")
    group = ray.util.placement_group(bundles, strategy="PACK")
    try:
        ready = asyncio.ensure_future(group.ready())
        await asyncio.wait([ready], timeout=min(_PATIENCE_SECONDS, seconds))
        if not ready.done():
            on_wait(f"waiting for {awaited}: {situation}")
        try:
            async with asyncio.timeout(None if is_patient else max(seconds - _PATIENCE_SECONDS, 0.1)):
                await ready
        except TimeoutError:
            raise JobFailed(
                f"no resources came free within timeouts.start: {seconds:g} s; {situation}"
            ) from None
        await (reservation := Reservation(group, bundles, is_patient)).settle(seconds)
        await reservation.measure_hosts()
        yield reservation
    finally:
        ray.util.remove_placement_group(group)
