"""A job's actor groups start and stop together."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from paceline.protocol.config.engines import EngineSpec, LearnerSpec
from paceline.protocol.config.job import Device, EngineRole, JobSpec, RolloutEngineName
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import EngineSetup, Message, Rendezvous, RolloutSetup, TrainerSetup
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.actor_options import actor_options, replica_options
from paceline.services.controller.groups.diagnosis import diagnosed, end_processes, members
from paceline.services.controller.groups.faults import CallFailed, EventReporter, RestartBudget
from paceline.services.controller.groups.placement import Reservation
from paceline.services.controller.rollout.replicas import Replicas
from paceline.services.plan.episodes import environment_setup
from paceline.services.plan.layout import Layout, Role, compiles
from paceline.services.plan.memory import MemoryPlan
from paceline.services.plan.plan import Plan
from paceline.services.plan.rewards import reward_setup
from paceline.workers.actors.environment_actor import EnvironmentActor
from paceline.workers.actors.model_actors import RankActor, ReferenceActor, TrainerActor
from paceline.workers.actors.reward_actor import RewardActor
from paceline.workers.actors.rollout_actor import RolloutActor

_ACTORS: dict[Role, Any] = {
    "trainer": TrainerActor,
    "reference": ReferenceActor,
    "critic": TrainerActor,
    "reward_model": ReferenceActor,
    "rollout": RolloutActor,
    "reward": RewardActor,
    "world": EnvironmentActor,
}
_CLOSE_SECONDS = 5


@dataclass(frozen=True)
class Roles:
    """A role that the job does not need is an empty group."""

    trainer: ActorGroup
    reference: ActorGroup  # or the teacher
    replicas: Replicas
    reward: ActorGroup
    critic: ActorGroup
    reward_model: ActorGroup
    environment: ActorGroup  # the role `world`, which also runs tools
    rollout_engine: RolloutEngineName


@asynccontextmanager
async def start_roles(
    plan: Plan,
    layout: Layout,
    memory: MemoryPlan,
    reservation: Reservation,
    logs: Path,
    budget: RestartBudget,
    report: EventReporter,
    on_created: Callable[[list[ActorGroup]], None] = lambda groups: None,
) -> AsyncIterator[Roles]:
    """A failed call leaves the block with its cause named, and after a fault no process is left."""
    job, groups = plan.job, dict[str, ActorGroup]()
    with ExitStack() as stack:
        for role, actor in _ACTORS.items():
            options = [
                actor_options(role, s, plan, layout, reservation) for s in layout.assignments.get(role, ())
            ]
            groups[role] = ActorGroup(role, actor, options, logs, job.timeouts.start)
            stack.callback(groups[role].kill)
        on_created(list(groups.values()))
        rollout, setup = groups.pop("rollout"), rollout_setup(plan, layout, memory)
        options_of = partial(replica_options, plan, layout, reservation, report)
        replicas = Replicas(rollout, setup, options_of, job.timeouts.start, budget, report)
        groups["environment"] = groups.pop("world")
        roles = Roles(**groups, replicas=replicas, rollout_engine=layout.rollout_engine)
        try:
            await _start(plan, layout, memory, roles)
            for group in (*groups.values(), rollout):
                group.deadline = job.timeouts.call
            yield roles
        except JobFailed as error:
            others = [each for group in groups.values() for each in members(group)]
            suspects = others + members(rollout, replicas.started)
            diagnosis = await diagnosed(error, suspects) if isinstance(error, CallFailed) else error
            await replicas.close()
            everyone = others + members(rollout)
            for group in (*groups.values(), rollout):
                group.kill()  # Ray would print an alarm for each process that ends without its knowledge.
            await end_processes(everyone)
            raise diagnosis from error.__cause__
        finally:
            await replicas.close()
            rollout.deadline = _CLOSE_SECONDS
            with suppress(JobFailed):  # Whatever does not close is killed next.
                await rollout.call(RolloutActor.close)


async def _start(plan: Plan, layout: Layout, memory: MemoryPlan, roles: Roles) -> None:
    job = plan.job

    def engine(role: EngineRole) -> Awaitable[None]:
        return _start_ranks(getattr(roles, role), _role_setup(plan, layout, memory, role), layout.device, job)

    engines = [role for role in job.engines() if layout.assignments[role]]
    if memory.offload:  # The KV cache takes the memory that a new trainer begins in.
        await engine(engines.pop(0))
        await roles.trainer.call(TrainerActor.offload_optimizer)
        if memory.offload_weights:
            await roles.trainer.call(TrainerActor.offload_weights)
        await roles.trainer.call(TrainerActor.release_memory)
    await asyncio.gather(
        *map(engine, engines),
        roles.environment.call(EnvironmentActor.start, environment_setup(job)),
        roles.replicas.start(),
        roles.reward.call(RewardActor.start, reward_setup(job, plan.steps)),
    )
    if plan.distillation and plan.distillation.top_k is None:
        head, *_ = await roles.reference.call(ReferenceActor.teacher_head)
        await roles.trainer.call(TrainerActor.learn_from, head)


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
        distillation=None if role == "reward_model" else plan.distillation,
        trains_vision_encoder=plan.trains_vision_encoder,
        banned_ids=[] if role == "reward_model" else plan.banned_ids,
        seed=plan.job.seed,
        kernels="triton" if on_gpu and spec.kernels == "auto" else "torch",
        deterministic=plan.job.deterministic,
    )


def rollout_setup(plan: Plan, layout: Layout, memory: MemoryPlan) -> RolloutSetup:
    return RolloutSetup(
        model=plan.model.source,
        engine=layout.rollout_engine,
        device=layout.device,
        precision=layout.precision,
        tensor=plan.job.rollout.tensor,
        max_length=memory.max_length,
        max_sequences=memory.max_sequences,
        cache_bytes=memory.cache_bytes,
        can_sleep=memory.sleep,
        stop_ids=plan.chat.stop_ids,
        stop_strings=plan.job.rollout.stop,
        banned_ids=plan.banned_ids,
        largest_visual=plan.largest_visual,
    )


async def _start_ranks(group: ActorGroup, setup: Message, device: Device, job: JobSpec) -> None:
    address = await group.call_one(0, RankActor.open_store)
    rendezvous = (
        Rendezvous(
            address=address, device=device, rank=rank, ranks=len(group), timeout=job.timeouts.collective
        )
        for rank in range(len(group))
    )
    await asyncio.gather(*(group.call_one(each.rank, RankActor.join_ranks, each) for each in rendezvous))
    await group.call(_ACTORS[group.role].start, setup)
