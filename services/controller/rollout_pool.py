"""Spreading groups over the replicas."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from protocol.batch import Batch
from protocol.messages import GroupRequest, SampleRequest
from services.controller.actor_group import ActorGroup
from workers.actors.rollout_actor import RolloutActor


@dataclass
class Homes:
    """Keeps each run of `size` keys on one replica, which has their earlier turns in its cache."""

    size: int = 1
    replicas: dict[int, int] = field(default_factory=dict)


class RolloutPool:
    def __init__(self, replicas: ActorGroup) -> None:
        self._replicas = replicas
        self._loads = [0] * len(replicas)  # tokens that unfinished groups hold or may still add

    async def sample(
        self, request: SampleRequest, on_group: Callable[[int, Batch], None], homes: Homes | None = None
    ) -> None:
        """A group goes whole to the least loaded replica, whose prefix cache then serves all its samples."""

        def load(group: GroupRequest) -> int:
            return len(group.prompt_ids) + len(group.seeds) * request.max_new_tokens

        async def run(replica: int, groups: list[GroupRequest]) -> None:
            loads = {group.key: load(group) for group in groups}
            share = request.model_copy(update={"groups": groups})
            async for finished in self._replicas.stream(replica, RolloutActor.sample, share):
                for key, batch in finished.items():
                    self._loads[replica] -= loads[key]
                    on_group(key, batch)

        shares: dict[int, list[GroupRequest]] = defaultdict(list)
        homes = homes or Homes()
        for group in request.groups:
            replica = homes.replicas.setdefault(group.key // homes.size, self._loads.index(min(self._loads)))
            self._loads[replica] += load(group)
            shares[replica].append(group)
        await asyncio.gather(*(run(replica, groups) for replica, groups in shares.items()))
