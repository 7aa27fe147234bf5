"""Starting and stopping a job's actor groups."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protocol.engines import EngineSpec
from protocol.errors import JobFailed
from protocol.job import Device, JobSpec
from protocol.messages import EngineSetup, Message, Rendezvous, RewardSetup, SamplerSetup, TrainerSetup
from services.cluster import USER_HOME
from services.controller.actor_group import ActorGroup
from services.controller.layout import ACTOR_CPUS, Layout, Role, Seat, compiles
from services.controller.memory import MemoryPlan
from services.controller.placement import Reservation
from services.plan import Plan
from workers.actors.model_actors import RankActor, ReferenceActor, TrainerActor
from workers.actors.reward_actor import RewardActor
from workers.actors.rollout_actor import RolloutActor

_ACTORS: dict[Role, type] = {
    "trainer": TrainerActor,
    "reference": ReferenceActor,
    "rollout": RolloutActor,
    "reward": RewardActor,
}
_CLOSE_SECONDS = 5
_ALLOCATOR = {
    "cuda": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},  # Rows differ in length.
    # glibc would hand large tensors back to the system, and fault every page in again at the next step.
    "cpu": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
}
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking a process that runs Ray's threads can deadlock.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The cores are shared with the other roles.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Else a CPU replica starts a third process for its one rank.
}


@dataclass(frozen=True)
class Roles:
    trainer: ActorGroup
    reference: ActorGroup  # empty without a KL term, and under LoRA
    rollout: ActorGroup
    reward: ActorGroup


@asynccontextmanager
async def start_roles(
    plan: Plan, layout: Layout, memory: MemoryPlan, reservation: Reservation, logs: Path
) -> AsyncIterator[Roles]:
    job = plan.job
    with ExitStack() as stack:
        groups: dict[str, ActorGroup] = {}
        for role, seats in layout.seats.items():
            options = [_actor_options(role, seat, plan, layout, reservation) for seat in seats]
            groups[role] = ActorGroup(role, _ACTORS[role], options, logs, job.timeouts.start)
            stack.callback(groups[role].kill)
        roles = Roles(**groups)
        policy = engine_setup(plan, layout, job.trainer, memory.trainer_budget)
        own = {
            "checkpointing": memory.checkpointing,
            "reshard_after_forward": job.trainer.reshard_after_forward,
        }
        policy = policy.model_copy(update=own | {"lora": plan.lora})
        trainer = TrainerSetup(engine=policy, algorithm=job.algorithm, optimizer=job.optimizer)
        reference = engine_setup(plan, layout, job.reference, memory.reference_budget)
        starts = [_start_ranks(roles.trainer, TrainerActor.start, trainer, layout.device, job)]
        if memory.offload:  # The sampler's cache takes the memory that a new trainer begins in.
            await starts.pop()
            await roles.trainer.call(TrainerActor.offload_optimizer)
            if memory.offload_weights:
                await roles.trainer.call(TrainerActor.offload_weights)
            await roles.trainer.call(TrainerActor.release_memory)
        await asyncio.gather(
            *starts,
            _start_ranks(roles.reference, ReferenceActor.start, reference, layout.device, job),
            roles.rollout.call(RolloutActor.start, sampler_setup(plan, layout, memory)),
            roles.reward.call(RewardActor.start, RewardSetup(rewards=job.reward)),
        )
        for group in groups.values():
            group.deadline = job.timeouts.call
        try:
            yield roles
        finally:
            roles.rollout.deadline = _CLOSE_SECONDS
            with suppress(JobFailed):  # Whatever does not close is killed next.
                await roles.rollout.call(RolloutActor.close)


def engine_setup(plan: Plan, layout: Layout, spec: EngineSpec, token_budget: int) -> EngineSetup:
    on_gpu = layout.device == "cuda"
    return EngineSetup(
        model=plan.model.source,
        parallel=spec.parallel,
        device=layout.device,
        precision=layout.precision,
        token_budget=token_budget,
        temperature=plan.job.rollout.temperature,
        share_prompts=spec.share_prompts,
        compile=compiles(spec, plan.model.shape, layout.device),
        cpu_offload=spec.cpu_offload,
        seed=plan.job.seed,
        kernels="triton" if on_gpu and spec.kernels == "auto" else "torch",
        deterministic=plan.job.deterministic,
    )


def sampler_setup(plan: Plan, layout: Layout, memory: MemoryPlan) -> SamplerSetup:
    return SamplerSetup(
        model=plan.model.source,
        engine=layout.sampler,
        device=layout.device,
        precision=layout.precision,
        tensor=plan.job.rollout.tensor,
        max_length=memory.max_length,
        max_sequences=memory.max_sequences,
        cache_bytes=memory.cache_bytes,
        can_sleep=memory.sleep,
        stop_ids=plan.model.stop_ids,
    )


async def _start_ranks(
    group: ActorGroup, start: Callable, setup: Message, device: Device, job: JobSpec
) -> None:
    if not group:
        return
    address = await group.call_one(0, RankActor.open_store)
    meetings = (
        Rendezvous(
            address=address, device=device, rank=rank, ranks=len(group), timeout=job.timeouts.collective
        )
        for rank in range(len(group))
    )
    await asyncio.gather(*(group.call_one(each.rank, RankActor.join_ranks, each) for each in meetings))
    await group.call(start, setup)


def _actor_options(
    role: Role, seat: Seat, plan: Plan, layout: Layout, reservation: Reservation
) -> dict[str, Any]:
    # Ray would give an actor one thread. On a CPU, the ranks of the role whose turn it is share all cores.
    ranks = len(layout.seats[role]) * (plan.job.rollout.tensor if role == "rollout" else 1)
    threads = max(1, reservation.node_cpus[seat.bundle] // ranks)
    gpu_ids = [reservation.hardware[seat.bundle].gpu_ids[gpu] for gpu in seat.gpus]
    environment = {
        "OMP_NUM_THREADS": str(min(threads, 4) if gpu_ids else threads),
        # Ray would put two fractional actors of a wide bundle on the same card.
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids),
    }
    if USER_HOME in os.environ:
        environment["HOME"] = os.environ[USER_HOME]
    if role in ("trainer", "reference"):
        environment |= _ALLOCATOR[layout.device]
    if role == "rollout":
        environment |= VLLM_ENVIRONMENT
        if layout.transport == "nccl" and layout.colocated:
            environment["NCCL_HOSTID"] = uuid.uuid4().hex  # NCCL refuses two ranks on one card of one host.
    return {
        "num_cpus": ACTOR_CPUS,
        "num_gpus": seat.gpu_claim,
        "scheduling_strategy": reservation.strategy(seat.bundle),
        "runtime_env": {"env_vars": environment},
    }
