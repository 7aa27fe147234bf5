"""This actor holds the pool of processes that run the job's reward functions. They end when it does."""

from paceline.protocol.config.secret_options import remember_secrets_in
from paceline.protocol.messages import Reward, RewardRequest, RewardSetup
from paceline.workers.actors.logging_actor import UserCodeActor
from paceline.workers.rewards.pool import RewardPool


class RewardActor(UserCodeActor):
    async def start(self, setup: RewardSetup) -> None:
        for reward in setup.rewards:
            remember_secrets_in(reward)
        self._cap_output()
        self._pool = RewardPool(setup)
        await self._pool.start()

    async def score(self, request: RewardRequest) -> list[Reward]:
        return await self._pool.score(request)
