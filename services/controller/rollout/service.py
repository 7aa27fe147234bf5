"""The rollout service generates on the replicas, updates their weights, and decides which of them may serve.

A replica serves once its actor has verified its weights. When one is lost, its requests go to the others, and
its replacement joins at the next weight update. A lost replica therefore costs no step.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from paceline.protocol.batch import Completion
from paceline.protocol.messages import GroupRequest, SampleRequest, Verification
from paceline.services.controller.groups.faults import ActorDied, ActorTimeout
from paceline.services.controller.rollout.replicas import Replicas
from paceline.workers.actors.rollout_actor import RolloutActor

OnGroup = Callable[[int, list[Completion]], None]  # gets the key of a request's group


class WeightProvider(Protocol):
    """Weights come from a trainer, or from a model folder."""

    async def load(self, version: int) -> dict[str, Verification]:
        """Load the started replicas, and return the results of those that verified, by actor id."""


@dataclass
class Affinity:
    """Each run of `size` keys stays on one replica, which has their earlier turns in its prefix cache."""

    size: int = 1
    replicas: dict[int, int] = field(default_factory=dict)


class RolloutService:
    def __init__(self, replicas: Replicas, weights: WeightProvider, *, is_deterministic: bool) -> None:
        self._replicas, self._weights, self._is_deterministic = replicas, weights, is_deterministic
        # The loop holds this from an optimizer step until its weights are served.
        self.weights_lock = asyncio.Lock()
        self._version = 0
        self._verified: set[str] = set()  # actor ids
        self._update_clock = 0  # It is odd while samples are held back, by a pause or a weight update.
        self._loads = Counter[int]()  # tokens that unfinished groups hold or may still add
        self._replies = Counter[int]()  # by rank, on all of its streams
        self._reported_decodings: set[str] = set()

    @property
    def serving(self) -> list[int]:
        """These ranks may get requests. A replacement has a new actor id, so it inherits no verification."""
        return self._live_ranks(self._verified)

    async def generate(
        self, request: SampleRequest, on_group: OnGroup, affinity: Affinity | None = None
    ) -> None:
        """A group goes whole to the least loaded replica, whose prefix cache then serves all its samples."""
        await self._until_serving()
        # Which groups are sampled together changes their last bits, so a loss must not decide that.
        ranks = list(range(len(self._replicas))) if self._is_deterministic else self.serving
        routed: dict[int, list[GroupRequest]] = defaultdict(list)
        affinity = affinity or Affinity()
        for group in request.groups:
            run = group.key // affinity.size
            if (rank := affinity.replicas.get(run, -1)) not in ranks:
                rank = affinity.replicas[run] = min(ranks, key=self._loads.__getitem__)
            self._loads[rank] += _load(group, request)
            routed[rank].append(group)
        parts = {rank: request.model_copy(update={"groups": groups}) for rank, groups in routed.items()}
        await asyncio.gather(*(self._run(rank, part, on_group, affinity) for rank, part in parts.items()))

    async def make_way_for_training(self) -> None:
        """Replicas on the trainer's GPUs sleep or pause, as planned, until `update_weights`."""
        await self._replicas.sleep()
        if self._replicas.pauses:
            self._update_clock |= 1
            await self._replicas.pause()

    async def update_weights(self, version: int) -> float:
        """Return the widest probe gap, once the started replicas have verified `version` and serve it."""
        self._version = version
        self._update_clock |= 1
        try:
            results: dict[str, Verification] = {}
            while not self._live_ranks(results):
                await self._replicas.until(lambda: self._replicas.started)
                results = await self._weights.load(version)
        finally:
            self._update_clock += 1
        self._report(version, results)
        self._verified = set(results)
        return max(result.probe_gap for result in results.values())

    def _live_ranks(self, actor_ids: Collection[str]) -> list[int]:
        return [rank for rank, actor_id in self._replicas.started_ids().items() if actor_id in actor_ids]

    async def _until_serving(self) -> None:
        """With every replica lost, the loop waits for samples and would never update their replacements."""
        while not self.serving:
            await self._replicas.until(lambda: self._replicas.started)
            async with self.weights_lock:
                if not self.serving:
                    await self.update_weights(self._version)

    async def _run(self, rank: int, part: SampleRequest, on_group: OnGroup, affinity: Affinity) -> None:
        unfinished = {group.key: group for group in part.groups}

        def finish(key: int, completions: list[Completion]) -> None:
            if group := unfinished.pop(key, None):
                self._loads[rank] -= _load(group, part)
                on_group(key, completions)

        while self._is_deterministic and unfinished:  # After a loss, the whole part is sampled again.
            await self._until_serving()
            await self._stream(rank if rank in self.serving else min(self.serving), part, finish)
        if unfinished and rank in self.serving:
            await self._stream(rank, part, finish)
        if rest := list(unfinished.values()):
            self._loads[rank] -= sum(_load(group, part) for group in rest)
            await self.generate(part.model_copy(update={"groups": rest}), on_group, affinity)

    async def _stream(self, rank: int, part: SampleRequest, finish: OnGroup) -> None:
        clock, replies = self._update_clock, self._replies[rank]
        try:
            async for finished in self._replicas.group.stream(rank, RolloutActor.sample, part):
                self._replies[rank] += 1
                clock, replies = self._update_clock, self._replies[rank]
                for key, completions in finished.items():
                    finish(key, completions)
        except ActorDied as fault:
            # A weight update holds samples back, and finds by itself any replica that hangs. Requests of a
            # higher priority do so too, and their replies show that the replica works.
            was_held_back = clock % 2 or (clock, replies) != (self._update_clock, self._replies[rank])
            if not (isinstance(fault, ActorTimeout) and was_held_back):
                self._replicas.lose(fault)

    def _report(self, version: int, results: dict[str, Verification]) -> None:
        report = self._replicas.report
        if self._replicas.has_changed:
            for rank in self._live_ranks(results.keys() - self._verified):
                report("info", "replica_ready", f"rollout replica {rank} has verified version {version}")
        for result in results.values():
            if result.decoding and result.decoding not in self._reported_decodings:
                report("info", "decoding", result.decoding)
                self._reported_decodings.add(result.decoding)


def _load(group: GroupRequest, request: SampleRequest) -> int:
    return len(group.prompt_ids) + len(group.seeds) * request.max_new_tokens
