"""A group's rewards: from the job's functions, and from its reward model."""

import asyncio

from paceline.protocol.messages import Reward, RewardRequest
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.scoring.reward_model import RewardModel
from paceline.services.plan.plan import Plan
from paceline.workers.actors.reward_actor import RewardActor
from paceline.workers.rewards.scorer import summed


class RewardManager:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._functions = roles.reward
        self._model = RewardModel(plan, roles) if roles.reward_model else None

    async def score(self, request: RewardRequest) -> list[Reward]:
        if self._model is None:
            return await self._by_functions(request)
        both = await asyncio.gather(self._by_functions(request), self._model.score(request))
        return [summed(*parts) for parts in zip(*both, strict=True)]

    async def _by_functions(self, request: RewardRequest) -> list[Reward]:
        if not self._functions:
            return [Reward(total=None, parts={}, abstains=True)] * len(request.completions)
        return await self._functions.call_one(0, RewardActor.score, request)
