"""Handing the trainer's weights to the replicas, and the GPU's memory back and forth with them.

One link joins the trainer to all started replicas. When these change, or one is lost in a transfer, a new
link is made and the same version is sent again. A lost replica therefore costs no step.
"""

import asyncio
from contextlib import suppress

from paceline.protocol.messages import WeightUpdate
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.rollout.update_group import ReplicaLost, WeightUpdateGroup
from paceline.services.plan.layout import Layout
from paceline.services.plan.memory import MemoryPlan
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor
from paceline.workers.actors.rollout_actor import RolloutActor


class WeightSync:
    def __init__(self, plan: Plan, layout: Layout, memory: MemoryPlan, roles: Roles) -> None:
        self._link, self._memory = WeightUpdateGroup(plan, layout, roles), memory
        self._trainer, self._replicas = roles.trainer, roles.replicas
        self.weights_at_rest = asyncio.Lock()  # The loop holds it from an update until that is published.
        self.activity = 0  # odd during a sync, while samples wait at their replica's gate
        self._version = 0
        self._told_decodings: set[str] = set()

    async def make_room_to_train(self) -> None:
        """The next `publish` wakes the replicas."""
        while self._memory.sleep and self._replicas:
            # One that is starting takes its memory awake.
            await self._replicas.until(lambda: not self._replicas.are_starting)
            with suppress(ReplicaLost):
                await self._link.call_replicas(sorted(self._replicas.started), RolloutActor.sleep)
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
                with suppress(ReplicaLost):
                    return await self._send(version)
                await self._offload_weights()  # The replacement starts with its cache awake.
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
        while not self._link.is_current:
            await self._link.connect()
            if moves_weights:  # The sync brings the trainer's weights back.
                await self.make_room_to_train()
        if self._memory.offload:
            await self._trainer.call(TrainerActor.offload_optimizer)
        if self._memory.sleep:
            await self._trainer.call(TrainerActor.release_memory)
        proof = await self._link.transfer(WeightUpdate(version=version, wake_cache=not moves_weights))
        await self._offload_weights()  # The replicas' caches wake in their place.
        results = await self._link.call_replicas(self._link.ranks(), RolloutActor.verify, proof)
        proven = set(self._link.ranks())
        for rank in sorted(proven - self._replicas.serving) if self._replicas.has_changed else ():
            self._replicas.report(
                "info", "replica_ready", f"rollout replica {rank} has proven version {version}"
            )
        for decoding in {result.decoding for result in results if result.decoding} - self._told_decodings:
            self._replicas.report("info", "decoding", decoding)
            self._told_decodings.add(decoding)
        self._replicas.serving = proven
        return max(result.probe_gap for result in results)

    async def _offload_weights(self) -> None:
        if self._memory.offload_weights:
            await self._trainer.call(TrainerActor.offload_weights)
            await self._trainer.call(TrainerActor.release_memory)
