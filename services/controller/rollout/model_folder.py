"""Without a trainer, each replica reads the model's files by itself."""

import asyncio

from paceline.protocol.messages import Verification
from paceline.services.controller.groups.faults import ActorDied
from paceline.services.controller.rollout.replicas import Replicas
from paceline.workers.actors.rollout_actor import RolloutActor


class ModelFolder:
    def __init__(self, replicas: Replicas, probe_ids: list[int], seconds: float) -> None:
        self._replicas, self._probe_ids, self._seconds = replicas, probe_ids, seconds

    async def load(self, version: int) -> dict[str, Verification]:
        results: dict[str, Verification] = {}

        async def load_replica(rank: int, actor_id: str) -> None:
            try:
                results[actor_id] = await self._replicas.group.call_one(
                    rank, RolloutActor.load_model_folder, version, self._probe_ids, deadline=self._seconds
                )
            except ActorDied as fault:
                self._replicas.lose(fault)

        await asyncio.gather(*(load_replica(*each) for each in self._replicas.started_ids().items()))
        return results
