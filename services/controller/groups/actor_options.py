"""Ray's options say where an actor runs, and in which environment."""

import os
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import huggingface_hub
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.protocol.config.engines import Device, Precision
from paceline.protocol.config.secret_options import named_variables
from paceline.protocol.redaction import remember_secret
from paceline.services.cluster.connection import USER_HOME
from paceline.services.cluster.nodes import live_nodes
from paceline.services.controller.groups.faults import EventReporter
from paceline.services.controller.groups.placement import KEEP_VISIBLE_GPUS, Reservation, reserve
from paceline.services.plan.layout import ACTOR_CPUS, BundleAssignment, Layout, Role
from paceline.services.plan.plan import Plan
from paceline.workers.actors.logging_actor import Variables
from paceline.workers.runtime.importing import IN_ACTOR

# glibc would hand large tensors back to the system, and fault every page in again at the next step.
_CPU_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# Idle OpenMP threads would spin for milliseconds, on cores that a role beside them needs, as in a sync.
_CPU_THREADS = {"GOMP_SPINCOUNT": "20000"}
_GPU_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")  # torch reads either.
_VLLM = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking a process that runs Ray's threads can deadlock.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The cores are shared with the other roles.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Else a CPU replica starts a third process for its one rank.
}
_VLLM_ON_GPUS = {
    # FlashInfer's kernels need nvcc. The workers hide the package, and vLLM must not count on it.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # Tensor-parallel ranks cannot share expandable segments, which many machines turn on for all programs.
    **dict.fromkeys(_GPU_ALLOCATOR, "expandable_segments:False"),
}
_USER_CODE_ROLES = ("reward", "environment")
_ASYNC_ROLES = ("rollout", "gateway", *_USER_CODE_ROLES)  # The others are engines.
_STORAGE = ("AWS_", "AZURE_STORAGE_", "FSSPEC_", "GOOGLE_APPLICATION_CREDENTIALS")
_QUOTED_NAME = re.compile(rb"""["']([A-Z][A-Z0-9_]+)["']""")
# Ray runs 1,000 calls of an async actor at once. That many would keep out a weight update or a heartbeat.
_ASYNC_CALLS = 10**6


def vllm_environment(device: Device, precision: Precision) -> dict[str, str]:
    if device == "cpu":
        # Even an eager engine compiles a few helpers, which on a CPU takes g++ and half a minute.
        return _VLLM | {"TORCHDYNAMO_DISABLE": "1"}
    if precision == "float32":  # Triton and cuDNN would round the factors of its products to 10 bits.
        return _VLLM | _VLLM_ON_GPUS | {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
    return _VLLM | _VLLM_ON_GPUS


def _engine_environment(device: Device) -> dict[str, str]:
    if device == "cpu":
        return _CPU_ALLOCATOR
    # Rows differ in length. The user's own settings come last, and so win.
    settings = filter(None, ["expandable_segments:True", *map(os.environ.get, _GPU_ALLOCATOR)])
    return dict.fromkeys(_GPU_ALLOCATOR, ",".join(settings))


def passed_variables(role: Role, plan: Plan) -> Variables:
    """On a cluster that the job joined, actors have their node's environment. They need this of the job's."""
    job = plan.job
    secrets, defaults = set[str](), {name for name in os.environ if name.startswith(("NCCL_", "TORCH_NCCL_"))}
    if role in _USER_CODE_ROLES:
        secrets = set(named_variables(job.rollout))
        if role == "reward":
            secrets = {name for reward in job.reward for name in named_variables(reward)}
        defaults = {
            name.decode() for text in plan.code.sources.values() for name in _QUOTED_NAME.findall(text)
        }
    elif role in ("trainer", "critic") and job.checkpoint.url:  # Their ranks upload checkpoints.
        secrets = {name for name in os.environ if name.startswith(_STORAGE)}
    # One id for all hosts would make NCCL take them for one.
    variables = Variables(_values(secrets), _values(defaults - {"NCCL_HOSTID"}))
    if token := huggingface_hub.get_token():  # It may come from `hf auth login`.
        variables.secrets["HF_TOKEN"] = token
        remember_secret(token)  # A tool may now print it into a sample.
    return variables


def _values(names: set[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def role_options(role: Role, plan: Plan, layout: Layout, reservation: Reservation) -> list[dict[str, Any]]:
    """Return the options of each rank. The role `environment` gets one on each node that plays episodes."""
    assignments = layout.assignments.get(role, ())
    options = [actor_options(role, each, plan, layout, reservation) for each in assignments]
    if role == "environment" and assignments:
        home = reservation.nodes[assignments[0].bundle]
        for node in sorted(_episode_nodes(plan.job.pools.episodes, layout, reservation) - {home}):
            strategy = NodeAffinitySchedulingStrategy(node, soft=False)
            options.append(options[0] | {"num_cpus": 0, "scheduling_strategy": strategy})
    return options


def _episode_nodes(pool: str | None, layout: Layout, reservation: Reservation) -> set[str]:
    """Nodes that only hold replicas are left out: their loss would otherwise restart every episode."""
    nodes = live_nodes()
    if pool:
        return {node for node, resources in nodes.items() if pool in resources}
    assignments = (each for role, own in layout.assignments.items() if role != "rollout" for each in own)
    return {reservation.nodes[each.bundle] for each in assignments} & nodes.keys()


def actor_options(
    role: Role, assignment: BundleAssignment, plan: Plan, layout: Layout, reservation: Reservation
) -> dict[str, Any]:
    # Ray would give an actor one thread. On a CPU, the ranks of the role whose turn it is share all cores.
    ranks = len(layout.assignments[role]) * (plan.job.rollout.tensor if role == "rollout" else 1)
    if role in ("trainer", "critic"):  # These two have their turns together.
        ranks = len(layout.assignments["trainer"]) + len(layout.assignments.get("critic", ()))
    threads = max(1, reservation.node_cpus[assignment.bundle] // ranks)
    if role == "environment":  # Episodes share the cores, and OpenMP's threads would not survive a fork.
        threads = 1
    gpu_ids = [reservation.hardware[assignment.bundle].gpu_ids[gpu] for gpu in assignment.gpus]
    environment = {
        "OMP_NUM_THREADS": str(min(threads, 4) if gpu_ids else threads),
        **KEEP_VISIBLE_GPUS,  # Ray would put two fractional actors of a wide bundle on the same GPU.
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # CUDA then numbers unequal GPUs as NVML did for the plan.
        IN_ACTOR: role,
        **_values({"HF_ENDPOINT"}),  # It is read at import, and the token must go to no other Hub.
    } | plan.code.environment
    if USER_HOME in os.environ:
        environment["HOME"] = os.environ[USER_HOME]
    if layout.device == "cpu" and not {"OMP_WAIT_POLICY", *_CPU_THREADS} & os.environ.keys():
        environment |= _CPU_THREADS
    if role not in _ASYNC_ROLES:
        environment |= _engine_environment(layout.device)
    if role == "rollout":
        environment |= vllm_environment(layout.device, layout.precision)
        if layout.transport == "nccl" and layout.colocated:
            environment["NCCL_HOSTID"] = uuid.uuid4().hex  # NCCL refuses two ranks on one GPU of one host.
    return {
        "num_cpus": ACTOR_CPUS,
        "num_gpus": assignment.gpu_claim,
        "scheduling_strategy": reservation.strategy(assignment.bundle),
        "runtime_env": {"env_vars": environment},
        "variables": passed_variables(role, plan),  # `ActorGroup` takes them out, as Ray stores its options.
    } | ({"max_concurrency": _ASYNC_CALLS} if role in _ASYNC_ROLES else {})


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
