"""What an episode needs of the actors that it runs on. `InProcess` offers the same without a cluster."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from paceline.protocol.episodes import EpisodeStart
from paceline.services.controller.rollout.gateway.recorder import Limits, SampleTurn
from paceline.services.data.prompt_set import Prompt

Result = TypeVar("Result")


class Actors(Protocol):
    def __len__(self) -> int: ...

    async def call_one(self, rank: int, method: Callable[..., Any], *args: Any) -> Any: ...


class RoleHandle(Protocol):
    async def run(self, work: Callable[[Any], Awaitable[Result]]) -> Result:
        """`work` gets the role's `Actors`, and runs again from its start if they are lost."""


class NonRestartingHandle(NamedTuple):
    """With this handle, a loss of the actors goes to the caller."""

    actors: Actors

    async def run(self, work: Callable[[Any], Awaitable[Result]]) -> Result:
        return await work(self.actors)


class InProcess:
    """A role of one rank, which is an object with the actor's methods."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __len__(self) -> int:
        return 1

    async def run(self, work: Callable[[Any], Awaitable[Result]]) -> Result:
        return await work(self)

    async def call_one(self, rank: int, method: Callable[..., Any], *args: Any) -> Any:
        return await getattr(self._target, method.__name__)(*args)


class EpisodeTask(NamedTuple):
    """A tool loop or an agent gets this to play one episode."""

    prompt: Prompt
    start: EpisodeStart
    limits: Limits
    seed: int  # of its samples
    sample: SampleTurn
    environment: Actors
    rank: int

    async def call(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call the actor that runs the episode's user code."""
        return await self.environment.call_one(self.rank, method, *args)
