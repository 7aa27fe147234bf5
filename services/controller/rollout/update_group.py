"""The link from the trainer to the replicas: making it, calling both its ends, and naming who broke it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NoReturn

from ray.exceptions import RayError, RayTaskError

from paceline.protocol.messages import (
    Address,
    ExpectedWeights,
    JoinSync,
    SyncOffer,
    UpdateGroupSetup,
    WeightUpdate,
)
from paceline.services.controller.groups.diagnosis import examine, explained, members
from paceline.services.controller.groups.faults import ActorDied, ActorTimeout, CallFailed
from paceline.services.controller.groups.roles import Roles
from paceline.services.plan.layout import Layout
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor
from paceline.workers.actors.rollout_actor import RolloutActor
from paceline.workers.sync.abort import abort

_CUT_SECONDS = 10


class ReplicaLost(Exception):
    """The others are free for another try."""


class WeightUpdateGroup:
    def __init__(self, plan: Plan, layout: Layout, roles: Roles) -> None:
        self._plan, self._layout = plan, layout
        self._trainer, self._replicas = roles.trainer, roles.replicas
        self._linked: dict[int, str] = {}  # actor ids by rank
        self._address: Address | None = None

    @property
    def is_current(self) -> bool:
        """Whether it reaches all started replicas, and no others."""
        return bool(self._linked) and self._linked == self._started()

    def ranks(self) -> list[int]:
        """Of the linked replicas that still live. A sample's call may find a loss at any time."""
        if left := [rank for rank, actor_id in self._started().items() if self._linked.get(rank) == actor_id]:
            return left
        raise ReplicaLost

    async def connect(self) -> None:
        offer: SyncOffer = await self._trainer.call_one(0, TrainerActor.offer_sync)
        job, started, self._address = self._plan.job, self._started(), offer.address
        if not started:
            raise ReplicaLost
        link = UpdateGroupSetup(
            address=offer.address,
            tensors=offer.tensors,
            transport=self._layout.transport,
            receivers=len(started) * job.rollout.tensor,
            precision=self._layout.precision,
            bucket_bytes=int(job.sync.bucket_mib * 2**20),
            probe_ids=self._plan.probe_ids,
            timeout=job.timeouts.collective,
        )
        joins = {
            rank: self._replicas.group.call_one(
                rank, RolloutActor.join_sync, JoinSync(link=link, first_receiver=place * job.rollout.tensor)
            )
            for place, rank in enumerate(started)
        }
        await self._together(self._trainer.call_with_peers(TrainerActor.join_sync, link), joins)
        self._linked = started

    async def transfer(self, update: WeightUpdate) -> ExpectedWeights:
        """Returns what the replicas must then prove."""
        sending = self._trainer.call_with_peers(TrainerActor.send_weights, update)
        receiving = self._calls(self._linked, RolloutActor.receive_weights, update)
        (proof, *_), _ = await self._together(sending, receiving)
        return proof

    async def call_replicas(self, ranks: Iterable[int], method: Callable[..., Any], *args: Any) -> list[Any]:
        _, results = await self._together(None, self._calls(ranks, method, *args))
        return results

    def _started(self) -> dict[int, str]:
        return {r: id_ for r, id_ in self._replicas.group.actor_ids().items() if r in self._replicas.started}

    def _calls(
        self, ranks: Iterable[int], method: Callable[..., Any], *args: Any
    ) -> dict[int, Awaitable[Any]]:
        return {rank: self._replicas.group.call_one(rank, method, *args) for rank in ranks}

    async def _together(
        self, trainer: Awaitable[Any] | None, replicas: Mapping[int, Awaitable[Any]]
    ) -> tuple[Any, list[Any]]:
        tasks = [asyncio.ensure_future(each) for each in (trainer or asyncio.sleep(0), *replicas.values())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            if errors := _errors(tasks):
                self._linked = {}
                if not _is_dead_trainer(errors[0]):
                    await self._cut()
                    await asyncio.wait(tasks)
                await self._blame(errors + [later for later in _errors(tasks) if later not in errors])
            return tasks[0].result(), [task.result() for task in tasks[1:]]
        finally:
            for task in tasks:
                task.cancel()

    async def _cut(self) -> None:
        with suppress(RuntimeError, TimeoutError):  # The store is the trainer's, which may be what hangs.
            async with asyncio.timeout(_CUT_SECONDS):
                if self._address:
                    await asyncio.to_thread(abort, self._address, _CUT_SECONDS)

    async def _blame(self, errors: list[CallFailed]) -> NoReturn:
        """One loss makes every end of a link fail or wait, so most errors are only echoes."""
        if dead_trainer := next(filter(_is_dead_trainer, errors), None):
            raise dead_trainer
        lost: list[CallFailed] = [error for error in errors if type(error) is ActorDied]
        if any(isinstance(error, ActorTimeout) for error in errors):
            suspects = members(self._trainer) + members(self._replicas.group, self._replicas.started)
            for each, found in (await examine(suspects)).items():
                if found.state != "running":
                    own = next((error for error in errors if error.actor_id == each.actor_id), errors[0])
                    if (fault := explained(own, {each: found})).role != "rollout":
                        raise fault
                    lost.append(fault)
        if not lost:  # A process that deadlocks looks sound, but the cut has freed all the other ends.
            lost = await self._deadlocked_replicas(errors)
        if not lost:
            raise errors[0]
        for fault in lost:
            self._replicas.lose(fault)
        raise ReplicaLost

    async def _deadlocked_replicas(self, errors: list[CallFailed]) -> list[CallFailed]:
        """Raises the trainer's silence if that lasts too."""
        silent = await _still_silent(errors, _CUT_SECONDS)
        replicas = [error for error in silent if error.role == "rollout"]
        trainer = [error for error in silent if error.role != "rollout"]
        if replicas:  # After a cut the trainer gathers its remaining weights, however large they are.
            trainer = await _still_silent(trainer, self._trainer.deadline)
        if trainer:
            raise trainer[0]
        return replicas


def _errors(tasks: Sequence[asyncio.Future[Any]]) -> list[CallFailed]:
    errors = [error for task in tasks if task.done() and (error := task.exception())]
    if bug := next((error for error in errors if not isinstance(error, CallFailed)), None):
        raise bug
    return [error for error in errors if isinstance(error, CallFailed)]


async def _still_silent(errors: list[CallFailed], seconds: float) -> list[CallFailed]:
    async def stays_silent(error: CallFailed) -> bool:
        if not isinstance(error, ActorTimeout) or error.reply is None:
            return False
        try:
            async with asyncio.timeout(seconds):
                await error.reply
        except (RayError, TimeoutError) as outcome:
            return not isinstance(outcome, RayTaskError)
        return False

    return list(compress(errors, await asyncio.gather(*map(stays_silent, errors))))


def _is_dead_trainer(error: CallFailed) -> bool:
    return type(error) is ActorDied and error.role == "trainer"
