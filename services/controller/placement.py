"""Reserving all of a job's resources at once, as one placement group."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from protocol.errors import BadInput, JobFailed
from protocol.messages import Hardware
from services.controller.layout import Resources
from workers.hardware import inspect_gpus

_PATIENCE_SECONDS = 5  # before saying that the job waits


@dataclass(frozen=True)
class Reservation:
    group: Any
    node_cpus: list[int]  # by bundle
    hardware: dict[int, Hardware]  # by bundle, for those with GPUs

    @property
    def card_bytes(self) -> int | None:
        """Free on the fullest GPU; None on the CPU."""
        return min((card.gpu_bytes for card in self.hardware.values()), default=None)

    def strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.group, bundle)


@asynccontextmanager
async def reserve(
    bundles: list[Resources], seconds: float, on_wait: Callable[[str], None], *, is_patient: bool = False
) -> AsyncIterator[Reservation]:
    """Ray would wait forever, and in silence, for bundles that no node can hold."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    situation = f"the job needs {_describe(bundles)}, and the cluster's nodes have {_describe(nodes)}"
    if not fits(bundles, nodes) and not fits(bundles, _autoscaler_nodes(len(bundles))):
        raise BadInput(f"{situation}; each bracket of the job must fit on one node")
    group = ray.util.placement_group(bundles, strategy="PACK")
    try:
        ready = asyncio.ensure_future(group.ready())
        await asyncio.wait([ready], timeout=min(_PATIENCE_SECONDS, seconds))
        if not ready.done():
            on_wait(f"waiting for {'other jobs' if fits(bundles, nodes) else 'the autoscaler'}: {situation}")
        try:
            async with asyncio.timeout(None if is_patient else max(seconds - _PATIENCE_SECONDS, 0.1)):
                await ready
            async with asyncio.timeout(seconds):
                reservation = await _inspect(group, bundles)
        except TimeoutError:
            raise JobFailed(
                f"no resources came free within timeouts.start: {seconds:g} s; {situation}"
            ) from None
        yield reservation
    finally:
        ray.util.remove_placement_group(group)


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


def cluster_gpus() -> float:
    """Counting those that an autoscaler could add."""
    possible = sum(node.get("GPU", 0) for node in _autoscaler_nodes(1024))
    return max(ray.cluster_resources().get("GPU", 0), possible)


def _autoscaler_nodes(enough: int) -> list[Resources]:
    config = ray._private.state.state.get_cluster_config()
    return [
        dict(kind.resources)
        for kind in (config.node_group_configs if config else [])
        for _ in range(enough if kind.max_count < 0 else min(kind.max_count, enough))
    ]


async def _inspect(group: Any, bundles: list[Resources]) -> Reservation:
    cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 1)) for node in ray.nodes()}
    homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    task = ray.remote(lambda: inspect_gpus([str(gpu) for gpu in ray.get_gpu_ids()]))
    asked = {
        index: task.options(
            num_cpus=0,
            num_gpus=bundle["GPU"],
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote()
        for index, bundle in enumerate(bundles)
        if "GPU" in bundle
    }
    try:
        hardware = {index: await answer for index, answer in asked.items()}
    except ray.exceptions.RayError as error:
        raise JobFailed(f"a GPU node did not answer: {getattr(error, 'cause', error)}") from error
    return Reservation(group, [cpus[homes[index]] for index in range(len(bundles))], hardware)


def _describe(parts: list[Resources]) -> str:
    def bracket(part: Resources) -> str:
        rays_own = ("CPU", "GPU", "memory", "object_store_memory", "node:", "accelerator_type:", "bundle_")
        pools = "".join(f", pool '{name}'" for name in sorted(part) if not name.startswith(rays_own))
        return f"[{part.get('CPU', 0):g} CPU, {part.get('GPU', 0):g} GPU{pools}]"

    return " + ".join(f"{count} x {kind}" for kind, count in Counter(map(bracket, parts)).items())
