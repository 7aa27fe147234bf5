"""A monitor for each rollout replica starts it again when it is lost. The service decides which may serve."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.messages import RolloutSetup
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.diagnosis import diagnosed, end_processes, members
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    CallFailed,
    EventReporter,
    RestartBudget,
)
from paceline.workers.actors.rollout_actor import RolloutActor

# The context holds a rank's resources. What it yields gives an actor's options once those are on a live node.
ReplicaOptions = Callable[[int], AbstractAsyncContextManager[Callable[[], Awaitable[dict[str, Any]]]]]
_ABORT_SECONDS = 60


class Replicas:
    def __init__(
        self,
        group: ActorGroup,
        setup: RolloutSetup,
        options: ReplicaOptions,
        start_seconds: float,
        budget: RestartBudget,
        report: EventReporter,
    ) -> None:
        self.group, self.report = group, report
        self._setup, self._options, self._start_seconds, self._budget = setup, options, start_seconds, budget
        self.started: set[int] = set()
        self.has_changed = False  # since the first ones
        self._monitors: dict[int, asyncio.Task[None]] = {}
        self._losses: dict[int, asyncio.Future[CallFailed]] = {}
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        """This counts the wanted replicas, whether they are alive or not."""
        return len(self._monitors)

    @property
    def are_starting(self) -> bool:
        return any(
            not monitor.done() and rank not in self.started for rank, monitor in self._monitors.items()
        )

    def started_ids(self) -> dict[int, str]:
        """Return the actor id of each started replica, by rank."""
        return {rank: actor_id for rank, actor_id in self.group.actor_ids().items() if rank in self.started}

    async def import_engines(self) -> None:
        await self.group.call(RolloutActor.import_engine, self._setup)

    async def start(self) -> None:
        """Start the engines of the group's first actors."""
        await self.group.call(RolloutActor.start, self._setup)
        if not self._failure:  # Another role's start may have failed meanwhile.
            for rank in range(len(self.group)):
                self._note_start(rank)
            self._grow(len(self.group))

    async def resize(self, count: int) -> None:
        """The requests of those that leave go to the others."""
        if count != len(self):
            self.report("info", "scale", f"going from {len(self)} to {count} rollout replicas")
        if self._failure:
            raise self._failure
        self._grow(count)
        await self._shrink(range(count, len(self)))

    async def abort_requests(self) -> None:
        """After the trainer's loss, the engines drop all that they do. One that cannot is replaced."""
        await self._call_started(RolloutActor.abort_requests, min(self.group.deadline, _ABORT_SECONDS))

    async def sleep(self) -> None:
        """Free their GPU memory for the trainer, where the plan says so. The next weights wake them."""
        while self._setup.can_sleep and self._monitors:
            await self.until(lambda: not self.are_starting)  # One that is starting takes its memory awake.
            await self._call_started(RolloutActor.sleep)
            if not self.are_starting:
                return

    @property
    def pauses(self) -> bool:
        return self._setup.pauses

    async def pause(self) -> None:
        """Hold their samples until the next weights."""
        await self._call_started(RolloutActor.pause)

    async def close(self) -> None:
        self._fail(JobFailed("the rollout replicas are closed"))
        for monitor in self._monitors.values():
            monitor.cancel()
        await asyncio.gather(*self._monitors.values(), return_exceptions=True)

    def lose(self, fault: CallFailed) -> None:
        """Any number of calls may tell of one loss, also after its replacement has come."""
        if fault.rank in self.started and self.group.actor_ids().get(fault.rank) == fault.actor_id:
            self.started.remove(fault.rank)
            self._losses[fault.rank].set_result(fault)

    async def until(self, holds: Callable[[], object]) -> None:
        """This raises if a replica could not be started again."""
        while not self._failure and not holds():
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure

    async def _call_started(self, method: Callable[..., Any], deadline: float | None = None) -> None:
        async def call(rank: int) -> None:
            try:
                await self.group.call_one(rank, method, deadline=deadline)
            except ActorDied as fault:
                self.lose(fault)

        await asyncio.gather(*map(call, sorted(self.started)))

    def _grow(self, count: int) -> None:
        for rank in range(count):
            if rank not in self._monitors or self._monitors[rank].done():  # It was new, and could not start.
                self._monitors[rank] = asyncio.create_task(
                    self._monitor(rank, is_new=rank not in self.started)
                )
                self._monitors[rank].add_done_callback(lambda _: self._changed.set())

    async def _shrink(self, ranks: range) -> None:
        self.started -= set(ranks)
        monitors = [self._monitors.pop(rank) for rank in ranks]
        await asyncio.gather(*map(self._remove, ranks, monitors))
        await asyncio.gather(*monitors, return_exceptions=True)

    async def _remove(self, rank: int, monitor: asyncio.Task[None] | None = None) -> None:
        processes = members(self.group, [rank])
        if monitor:
            monitor.cancel()
        self.group.remove(rank)
        await end_processes(processes)

    async def _monitor(self, rank: int, is_new: bool) -> None:
        try:
            async with self._options(rank) as options:
                fault = await self._launch(rank, options) if is_new else await self._losses[rank]
                while True:
                    is_new = False
                    fault = await self._explain(fault)
                    await self._remove(rank)
                    wait = self._budget.spend(f"rollout replica {rank}", fault)
                    self.report("warning", "replica_lost", f"{fault}\nA new replica takes its place.")
                    await asyncio.sleep(wait)
                    fault = await self._launch(rank, options)
        except (BadInput, JobFailed) as error:
            if is_new:  # The job was doing well without it.
                self.report("warning", "scale", f"rollout replica {rank} cannot start: {error}")
                await self._remove(rank)
            elif isinstance(error, ActorError):
                # It may lack memory, which starting all roles in order cures.
                self._fail(ActorDied(str(error), error.role, rank))
            else:
                self._fail(error)
        except Exception as error:
            self._fail(error)

    async def _launch(self, rank: int, options: Callable[[], Awaitable[dict[str, Any]]]) -> CallFailed:
        """Start a replica, and return the fault once it is lost."""
        self.has_changed = True
        self.group.add(rank, await options())
        try:
            await self.group.call_one(rank, RolloutActor.start, self._setup, deadline=self._start_seconds)
        except ActorDied as fault:
            return fault
        self._note_start(rank)
        return await self._losses[rank]

    async def _explain(self, fault: CallFailed) -> CallFailed:
        return await diagnosed(fault, members(self.group, [fault.rank]))

    def _note_start(self, rank: int) -> None:
        self._losses[rank] = asyncio.get_running_loop().create_future()
        self.started.add(rank)
        self._changed.set()

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.started = set()
        self._changed.set()
