"""Spreading groups over the replicas, and over the others when one is lost."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline.protocol.batch import Batch
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.services.controller.groups.faults import ActorDied, ActorTimeout
from paceline.services.controller.rollout.replicas import Replicas
from paceline.services.controller.rollout.weight_sync import WeightSync
from paceline.workers.actors.rollout_actor import RolloutActor

OnGroup = Callable[[int, Batch], None]


@dataclass
class Homes:
    """Keeps each run of `size` keys on one replica, which has their earlier turns in its cache."""

    size: int = 1
    replicas: dict[int, int] = field(default_factory=dict)


class RolloutPool:
    def __init__(self, replicas: Replicas, sync: WeightSync, *, is_deterministic: bool) -> None:
        self._replicas, self._sync, self._is_deterministic = replicas, sync, is_deterministic
        self._loads = Counter[int]()  # tokens that unfinished groups hold or may still add

    async def sample(self, request: SampleRequest, on_group: OnGroup, homes: Homes | None = None) -> None:
        """A group goes whole to the least loaded replica, whose prefix cache then serves all its samples."""
        await self._sync.until_served()
        # Which groups are sampled together changes their last bits, so a loss must not decide that.
        ranks = list(range(len(self._replicas))) if self._is_deterministic else sorted(self._replicas.serving)
        shares: dict[int, list[GroupRequest]] = defaultdict(list)
        homes = homes or Homes()
        for group in request.groups:
            if (rank := homes.replicas.get(group.key // homes.size, -1)) not in ranks:
                rank = homes.replicas[group.key // homes.size] = min(ranks, key=self._loads.__getitem__)
            self._loads[rank] += _load(group, request)
            shares[rank].append(group)
        parts = {rank: request.model_copy(update={"groups": groups}) for rank, groups in shares.items()}
        await asyncio.gather(*(self._run(rank, part, on_group, homes) for rank, part in parts.items()))

    async def _run(self, rank: int, share: SampleRequest, on_group: OnGroup, homes: Homes) -> None:
        unfinished = {group.key: group for group in share.groups}

        def finish(key: int, batch: Batch) -> None:
            if group := unfinished.pop(key, None):
                self._loads[rank] -= _load(group, share)
                on_group(key, batch)

        while self._is_deterministic and unfinished:  # The whole share again, on any that serves.
            await self._sync.until_served()
            await self._stream(
                rank if rank in self._replicas.serving else min(self._replicas.serving), share, finish
            )
        if unfinished and rank in self._replicas.serving:
            await self._stream(rank, share, finish)
        if rest := list(unfinished.values()):
            self._loads[rank] -= sum(_load(group, share) for group in rest)
            await self.sample(share.model_copy(update={"groups": rest}), on_group, homes)

    async def _stream(self, rank: int, share: SampleRequest, finish: OnGroup) -> None:
        activity = self._sync.activity
        try:
            async for finished in self._replicas.group.stream(rank, RolloutActor.sample, share):
                activity = self._sync.activity
                for key, batch in finished.items():
                    finish(key, batch)
        except ActorDied as fault:
            # A sync holds samples back, and finds by itself any replica that hangs.
            if not isinstance(fault, ActorTimeout) or not (activity % 2 or activity != self._sync.activity):
                self._replicas.lose(fault)


def _load(group: GroupRequest, request: SampleRequest) -> int:
    return len(group.prompt_ids) + len(group.seeds) * request.max_new_tokens
