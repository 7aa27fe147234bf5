"""A group's rewards: from the job's functions, and from its reward model."""

import asyncio

from protocol.messages import Reward, RewardRequest
from services.controller.reward_model import RewardModel
from services.controller.roles import Roles
from services.plan import Plan
from workers.actors.reward_actor import RewardActor


class Judges:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._functions = roles.reward
        # Enough groups to keep the pool busy and no more: a call's deadline runs while it waits there.
        scoring = plan.job.scoring
        self._function_slots = asyncio.Semaphore(max(2 * scoring.processes, scoring.concurrency))
        self._model = RewardModel(plan, roles) if roles.reward_model else None

    async def score(self, request: RewardRequest) -> list[Reward]:
        if self._model is None:
            return await self._by_functions(request)
        both = await asyncio.gather(self._by_functions(request), self._model.score(request))
        return [summed(*parts) for parts in zip(*both, strict=True)]

    async def _by_functions(self, request: RewardRequest) -> list[Reward]:
        if not self._functions:
            return [Reward(total=None, parts={}, abstains=True)] * len(request.completions)
        async with self._function_slots:
            return await self._functions.call_one(0, RewardActor.score, request)


def summed(functions: Reward, model: Reward) -> Reward:
    totals = [each.total for each in (functions, model) if not each.abstains]
    total = None if None in totals or not totals else sum(filter(None, totals))
    failed = functions if functions.error else model
    return Reward(
        total=total,
        parts=functions.parts | model.parts,
        error=failed.error,
        traceback=failed.traceback,
        unparsed=functions.unparsed or model.unparsed,
    )
