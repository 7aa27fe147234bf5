"""The actors of one role. Every wait on them has a deadline, and every failure names role, rank and call."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from protocol.errors import JobFailed
from protocol.presence import Activity
from services.controller.layout import Role

Result = TypeVar("Result")


class ActorGroup:
    def __init__(
        self, role: Role, actor: type, options: list[dict[str, Any]], logs: Path, deadline: float
    ) -> None:
        self.role, self.deadline, self._logs = role, deadline, logs
        remote = ray.remote(actor)
        self._actors = [remote.options(**each).remote(self._log(rank)) for rank, each in enumerate(options)]
        self._waits: dict[object, tuple[int, str, float]] = {}  # rank, call and start, oldest first

    def __len__(self) -> int:
        return len(self._actors)

    async def call_one(self, rank: int, method: Callable[..., Any], *args: Any) -> Any:
        reply = getattr(self._actors[rank], method.__name__).remote(*args)
        return await self._within_deadline(reply, rank, method.__name__)

    async def call(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        """On every rank. The first failure ends the wait: its peers may hang in a collective.

        No other call comes between its submissions, so ranks meet concurrent calls in one order.
        """
        if len(self) > 1:
            args = tuple(map(ray.put, args))  # serialised once
        return await asyncio.gather(*(self.call_one(rank, method, *args) for rank in range(len(self))))

    async def stream(
        self, rank: int, method: Callable[..., AsyncIterator[Result]], *args: Any
    ) -> AsyncIterator[Result]:
        """The deadline starts anew with each item."""
        replies = getattr(self._actors[rank], method.__name__).remote(*args)
        while (reply := await self._within_deadline(anext(replies, None), rank, method.__name__)) is not None:
            yield await self._within_deadline(reply, rank, method.__name__)

    def activities(self) -> list[Activity]:
        now = time.monotonic()
        oldest = {rank: (call, now - since) for rank, call, since in reversed(self._waits.values())}
        return [
            Activity(role=self.role, rank=rank, actor_id=actor._actor_id.hex(), call=call, seconds=seconds)
            for rank, actor in enumerate(self._actors)
            for call, seconds in [oldest.get(rank, (None, None))]
        ]

    def kill(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    async def _within_deadline(self, reply: Awaitable[Result], rank: int, call: str) -> Result:
        who, key = f"{self.role} rank {rank}", object()
        self._waits[key] = rank, call, time.monotonic()
        try:
            async with asyncio.timeout(self.deadline):
                return await reply
        except RayTaskError as error:
            cause = f"{type(error.cause).__name__}: {error.cause}"
            raise JobFailed(f"{who} failed in '{call}': {cause} (its log: {self._log(rank)})") from error
        except RayError as error:
            raise JobFailed(f"{who} died in '{call}' (its log: {self._log(rank)}): {error}") from error
        except TimeoutError:
            raise JobFailed(
                f"{who} did not answer '{call}' within {self.deadline:g} s (see 'timeouts')"
            ) from None
        finally:
            del self._waits[key]

    def _log(self, rank: int) -> Path:
        return self._logs / f"{self.role}-{rank}.log"
