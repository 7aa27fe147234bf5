"""Keeping the wanted number of samplers alive. A new one is `started`, and `serving` only after a proof."""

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

# Holds a rank's resources. What it yields gives an actor's options once those are on a live node.
Seating = Callable[[int], AbstractAsyncContextManager[Callable[[], Awaitable[dict[str, Any]]]]]


class Replicas:
    def __init__(
        self,
        group: ActorGroup,
        setup: RolloutSetup,
        seating: Seating,
        start_seconds: float,
        budget: RestartBudget,
        report: EventReporter,
    ) -> None:
        self.group, self.report = group, report
        self._setup, self._seating, self._start_seconds, self._budget = setup, seating, start_seconds, budget
        self.started: set[int] = set()
        self.serving: set[int] = set()
        self.has_changed = False  # since the first ones
        self._keepers: dict[int, asyncio.Task[None]] = {}
        self._losses: dict[int, asyncio.Future[CallFailed]] = {}
        self._failure: BaseException | None = None
        self._news = asyncio.Event()

    def __len__(self) -> int:
        """As many as are wanted."""
        return len(self._keepers)

    @property
    def are_starting(self) -> bool:
        return any(not keeper.done() and rank not in self.started for rank, keeper in self._keepers.items())

    async def start(self) -> None:
        """The group's first actors."""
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
        await self._dismiss(range(count, len(self)))

    async def close(self) -> None:
        self._fail(JobFailed("the samplers are closed"))
        for keeper in self._keepers.values():
            keeper.cancel()
        await asyncio.gather(*self._keepers.values(), return_exceptions=True)

    def lose(self, fault: CallFailed) -> None:
        """Any number of calls may tell of one loss, also after its replacement has come."""
        if fault.rank in self.started and self.group.actor_ids().get(fault.rank) == fault.actor_id:
            self.started.remove(fault.rank)
            self.serving.discard(fault.rank)
            self._losses[fault.rank].set_result(fault)

    async def until(self, holds: Callable[[], object]) -> None:
        """Raises if a replica could not be kept."""
        while not self._failure and not holds():
            self._news.clear()
            await self._news.wait()
        if self._failure:
            raise self._failure

    def _grow(self, count: int) -> None:
        for rank in range(count):
            if rank not in self._keepers or self._keepers[rank].done():  # It was new, and could not start.
                self._keepers[rank] = asyncio.create_task(self._keep(rank, is_new=rank not in self.started))
                self._keepers[rank].add_done_callback(lambda _: self._news.set())

    async def _dismiss(self, ranks: range) -> None:
        self.started -= set(ranks)
        self.serving -= set(ranks)
        keepers = [self._keepers.pop(rank) for rank in ranks]
        await asyncio.gather(*map(self._remove, ranks, keepers))
        await asyncio.gather(*keepers, return_exceptions=True)

    async def _remove(self, rank: int, keeper: asyncio.Task[None] | None = None) -> None:
        doomed = members(self.group, [rank])
        if keeper:
            keeper.cancel()
        self.group.remove(rank)
        await end_processes(doomed)

    async def _keep(self, rank: int, is_new: bool) -> None:
        try:
            async with self._seating(rank) as options:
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
            elif isinstance(
                error, ActorError
            ):  # Perhaps for want of memory, which starting all in order cures.
                self._fail(ActorDied(str(error), error.role, rank))
            else:
                self._fail(error)
        except Exception as error:
            self._fail(error)

    async def _launch(self, rank: int, options: Callable[[], Awaitable[dict[str, Any]]]) -> CallFailed:
        """Returns when that replica is lost."""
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
        self._news.set()

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self.started, self.serving = set(), set()
        self._news.set()
