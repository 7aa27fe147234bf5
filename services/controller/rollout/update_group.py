"""The weight-update group joins the trainer to all started replicas.

When these change, or one is lost in a transfer, a new group is made and the same version is sent again. Where
the two share GPUs, their memory changes hands here too.
"""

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
    Verification,
    WeightUpdate,
)
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.diagnosis import examine, explained, members
from paceline.services.controller.groups.faults import ActorDied, ActorTimeout, CallFailed, OutOfHostMemory
from paceline.services.controller.rollout.replicas import Replicas
from paceline.services.plan.layout import Layout
from paceline.services.plan.memory.budget import MemoryPlan
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor
from paceline.workers.actors.rollout_actor import RolloutActor
from paceline.workers.sync.abort import abort

_ABORT_SECONDS = 10


class _ReplicaLost(Exception):
    """The other replicas are free for another try."""


class WeightUpdateGroup:
    def __init__(
        self, plan: Plan, layout: Layout, memory: MemoryPlan, trainer: ActorGroup, replicas: Replicas
    ) -> None:
        self._plan, self._layout, self._memory = plan, layout, memory
        self._trainer, self._replicas = trainer, replicas
        self._joined: dict[int, str] = {}  # actor ids by rank
        self._address: Address | None = None

    async def load(self, version: int) -> dict[str, Verification]:
        """Send the trainer's weights and have them verified. The result is empty if a replica was lost."""
        with suppress(_ReplicaLost):
            return await self._send(version)
        await self._offload_weights()  # The replacement starts with its KV cache awake.
        return {}

    async def _send(self, version: int) -> dict[str, Verification]:
        moves_weights = self._memory.offload_weights
        while not self._joined or self._joined != self._replicas.started_ids():
            await self._connect()
            if moves_weights:  # The transfer brings the trainer's weights back.
                await self._replicas.sleep()
        if self._memory.offload:
            await self._trainer.call(TrainerActor.offload_optimizer)
        if self._memory.sleep:
            await self._trainer.call(TrainerActor.release_memory)
        expected = await self._transfer(WeightUpdate(version=version, wake_cache=not moves_weights))
        await self._offload_weights()  # The replicas' KV caches wake in their place.
        # A request for samples may find a loss at any time.
        alive = dict(sorted(self._joined.items() & self._replicas.started_ids().items()))
        _, results = await self._together(None, self._calls(alive, RolloutActor.verify, expected))
        return dict(zip(alive.values(), results, strict=True))

    async def _offload_weights(self) -> None:
        if self._memory.offload_weights:
            await self._trainer.call(TrainerActor.offload_weights)
            await self._trainer.call(TrainerActor.release_memory)

    async def _connect(self) -> None:
        offer: SyncOffer = await self._trainer.call_one(0, TrainerActor.offer_sync)
        job, started, self._address = self._plan.job, self._replicas.started_ids(), offer.address
        if not started:
            raise _ReplicaLost
        setup = UpdateGroupSetup(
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
                rank,
                RolloutActor.join_sync,
                JoinSync(source=setup, first_receiver=place * job.rollout.tensor),
            )
            for place, rank in enumerate(started)
        }
        await self._together(self._trainer.call_with_peers(TrainerActor.join_sync, setup), joins)
        self._joined = started

    async def _transfer(self, update: WeightUpdate) -> ExpectedWeights:
        sending = self._trainer.call_with_peers(TrainerActor.send_weights, update)
        receiving = self._calls(self._joined, RolloutActor.receive_weights, update)
        (expected, *_), _ = await self._together(sending, receiving)
        return expected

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
                self._joined = {}
                if not _is_dead_trainer(errors[0]):
                    await self._abort()
                    await asyncio.wait(tasks)
                await self._blame(errors + [later for later in _errors(tasks) if later not in errors])
            return tasks[0].result(), [task.result() for task in tasks[1:]]
        finally:
            for task in tasks:
                task.cancel()

    async def _abort(self) -> None:
        with suppress(RuntimeError, TimeoutError):  # The store is the trainer's, which may be what hangs.
            async with asyncio.timeout(_ABORT_SECONDS):
                if self._address:
                    await asyncio.to_thread(abort, self._address, _ABORT_SECONDS)

    async def _blame(self, errors: list[CallFailed]) -> NoReturn:
        """One loss makes every member of the group fail or wait, so most errors are only echoes."""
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
        if not lost:  # A process that deadlocks looks sound, but the abort has freed all the others.
            lost = await self._deadlocked_replicas(errors)
        if not lost:
            raise errors[0]
        for fault in lost:
            self._replicas.lose(fault)
        raise _ReplicaLost

    async def _deadlocked_replicas(self, errors: list[CallFailed]) -> list[CallFailed]:
        """This raises the trainer's timeout if the trainer does not answer either."""
        unanswered = await _unanswered(errors, _ABORT_SECONDS)
        replicas = [error for error in unanswered if error.role == "rollout"]
        trainer = [error for error in unanswered if error.role != "rollout"]
        if replicas:  # After an abort the trainer gathers its remaining weights, however large they are.
            trainer = await _unanswered(trainer, self._trainer.deadline)
        if trainer:
            raise trainer[0]
        return replicas


def _errors(tasks: Sequence[asyncio.Future[Any]]) -> list[CallFailed]:
    errors = [error for task in tasks if task.done() and (error := task.exception())]
    if bug := next((error for error in errors if not isinstance(error, CallFailed)), None):
        raise bug
    return [error for error in errors if isinstance(error, CallFailed)]


async def _unanswered(errors: list[CallFailed], seconds: float) -> list[CallFailed]:
    async def is_unanswered(error: CallFailed) -> bool:
        if not isinstance(error, ActorTimeout) or error.reply is None:
            return False
        try:
            async with asyncio.timeout(seconds):
                await error.reply
        except (RayError, TimeoutError) as outcome:
            return not isinstance(outcome, RayTaskError)
        return False

    return list(compress(errors, await asyncio.gather(*map(is_unanswered, errors))))


def _is_dead_trainer(error: CallFailed) -> bool:
    return type(error) in (ActorDied, OutOfHostMemory) and error.role == "trainer"
