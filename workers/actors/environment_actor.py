"""This actor holds one node's processes for agents, tools and environments. They end when it does."""

import ray

from paceline.protocol.episodes import (
    Action,
    AgentResult,
    AgentStart,
    EnvironmentSetup,
    EpisodeStart,
    StepResult,
)
from paceline.protocol.redaction import remember_secret
from paceline.workers.actors.logging_actor import UserCodeActor
from paceline.workers.episodes.pool import EpisodePool


class EnvironmentActor(UserCodeActor):
    async def start(self, setup: EnvironmentSetup) -> None:
        for secret in setup.secrets:
            remember_secret(secret)
        self._cap_output()
        self._pool = EpisodePool(setup)
        await self._pool.start()

    async def node_ip(self) -> str:
        return ray.util.get_node_ip_address()

    async def play(self, start: AgentStart) -> AgentResult:
        return await self._pool.play(start)

    async def extend(self, episode: str, seconds: float) -> None:
        await self._pool.extend(episode, seconds)

    async def begin(self, start: EpisodeStart) -> StepResult:
        return await self._pool.begin(start)

    async def step(self, action: Action) -> StepResult:
        return await self._pool.step(action)

    async def end(self, episode: str) -> StepResult:
        return await self._pool.end(episode)
