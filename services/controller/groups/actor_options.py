"""Ray's options say where an actor runs, and in which environment."""

import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from paceline.protocol.config.job import Device, Precision
from paceline.services.cluster.connection import USER_HOME
from paceline.services.controller.groups.faults import EventReporter
from paceline.services.controller.groups.placement import Reservation, reserve
from paceline.services.plan.layout import ACTOR_CPUS, BundleAssignment, Layout, Role
from paceline.services.plan.plan import Plan
from paceline.workers.runtime.importing import IN_ACTOR

_ALLOCATOR = {
    "cuda": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},  # Rows differ in length.
    # glibc would hand large tensors back to the system, and fault every page in again at the next step.
    "cpu": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
}
_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking a process that runs Ray's threads can deadlock.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The cores are shared with the other roles.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Else a CPU replica starts a third process for its one rank.
}
# Ray runs 1,000 calls of an async actor at once. That many would keep out a weight update or a heartbeat.
_ASYNC_CALLS = 10**6


def vllm_environment(device: Device, precision: Precision) -> dict[str, str]:
    if device == "cpu":
        # Even an eager engine compiles a few helpers, which on a CPU takes g++ and half a minute.
        return _VLLM | {"TORCHDYNAMO_DISABLE": "1"}
    if precision == "float32":  # Triton and cuDNN would round the factors of its products to 10 bits.
        return _VLLM | {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
    return _VLLM


def actor_options(
    role: Role, assignment: BundleAssignment, plan: Plan, layout: Layout, reservation: Reservation
) -> dict[str, Any]:
    # Ray would give an actor one thread. On a CPU, the ranks of the role whose turn it is share all cores.
    ranks = len(layout.assignments[role]) * (plan.job.rollout.tensor if role == "rollout" else 1)
    if role in ("trainer", "critic"):  # These two have their turns together.
        ranks = len(layout.assignments["trainer"]) + len(layout.assignments.get("critic", ()))
    threads = max(1, reservation.node_cpus[assignment.bundle] // ranks)
    gpu_ids = [reservation.hardware[assignment.bundle].gpu_ids[gpu] for gpu in assignment.gpus]
    environment = {
        "OMP_NUM_THREADS": str(min(threads, 4) if gpu_ids else threads),
        # Ray would put two fractional actors of a wide bundle on the same GPU.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        IN_ACTOR: role,
    } | plan.code.environment
    if USER_HOME in os.environ:
        environment["HOME"] = os.environ[USER_HOME]
    if role not in ("rollout", "reward", "world", "gateway"):
        environment |= _ALLOCATOR[layout.device]
    if role == "rollout":
        environment |= vllm_environment(layout.device, layout.precision)
        if layout.transport == "nccl" and layout.colocated:
            environment["NCCL_HOSTID"] = uuid.uuid4().hex  # NCCL refuses two ranks on one GPU of one host.
    return {
        "num_cpus": ACTOR_CPUS,
        "num_gpus": assignment.gpu_claim,
        "scheduling_strategy": reservation.strategy(assignment.bundle),
        "runtime_env": {"env_vars": environment},
    } | ({"max_concurrency": _ASYNC_CALLS} if role in ("rollout", "reward", "world", "gateway") else {})


@asynccontextmanager
async def replica_options(
    plan: Plan, layout: Layout, reservation: Reservation, report: EventReporter, rank: int
) -> AsyncIterator[Callable[[], Awaitable[dict[str, Any]]]]:
    """A placement group cannot grow, so a replica beyond the job's first ones gets one of its own."""
    assignments, seconds = layout.assignments["rollout"], plan.job.timeouts.start
    assignment = assignments[min(rank, len(assignments) - 1)]

    async def options() -> dict[str, Any]:
        await reservation.settle(seconds, [assignment.bundle])
        return actor_options("rollout", assignment, plan, layout, reservation)

    def on_wait(message: str) -> None:
        report("warning", "scale", f"rollout replica {rank} is {message}")

    async with AsyncExitStack() as stack:
        if rank >= len(assignments):
            bundle, assignment = (
                layout.bundles[assignment.bundle] | {"CPU": ACTOR_CPUS},
                assignment._replace(bundle=0),
            )
            reservation = await stack.enter_async_context(
                reserve([bundle], seconds, on_wait, is_patient=True)
            )
        yield options
