"""A role without state starts again alone when it loses an actor, and its callers only wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.diagnosis import diagnosed, members
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    CallFailed,
    EventReporter,
    RestartBudget,
)

Result = TypeVar("Result")


class StatelessRole:
    """This handle outlives its actors. All ranks start again together, since they may share collectives.

    `replace` ends the role's actors, and returns new ones that are started.
    """

    def __init__(
        self,
        actors: ActorGroup,
        replace: Callable[[], Awaitable[ActorGroup]],
        budget: RestartBudget,
        report: EventReporter,
    ) -> None:
        self.role, self._ranks = actors.role, len(actors)
        self._replace, self._budget, self._report = replace, budget, report
        self._actors: asyncio.Future[ActorGroup] = asyncio.get_running_loop().create_future()
        self._actors.set_result(actors)
        self._diagnosing = asyncio.Lock()
        self._replayed: tuple[Any, ...] = ()  # a method and its arguments
        self._is_closed = False

    def __len__(self) -> int:
        return self._ranks

    @property
    def has_replayed_call(self) -> bool:
        return bool(self._replayed)

    async def run(self, work: Callable[[ActorGroup], Awaitable[Result]]) -> Result:
        """If the actors that `work` was given are lost, it runs again from its start on the new ones."""
        while True:
            current = self._actors
            actors = await asyncio.shield(current)
            try:
                return await work(actors)
            except CallFailed as error:
                if error.role != self.role:
                    raise
                async with self._diagnosing:  # Many calls tell of one loss.
                    is_news = current is self._actors
                    fault = await diagnosed(error, members(actors)) if is_news else error
                    if self._is_closed or (is_news and not isinstance(fault, ActorDied)):
                        raise
                    if is_news:
                        self._actors = asyncio.create_task(self._recover(fault))

    async def call(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        return await self.run(lambda actors: actors.call(method, *args))

    async def call_one(self, rank: int, method: Callable[..., Any], *args: Any) -> Any:
        return await self.run(lambda actors: actors.call_one(rank, method, *args))

    async def call_and_replay(self, method: Callable[..., Any], *args: Any) -> None:
        """New actors get the latest such call before any other."""
        await self.call(method, *args)
        self._replayed = (method, *args)

    async def close(self) -> None:
        """The actors stay, but none are started from here on."""
        self._is_closed = True
        self._actors.cancel()
        await asyncio.gather(self._actors, return_exceptions=True)

    async def _recover(self, fault: CallFailed) -> ActorGroup:
        began = time.monotonic()
        while True:
            wait = self._budget.spend(f"the role '{self.role}'", fault)
            self._report("warning", "role_lost", f"{fault}\nOnly this role starts again.")
            await asyncio.sleep(wait)
            try:
                actors = await self._replace()
                if self._replayed:
                    await actors.call(*self._replayed)
            except ActorDied as error:
                fault = error
            except ActorError as error:  # It may lack memory, which starting all roles in order cures.
                raise ActorDied(str(error), error.role, error.rank) from error
            else:
                self._report(
                    "info", "role_ready", f"{self.role} is back after {time.monotonic() - began:.1f} s"
                )
                return actors
