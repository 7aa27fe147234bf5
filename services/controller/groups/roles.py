"""A job's roles start and stop here: all together, the trained ones for a rollback, or one that is lost."""

import asyncio
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from paceline.protocol.config.engines import Device
from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import (
    Message,
    Rendezvous,
)
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.actor_options import replica_options, role_options
from paceline.services.controller.groups.diagnosis import Member, diagnosed, end_processes, members
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    CallFailed,
    EventReporter,
    RestartBudget,
)
from paceline.services.controller.groups.placement import Reservation
from paceline.services.controller.groups.setups import role_setup, rollout_setup, teacher_folder
from paceline.services.controller.groups.stateless_role import StatelessRole
from paceline.services.controller.rollout.gateway.app import GatewaySetup
from paceline.services.controller.rollout.gateway.server import GatewayActor
from paceline.services.controller.rollout.replicas import Replicas
from paceline.services.plan.episodes import environment_setup
from paceline.services.plan.layout import Layout, Role
from paceline.services.plan.memory.budget import MemoryPlan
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
    "environment": EnvironmentActor,
    "gateway": GatewayActor,
}
TRAINED_ROLES: tuple[Role, ...] = ("trainer", "critic")  # Steps are lost with them.
_EPISODE_ROLES: tuple[Role, ...] = ("environment", "gateway")  # They hold the episodes under way.
_CLOSE_SECONDS = 5


