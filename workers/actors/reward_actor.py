"""Holds the pool of processes that run the job's reward functions. They end when this actor does."""

from protocol.messages import Reward, RewardRequest, RewardSetup
from workers.actors.logging_actor import LoggingActor
from workers.rewards.pool import RewardPool


class RewardActor(LoggingActor):
    async def start(self, setup: RewardSetup) -> None:
        self._pool = RewardPool(setup)
        await self._pool.start()

    async def score(self, request: RewardRequest) -> list[Reward]:
        return await self._pool.score(request)
