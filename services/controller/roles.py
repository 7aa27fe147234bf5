"""Starting and stopping a job's actor groups."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from protocol.engines import EngineSpec, LearnerSpec
from protocol.episodes import WorldSetup
from protocol.errors import JobFailed
from protocol.job import Device, EngineRole, JobSpec, SamplerName
from protocol.messages import EngineSetup, Message, Rendezvous, SamplerSetup, TrainerSetup
from services.cluster import USER_HOME
from services.controller.actor_group import ActorGroup
from services.controller.layout import ACTOR_CPUS, Layout, Role, Seat, compiles
from services.controller.memory import MemoryPlan
from services.controller.placement import Reservation
from services.plan import Plan
from services.reward_plan import reward_setup
from workers.actors.model_actors import RankActor, ReferenceActor, TrainerActor
from workers.actors.reward_actor import RewardActor
from workers.actors.rollout_actor import RolloutActor
from workers.actors.world_actor import WorldActor

_ACTORS: dict[Role, Any] = {
    "trainer": TrainerActor,
    "reference": ReferenceActor,
    "critic": TrainerActor,
    "reward_model": ReferenceActor,
    "rollout": RolloutActor,
    "reward": RewardActor,
    "world": WorldActor,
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
    """A role that the job does not need is an empty group."""

    trainer: ActorGroup
    reference: ActorGroup  # or the teacher
    rollout: ActorGroup
    reward: ActorGroup
    critic: ActorGroup
    reward_model: ActorGroup
    world: ActorGroup  # tools and environments
    sampler: SamplerName


@asynccontextmanager
async def start_roles(
    plan: Plan,
    layout: Layout,
    memory: MemoryPlan,
    reservation: Reservation,
    logs: Path,
    on_created: Callable[[list[ActorGroup]], None] = lambda groups: None,
) -> AsyncIterator[Roles]:
    job, rollout = plan.job, plan.job.rollout
    with ExitStack() as stack:
        groups: dict[str, ActorGroup] = {}
        for role, actor in _ACTORS.items():
            options = [
                _actor_options(role, seat, plan, layout, reservation) for seat in layout.seats.get(role, ())
            ]
            groups[role] = ActorGroup(role, actor, options, logs, job.timeouts.start)
            stack.callback(groups[role].kill)
        roles = Roles(**groups, sampler=layout.sampler)
        on_created(list(groups.values()))
        starts = [
            _start_ranks(groups[role], _role_setup(plan, layout, memory, role), layout.device, job)
            for role in job.engines()
        ]
        if memory.offload:  # The sampler's cache takes the memory that a new trainer begins in.
            await starts.pop(0)
            await roles.trainer.call(TrainerActor.offload_optimizer)
            if memory.offload_weights:
                await roles.trainer.call(TrainerActor.offload_weights)
            await roles.trainer.call(TrainerActor.release_memory)
        await asyncio.gather(
            *starts,
            roles.world.call(
                WorldActor.start,
                WorldSetup(
                    tools=rollout.tools, environment=rollout.environment, seconds=rollout.call_seconds
                ),
            ),
            roles.rollout.call(RolloutActor.start, sampler_setup(plan, layout, memory)),
            roles.reward.call(RewardActor.start, reward_setup(job, plan.steps)),
        )
        if plan.teaching and plan.teaching.top_k is None:
            head, *_ = await roles.reference.call(ReferenceActor.teacher_head)
            await roles.trainer.call(TrainerActor.learn_from, head)
            del head  # This frame lives as long as the job.
        for group in groups.values():
            group.deadline = job.timeouts.call
        try:
            yield roles
        finally:
            roles.rollout.deadline = _CLOSE_SECONDS
            with suppress(JobFailed):  # Whatever does not close is killed next.
                await roles.rollout.call(RolloutActor.close)


def _role_setup(plan: Plan, layout: Layout, memory: MemoryPlan, role: EngineRole) -> Message:
    job, spec = plan.job, plan.job.engines()[role]
    engine = engine_setup(plan, layout, spec, memory.budget_of(role), role)
    if not isinstance(spec, LearnerSpec):
        return engine
    own = {
        "checkpointing": memory.checkpointing if role == "trainer" else memory.critic_checkpointing,
        "reshard_after_forward": spec.reshard_after_forward,
    }
    return TrainerSetup(
        engine=engine.model_copy(update=own),
        algorithm=job.algorithm,
        optimizer=job.optimizer if role == "trainer" else job.critic.optimizer,
        max_new_tokens=job.rollout.max_new_tokens,
    )


def engine_setup(
    plan: Plan, layout: Layout, spec: EngineSpec, token_budget: int, role: EngineRole = "reference"
) -> EngineSetup:
    on_gpu, model = layout.device == "cuda", plan.model_of(role)
    return EngineSetup(
        model=model.pretrained.source,
        parallel=spec.parallel,
        device=layout.device,
        precision=layout.precision,
        token_budget=token_budget,
        stretches_budget=role == "reward_model",
        temperature=plan.job.rollout.temperature,
        share_prompts=spec.share_prompts,
        compile=compiles(spec, model.pretrained.shape, layout.device),
        cpu_offload=spec.cpu_offload,
        lora=model.lora,
        scalar_head=model.pretrained.shape.scalar_head,
        teaching=None if role == "reward_model" else plan.teaching,
        trains_tower=plan.trains_tower,
        banned_ids=[] if role == "reward_model" else plan.banned_ids,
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
        banned_ids=plan.banned_ids,
    )


async def _start_ranks(group: ActorGroup, setup: Message, device: Device, job: JobSpec) -> None:
    address = await group.call_one(0, RankActor.open_store)
    meetings = (
        Rendezvous(
            address=address, device=device, rank=rank, ranks=len(group), timeout=job.timeouts.collective
        )
        for rank in range(len(group))
    )
    await asyncio.gather(*(group.call_one(each.rank, RankActor.join_ranks, each) for each in meetings))
    await group.call(_ACTORS[group.role].start, setup)


def _actor_options(
    role: Role, seat: Seat, plan: Plan, layout: Layout, reservation: Reservation
) -> dict[str, Any]:
    # Ray would give an actor one thread. On a CPU, the ranks of the role whose turn it is share all cores.
    ranks = len(layout.seats[role]) * (plan.job.rollout.tensor if role == "rollout" else 1)
    if role in ("trainer", "critic"):  # These two have their turns together.
        ranks = len(layout.seats["trainer"]) + len(layout.seats.get("critic", ()))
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
    if role not in ("rollout", "reward", "world"):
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
