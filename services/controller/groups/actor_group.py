"""A group holds one role's actors. Every wait has a deadline, and every failure names role, rank and call."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, UnserializableException

from paceline.protocol.live_state import Activity
from paceline.services.cluster.nodes import read_on_node
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    ActorTimeout,
    CallFailed,
    OutOfHostMemory,
)
from paceline.services.plan.layout import Role
from paceline.workers.actors.logging_actor import LoggingActor
from paceline.workers.runtime.hardware import is_failed_host_allocation, oom_kills

Result = TypeVar("Result")
_HEARTBEAT_SECONDS = 30


@cache
def _remote_class(actor: type) -> Any:
    """Ray takes a tenth of a second to send each new one to its cluster."""
    return ray.remote(actor)


class ActorGroup:
    def __init__(
        self,
        role: Role,
        actor: type,
        options: list[dict[str, Any]],
        logs: Path,
        deadline: float,
        *,
        can_shrink: bool = False,
    ) -> None:
        """With `can_shrink`, smaller work would make its actors take less of their host's memory."""
        self.role, self.deadline, self._logs, self._remote = role, deadline, logs, _remote_class(actor)
        self._has_heartbeat = hasattr(actor, "heartbeat")
        self._can_shrink, self._counts_kills = can_shrink, issubclass(actor, LoggingActor)
        self._actors: dict[int, Any] = {}
        self._first_oom_kills: dict[int, Any] = {}  # each actor's reply as it started
        self._waits: dict[object, tuple[int, str, float]] = {}  # rank, call and start, oldest first
        self._with_peers = asyncio.Lock()
        self._is_killed = False
        for rank, each in enumerate(options):
            self.add(rank, each)

    def __len__(self) -> int:
        return len(self._actors)

    def add(self, rank: int, options: dict[str, Any]) -> None:
        options, arguments = dict(options), [self.log(rank)]
        if "variables" in options:  # Ray stores and shows an actor's options and arguments, but no object.
            arguments.append(ray.put(options.pop("variables")))
        self._actors[rank] = self._remote.options(**options).remote(*arguments)
        if self._counts_kills:
            self._first_oom_kills[rank] = self._actors[rank].count_oom_kills.remote()

    def remove(self, rank: int) -> None:
        if (actor := self._actors.pop(rank, None)) is not None:
            ray.kill(actor)

    def actor_ids(self) -> dict[int, str]:
        ranks = [] if self._is_killed else sorted(self._actors)
        return {rank: self._actors[rank]._actor_id.hex() for rank in ranks}

    def log(self, rank: int) -> Path:
        return self._logs / f"{self.role}-{rank}.log"

    async def call_one(
        self, rank: int, method: Callable[..., Any], *args: Any, deadline: float | None = None
    ) -> Any:
        actor, reply = self._submit(rank, method.__name__, args)
        if self._has_heartbeat:
            reply = await self._after_heartbeats(reply, rank, actor, method.__name__)
        return await self._within_deadline(reply, rank, actor, method.__name__, deadline)

    async def call(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """Call every rank. The first failure ends the wait, since its peers may hang in a collective.

        No other call comes between its submissions, so ranks meet concurrent calls in one order.
        """
        async with self._with_peers:
            replies = self._on_every_rank(method, args)
        return await replies

    async def call_with_peers(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """Use this for a call that waits on another role. Later calls wait here until it ends.

        In the actors' own queues they would miss their deadlines when that role hangs, and blame this one.
        """
        async with self._with_peers:
            return await self._on_every_rank(method, args)

    async def stream(
        self, rank: int, method: Callable[..., AsyncIterator[Result]], *args: Any
    ) -> AsyncIterator[Result]:
        """The deadline starts anew with each item."""
        actor, replies = self._submit(rank, call := method.__name__, args)
        while (reply := await self._within_deadline(anext(replies, None), rank, actor, call)) is not None:
            yield await self._within_deadline(reply, rank, actor, call)

    async def lack_of_memory(self, rank: int) -> OutOfHostMemory | None:
        """A call to an actor that is gone shows whether it was killed for memory."""
        try:
            if self._can_shrink:
                await self.call_one(rank, LoggingActor.count_oom_kills)
        except CallFailed as error:
            return error if isinstance(error, OutOfHostMemory) else None
        return None

    def activities(self) -> list[Activity]:
        now = time.monotonic()
        oldest = {rank: (call, now - since) for rank, call, since in reversed(self._waits.values())}
        return [
            Activity(role=self.role, rank=rank, actor_id=actor_id, call=call, seconds=seconds)
            for rank, actor_id in self.actor_ids().items()
            for call, seconds in [oldest.get(rank, (None, None))]
        ]

    def kill(self) -> None:
        """The group keeps its ranks, so that a late call fails and does not return an empty list."""
        for rank in self.actor_ids():
            ray.kill(self._actors[rank])
        self._is_killed = True

    def _on_every_rank(self, method: Callable[..., Any], args: tuple[Any, ...]) -> Awaitable[list[Any]]:
        if len(self) > 1:
            args = tuple(map(ray.put, args))  # serialised once
        return asyncio.gather(*(self.call_one(rank, method, *args) for rank in sorted(self._actors)))

    def _submit(self, rank: int, call: str, args: tuple[Any, ...]) -> tuple[Any, Any]:
        if self._is_killed or (actor := self._actors.get(rank)) is None:
            raise ActorDied(f"{self.role} rank {rank} was gone before '{call}'", self.role, rank)
        return actor, getattr(actor, call).remote(*args)

    async def _after_heartbeats(self, reply: Any, rank: int, actor: Any, call: str) -> Awaitable[Any]:
        """Return the reply once it is done.

        An actor with a heartbeat puts a limit on each piece of its work itself. However long a call waits in
        its queue, that is no hang while the actor answers.
        """
        waiting = asyncio.ensure_future(reply)
        self._waits[key := object()] = rank, call, time.monotonic()
        try:
            while not (await asyncio.wait([waiting], timeout=min(self.deadline, _HEARTBEAT_SECONDS)))[0]:
                await self._within_deadline(actor.heartbeat.remote(), rank, actor, call)
        except BaseException:
            if not waiting.cancel():
                waiting.exception()  # It has the same cause, which asyncio would print as never retrieved.
            raise
        finally:
            del self._waits[key]
        return waiting

    async def _within_deadline(
        self, reply: Awaitable[Result], rank: int, actor: Any, call: str, deadline: float | None = None
    ) -> Result:
        def failure(kind: type[CallFailed], text: str) -> Any:
            return kind(f"{self.role} rank {rank} {text}", self.role, rank, actor._actor_id.hex())

        self._waits[key := object()] = rank, call, time.monotonic()
        try:
            async with asyncio.timeout(deadline := deadline or self.deadline):
                return await reply
        except RayTaskError as error:
            name = type(error.cause).__name__
            text = f"failed in '{call}': {name}: {error.cause} (its log: {self.log(rank)})"
            if self._can_shrink and is_failed_host_allocation(error.cause):
                raise failure(OutOfHostMemory, f"ran out of host memory, and {text}") from error
            has_lost_process = name == "EngineDeadError"  # vLLM's
            raised = failure(ActorDied if has_lost_process else ActorError, text)
            raised.is_out_of_memory = name == "OutOfMemoryError"
            raise raised from error
        except UnserializableException as error:  # The actor lives, but its error could not be unpickled.
            text = f"failed in '{call}': {str(error).strip().splitlines()[-1]} (its log: {self.log(rank)})"
            raise failure(ActorError, text) from error
        except RayError as error:
            if "an error raised in its creation task" in str(error):
                raise failure(ActorError, f"could not start: {str(error).splitlines()[-1]}") from error
            # Ray's own text is a page of guesses.
            if isinstance(error, OutOfMemoryError) or await self._kernel_has_killed(rank, actor):
                text = f"died in '{call}': its node ran out of memory (its log: {self.log(rank)})"
                raise failure(OutOfHostMemory if self._can_shrink else ActorDied, text) from error
            raise failure(ActorDied, f"died in '{call}' (its log: {self.log(rank)})") from error
        except TimeoutError:
            timeout = failure(ActorTimeout, f"did not answer '{call}' within {deadline:g} s (see 'timeouts')")
            timeout.reply = reply if isinstance(reply, ray.ObjectRef) else None
            raise timeout from None
        finally:
            del self._waits[key]

    async def _kernel_has_killed(self, rank: int, actor: Any) -> bool:
        """The kernel only counts its kills for memory. Any since the actor's start is taken to be its own."""
        if self._counts_kills and not self._is_killed and self._actors.get(rank) is actor:
            with suppress(RayError):  # It died before it could count.
                node, counter, first = await self._first_oom_kills[rank]
                return (await read_on_node(node, oom_kills, counter) or 0) > first
        return False
