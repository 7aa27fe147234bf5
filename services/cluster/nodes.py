"""A cluster's nodes are those that run, and those that are expected to come."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Annotated, Any

import ray
from pydantic import Field, TypeAdapter, ValidationError
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.protocol.errors import BadInput
from paceline.services.plan.limits.cluster import Resources

AUTOSCALER_NODES = "PACELINE_AUTOSCALER_NODES"
REPLACEMENT_SECONDS = 3600  # For this long, a node that was lost is expected back.
_MOST_OF_A_KIND = 1024
_NODE_SECONDS = 90
_NODES = TypeAdapter(list[dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]])


def live_nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def lost_nodes() -> list[Resources]:
    """List the nodes that went lately, and that no node of their kind has replaced yet."""
    # `ray.nodes` leaves out what a dead node had.
    nodes = list(ray._private.worker.global_worker.gcs_client.get_all_node_info().values())
    newcomers, lost = sorted(nodes, key=lambda node: node.start_time_ms), []
    for node in sorted(
        (node for node in nodes if node.state == node.DEAD), key=lambda node: node.end_time_ms
    ):
        # A replacement may start before Ray notices the loss, but not along with the node that it replaces.
        since = (node.start_time_ms + node.end_time_ms) / 2
        heir = next(
            (new for new in newcomers if new.start_time_ms > since and _kind(new) == _kind(node)), None
        )
        if heir is not None:
            newcomers.remove(heir)
        elif time.time() - node.end_time_ms / 1000 < REPLACEMENT_SECONDS:
            lost.append(_kind(node))
    return lost


def declared_nodes(unlimited: int = _MOST_OF_A_KIND) -> list[Resources]:
    """Ray's own autoscaler, which KubeRay runs, does not report its node types. They must be named.

    A kind without a count stands for `unlimited` nodes.
    """
    config = ray._private.state.state.get_cluster_config()
    try:
        named = _NODES.validate_json(os.environ.get(AUTOSCALER_NODES) or "[]")
    except ValidationError:
        example = '[{"CPU": 64, "GPU": 8, "count": 4}]'
        raise BadInput(f"{AUTOSCALER_NODES} must list each kind of node, as in {example}") from None
    kinds = [(dict(kind.resources), kind.max_count) for kind in (config.node_group_configs if config else [])]
    kinds += [(node, int(node.pop("count", -1))) for node in named]
    return [
        node for node, most in kinds for _ in range(min(unlimited if most < 0 else most, _MOST_OF_A_KIND))
    ]


async def on_node(node: str, function: Callable[..., Any], *args: Any) -> Any:
    """Run `function` in a task there. Return None if the node does not answer."""
    options = {
        "num_cpus": 0,
        "max_retries": 0,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node, False),
    }
    try:
        async with asyncio.timeout(_NODE_SECONDS):
            return await ray.remote(function).options(**options).remote(*args)
    except (RayError, TimeoutError):
        return None


async def read_on_node(node: str, read: Callable[..., int], *args: Any) -> int | None:
    """A task takes a second to start, which a quick look at this process's own node does not need."""
    if node == ray.get_runtime_context().get_node_id():
        return read(*args)
    return await on_node(node, read, *args)


def _kind(node: Any) -> Resources:
    """Leave out what differs between a node and its replacement."""
    own = ("node:", "memory", "object_store_memory")
    return {name: amount for name, amount in node.resources_total.items() if not name.startswith(own)}
