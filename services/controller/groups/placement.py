"""All of a job's resources are reserved at once, as one placement group."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Annotated, Any

import ray
from pydantic import Field, TypeAdapter, ValidationError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.messages import Hardware
from paceline.services.plan.layout import Resources
from paceline.workers.runtime.hardware import inspect_gpus

_PATIENCE_SECONDS = 5  # before saying that the job waits
AUTOSCALER_NODES = "PACELINE_AUTOSCALER_NODES"
_NODES = TypeAdapter(list[dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]])


class Reservation:
    def __init__(self, group: Any, bundles: list[Resources]) -> None:
        self._group, self._bundles = group, bundles
        self._nodes: dict[int, str] = {}  # by bundle, as are these:
        self.node_cpus: dict[int, int] = {}
        self.hardware: dict[int, Hardware] = {}  # for those with GPUs

    @property
    def gpu_capacity(self) -> int | None:
        """Return the free bytes of the fullest GPU, or None on the CPU."""
        return min((bundle.gpu_bytes for bundle in self.hardware.values()), default=None)

    def strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._group, bundle)

    async def settle(self, seconds: float, wanted: Collection[int] | None = None) -> None:
        """Wait for these bundles, or all, to lie on live nodes. Ray moves those of a lost node by itself."""
        wanted = range(len(self._bundles)) if wanted is None else wanted
        try:
            async with asyncio.timeout(seconds):
                while True:
                    cpus = {n["NodeID"]: int(n["Resources"].get("CPU", 1)) for n in ray.nodes() if n["Alive"]}
                    homes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
                    if all(homes[index] in cpus for index in wanted):
                        break
                    await asyncio.sleep(0.5)
                moved = [index for index in wanted if homes[index] != self._nodes.get(index)]
                await asyncio.gather(*(self._inspect(i) for i in moved if "GPU" in self._bundles[i]))
                self._nodes |= {index: homes[index] for index in moved}
                self.node_cpus |= {index: cpus[homes[index]] for index in moved}
        except TimeoutError:
            need = _describe([self._bundles[index] for index in wanted])
            raise JobFailed(f"no live nodes held {need} within timeouts.start: {seconds:g} s") from None

    async def _inspect(self, index: int) -> None:
        task = ray.remote(lambda: inspect_gpus([str(gpu) for gpu in ray.get_gpu_ids()]))
        options = {"num_gpus": self._bundles[index]["GPU"], "scheduling_strategy": self.strategy(index)}
        try:
            self.hardware[index] = await task.options(num_cpus=0, **options).remote()
        except ray.exceptions.RayError as error:
            raise JobFailed(f"a GPU node did not answer: {getattr(error, 'cause', error)}") from error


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
        except TimeoutError:
            raise JobFailed(
                f"no resources came free within timeouts.start: {seconds:g} s; {situation}"
            ) from None
        await (reservation := Reservation(group, bundles)).settle(seconds)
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
    """GPUs that an autoscaler could add count too."""
    possible = sum(node.get("GPU", 0) for node in _autoscaler_nodes(1024))
    return max(ray.cluster_resources().get("GPU", 0), possible)


def _autoscaler_nodes(enough: int) -> list[Resources]:
    """Ray's own autoscaler, which KubeRay runs, does not report its node types. They must be named."""
    config = ray._private.state.state.get_cluster_config()
    try:
        named = _NODES.validate_json(os.environ.get(AUTOSCALER_NODES) or "[]")
    except ValidationError:
        example = '[{"CPU": 8, "GPU": 1, "count": 4}]'
        raise BadInput(f"{AUTOSCALER_NODES} must list each kind of node, as in {example}") from None
    kinds = [(dict(kind.resources), kind.max_count) for kind in (config.node_group_configs if config else [])]
    kinds += [(node, int(node.pop("count", -1))) for node in named]
    return [node for node, most in kinds for _ in range(enough if most < 0 else min(most, enough))]


def _describe(parts: list[Resources]) -> str:
    def bracket(part: Resources) -> str:
        rays_own = ("CPU", "GPU", "memory", "object_store_memory", "node:", "accelerator_type:", "bundle_")
        pools = "".join(f", pool '{name}'" for name in sorted(part) if not name.startswith(rays_own))
        return f"[{part.get('CPU', 0):g} CPU, {part.get('GPU', 0):g} GPU{pools}]"

    return " + ".join(f"{count} x {kind}" for kind, count in Counter(map(bracket, parts)).items())
