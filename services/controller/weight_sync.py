"""Handing the trainer's weights to the replicas, and the GPU's memory back and forth with them.

One link joins the trainer to all started replicas. When these change, or one is lost in a transfer, a new
link is made and the same version is sent again. A lost replica therefore costs no step.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from protocol.messages import Address, JoinSync, SyncLink, SyncOffer, WeightUpdate
from services.controller.diagnosis import examine, explained, members
from services.controller.faults import CallFailed, Fault, Silence
from services.controller.layout import Layout
from services.controller.memory import MemoryPlan
from services.controller.roles import Roles
from services.plan import Plan
from workers.actors.model_actors import TrainerActor
from workers.actors.rollout_actor import RolloutActor
from workers.sync.lifeline import cut

_CUT_SECONDS = 10


class _ReplicaLost(Exception):
    """The others are free for another try."""


class WeightSync:
    def __init__(self, plan: Plan, layout: Layout, memory: MemoryPlan, roles: Roles) -> None:
        self._plan, self._layout, self._memory = plan, layout, memory
        self._trainer, self._replicas = roles.trainer, roles.replicas
        self.weights_at_rest = asyncio.Lock()  # The loop holds it from an update until that is published.
        self.activity = 0  # odd during a sync, while samples wait at their replica's gate
        self._version = 0
        self._linked: dict[int, str] = {}  # actor ids by rank
        self._address: Address | None = None

    async def make_room_to_train(self) -> None:
        """The next `publish` wakes the replicas."""
        while self._memory.sleep and self._replicas:
            # One that is starting takes its memory awake.
            await self._replicas.until(lambda: len(self._replicas.started) == len(self._replicas))
            with suppress(_ReplicaLost):
                await self._together(None, self._calls(sorted(self._replicas.started), RolloutActor.sleep))
                return

    async def publish(self, version: int) -> float | None:
        """Returns once the started replicas have proven `version` and serve it, with the widest probe gap."""
        if not self._replicas:
            return None
        self._version = version
        self.activity += 1
        try:
            while True:
                await self._replicas.until(lambda: self._replicas.started)
                with suppress(_ReplicaLost):
                    return await self._send(version)
        finally:
            self.activity += 1

    async def until_served(self) -> None:
        """With every replica lost, the loop waits for samples and would never sync their replacements."""
        while not self._replicas.serving:
            await self._replicas.until(lambda: self._replicas.started)
            async with self.weights_at_rest:
                if not self._replicas.serving:
                    await self.publish(self._version)

    async def _send(self, version: int) -> float:
        moves_weights = self._memory.offload_weights
        if self._linked != self._started():
            if moves_weights:  # The sync brings the trainer's weights back.
                await self.make_room_to_train()
            await self._connect()
        if self._memory.offload:
            await self._trainer.call(TrainerActor.offload_optimizer)
        if self._memory.sleep:
            await self._trainer.call(TrainerActor.release_memory)
        update, linked = WeightUpdate(version=version, wake_cache=not moves_weights), self._linked
        (proof, *_), _ = await self._together(
            self._trainer.call(TrainerActor.send_weights, update),
            self._calls(list(linked), RolloutActor.receive_weights, update),
        )
        if moves_weights:  # The replicas' caches wake in their place.
            await self._trainer.call(TrainerActor.offload_weights)
            await self._trainer.call(TrainerActor.release_memory)
        _, results = await self._together(None, self._calls(list(linked), RolloutActor.prove, proof))
        proven = {rank for rank, actor_id in self._started().items() if linked.get(rank) == actor_id}
        for rank in sorted(proven - self._replicas.serving) if self._replicas.has_changed else ():
            self._replicas.report(
                "info", "replica_ready", f"rollout replica {rank} has proven version {version}"
            )
        self._replicas.serving = proven
        return max(result.probe_gap for result in results)

    async def _connect(self) -> None:
        offer: SyncOffer = await self._trainer.call_one(0, TrainerActor.offer_sync)
        job, started, self._address = self._plan.job, self._started(), offer.address
        if not started:
            raise _ReplicaLost
        link = SyncLink(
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
        await self._together(self._trainer.call(TrainerActor.join_sync, link), joins)
        self._linked = started

    def _started(self) -> dict[int, str]:
        return {r: id_ for r, id_ in self._replicas.group.actor_ids().items() if r in self._replicas.started}

    def _calls(self, ranks: list[int], method: Callable[..., Any], *args: Any) -> dict[int, Awaitable[Any]]:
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
                    await asyncio.to_thread(cut, self._address, _CUT_SECONDS)

    async def _blame(self, errors: list[CallFailed]) -> None:
        """Always raises. One loss makes every end of a link fail or wait, so most errors are only echoes."""
        if dead_trainer := next(filter(_is_dead_trainer, errors), None):
            raise dead_trainer
        lost: list[CallFailed] = [error for error in errors if type(error) is Fault]
        if any(isinstance(error, Silence) for error in errors):
            suspects = members(self._trainer) + members(self._replicas.group, self._replicas.started)
            for each, found in (await examine(suspects)).items():
                if found.state != "running":
                    own = next((error for error in errors if error.actor_id == each.actor_id), errors[0])
                    if (fault := explained(own, {each: found})).role != "rollout":
                        raise fault
                    lost.append(fault)
        if not lost:
            raise errors[0]
        for fault in lost:
            self._replicas.lose(fault)
        raise _ReplicaLost


def _errors(tasks: Sequence[asyncio.Future[Any]]) -> list[CallFailed]:
    errors = [error for task in tasks if task.done() and (error := task.exception())]
    if bug := next((error for error in errors if not isinstance(error, CallFailed)), None):
        raise bug
    return [error for error in errors if isinstance(error, CallFailed)]


def _is_dead_trainer(error: CallFailed) -> bool:
    return type(error) is Fault and error.role == "trainer"