class Roles:
    """A role that the job does not need has no ranks."""

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        memory: MemoryPlan,
        reservation: Reservation,
        logs: Path,
        budget: RestartBudget,
        report: EventReporter,
        on_created: Callable[[list[ActorGroup]], None],
    ) -> None:
        self._plan, self._layout, self._memory, self._reservation = plan, layout, memory, reservation
        self._logs, self._budget, self.report, self._on_created = logs, budget, report, on_created
        self._groups: dict[Role, ActorGroup] = {}  # the current actors
        self._handles: dict[Role, StatelessRole] = {}
        for role in _ACTORS:
            self._create(role)
        setup = rollout_setup(plan, layout, memory)
        options_of = partial(replica_options, plan, layout, reservation, report)
        self.replicas = Replicas(
            self._groups["rollout"], setup, options_of, plan.job.timeouts.start, budget, report
        )

    @property
    def trainer(self) -> ActorGroup:
        return self._groups["trainer"]

    @property
    def critic(self) -> ActorGroup:
        return self._groups["critic"]

    @property
    def reference(self) -> StatelessRole:
        """In distillation, this is the teacher."""
        return self._handles["reference"]

    @property
    def reward_model(self) -> StatelessRole:
        return self._handles["reward_model"]

    @property
    def reward(self) -> StatelessRole:
        return self._handles["reward"]

    @property
    def environment(self) -> StatelessRole:
        """It also runs the tools."""
        return self._handles["environment"]

    @property
    def gateway(self) -> StatelessRole:
        return self._handles["gateway"]

    async def start(self) -> None:
        await self._start_in_order(list(_ACTORS))

    async def end_training(self) -> list[Role]:
        """End the roles that hold anything of the steps since the last checkpoint, and return them."""
        changed = [role for role, handle in self._handles.items() if handle.has_replayed_call]
        await self._end(*(ended := [*TRAINED_ROLES, *_EPISODE_ROLES, *changed]))
        await self.replicas.abort_requests()
        return ended

    async def restart(self, ended: list[Role]) -> None:
        try:
            await self.replicas.sleep()  # The trainer starts in the memory that it trains in.
            for role in ended:
                self._create(role)
            await self._start_in_order(ended)
        except ActorError as error:  # They may lack memory, which starting all roles in order cures.
            raise ActorDied(str(error), error.role, error.rank) from error

    async def diagnosed(self, error: CallFailed) -> CallFailed:
        others = [
            each for role, group in self._groups.items() if role != "rollout" for each in members(group)
        ]
        return await diagnosed(error, others + members(self.replicas.group, self.replicas.started))

    async def end(self) -> None:
        """Return once no process is left."""
        await self.replicas.close()
        await self._end(*self._groups)

    async def close(self) -> None:
        try:
            await asyncio.gather(self.replicas.close(), *(each.close() for each in self._handles.values()))
            self.replicas.group.deadline = _CLOSE_SECONDS
            with suppress(JobFailed):  # Whatever does not close is killed next.
                await self.replicas.group.call(RolloutActor.close)
        finally:
            for group in self._groups.values():
                group.kill()
            self._remove_teacher_files()

    def _create(self, role: Role) -> ActorGroup:
        plan = self._plan
        options = role_options(role, plan, self._layout, self._reservation)
        can_shrink = role in self._memory.cpu_bytes
        self._groups[role] = ActorGroup(
            role, _ACTORS[role], options, self._logs, plan.job.timeouts.start, can_shrink=can_shrink
        )
        self._on_created(list(self._groups.values()))
        return self._groups[role]

    async def _start_in_order(self, roles: list[Role]) -> None:
        together = list(roles)
        if self._memory.offload_weights:  # The KV cache takes the memory that a new trainer begins in.
            together.remove("trainer")
            meanwhile = [self.replicas.import_engines()] if "rollout" in roles else []
            await asyncio.gather(self._start("trainer"), *meanwhile)
        # The engines are up long before vLLM, and compile meanwhile unless they take turns with its memory.
        warms_up = "rollout" in roles and bool(self.replicas.group) and not self._memory.sleep
        await asyncio.gather(*(self._start(role, warms_up=warms_up) for role in together))
        for role in roles:
            if role not in (*TRAINED_ROLES, "rollout"):
                replace = partial(self._replace, role)
                self._handles[role] = StatelessRole(self._groups[role], replace, self._budget, self.report)
        if distillation := self._plan.distillation:
            self._remove_teacher_files()
            teacher_folder(self._plan).mkdir(exist_ok=True)
            if distillation.top_k is None:
                await self.reference.call(ReferenceActor.write_teacher_head)
                await self.trainer.call(TrainerActor.read_teacher_head)

    async def _start(self, role: Role, *, warms_up: bool = False) -> None:
        plan, group = self._plan, self._groups[role]
        if role == "rollout":
            await self.replicas.start()
        elif role == "reward":
            await group.call(RewardActor.start, reward_setup(plan.job, plan.steps))
        elif role == "environment":
            await group.call(EnvironmentActor.start, environment_setup(plan.job, plan.code.program_digests))
        elif role == "gateway":
            await group.call(
                GatewayActor.start, GatewaySetup(plan.chat, plan.job.model, plan.model.shape.vocabulary)
            )
        elif group:
            setup = role_setup(plan, self._layout, self._memory, role)
            await _start_ranks(group, setup, self._layout.device, plan.job)
            if warms_up:
                await group.call(RankActor.warm_up, plan.probe_ids)
        if role == "trainer" and self._memory.offload:
            if self._memory.offload_weights:
                await group.call(TrainerActor.offload_weights)
            await group.call(TrainerActor.release_memory)
        group.deadline = plan.job.timeouts.call

    async def _replace(self, role: Role) -> ActorGroup:
        assignments = self._layout.assignments[role]
        ending = asyncio.create_task(end_processes(self._kill(role)))
        if any(each.gpus for each in assignments):  # The new actors need the old ones' memory.
            await ending
        await self._reservation.settle(self._plan.job.timeouts.start, {each.bundle for each in assignments})
        group = self._create(role)
        await asyncio.gather(self._start(role), ending)
        return group

    async def _end(self, *roles: Role) -> None:
        await asyncio.gather(*(self._handles[role].close() for role in roles if role in self._handles))
        await end_processes([each for role in roles for each in self._kill(role)])

    def _remove_teacher_files(self) -> None:
        """Those of batches that were never trained on are left."""
        if self._plan.distillation:
            shutil.rmtree(teacher_folder(self._plan), ignore_errors=True)

    def _kill(self, role: Role) -> list[Member]:
        """Ray would print an alarm for each process that ends without its knowledge, so this comes first."""
        killed = members(self._groups[role])
        self._groups[role].kill()
        return killed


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
    roles = Roles(plan, layout, memory, reservation, logs, budget, report, on_created)
    try:
        await roles.start()
        yield roles
    except JobFailed as error:
        diagnosis = await roles.diagnosed(error) if isinstance(error, CallFailed) else error
        await roles.end()
        raise diagnosis from error.__cause__
    finally:
        await roles.close()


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
