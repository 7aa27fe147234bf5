"""Handing the trainer's weights to the replicas, and the GPU's memory back and forth with them."""

import asyncio

from protocol.messages import JoinSync, ProofResult, SyncLink, SyncOffer, WeightProof, WeightUpdate
from services.controller.layout import Layout
from services.controller.memory import MemoryPlan
from services.controller.roles import Roles
from services.plan import Plan
from workers.actors.model_actors import TrainerActor
from workers.actors.rollout_actor import RolloutActor


class WeightSync:
    def __init__(self, roles: Roles, memory: MemoryPlan) -> None:
        self._trainer, self._rollout, self._memory = roles.trainer, roles.rollout, memory

    async def connect(self, plan: Plan, layout: Layout) -> None:
        if not self._rollout:
            return
        offer: SyncOffer = await self._trainer.call_one(0, TrainerActor.offer_sync)
        tensor = plan.job.rollout.tensor
        link = SyncLink(
            address=offer.address,
            tensors=offer.tensors,
            transport=layout.transport,
            receivers=len(self._rollout) * tensor,
            precision=layout.precision,
            bucket_bytes=int(plan.job.sync.bucket_mib * 2**20),
            probe_ids=plan.probe_ids,
            timeout=plan.job.timeouts.collective,
        )
        joins = [
            JoinSync(link=link, first_receiver=replica * tensor) for replica in range(len(self._rollout))
        ]
        await asyncio.gather(
            self._trainer.call(TrainerActor.join_sync, link),
            *(
                self._rollout.call_one(replica, RolloutActor.join_sync, join)
                for replica, join in enumerate(joins)
            ),
        )
        if self._memory.offload_weights:  # The first sync brings the trainer's weights back.
            await self.make_room_to_train()

    async def make_room_to_train(self) -> None:
        """The next `publish` wakes the replicas."""
        if self._memory.sleep:
            await self._rollout.call(RolloutActor.sleep)

    async def publish(self, version: int) -> float | None:
        """Returns once every replica has proven `version` and serves it, with the widest probe gap."""
        if not self._rollout:
            return None
        moves_weights = self._memory.offload_weights
        if self._memory.offload:
            await self._trainer.call(TrainerActor.offload_optimizer)
        if self._memory.sleep:
            await self._trainer.call(TrainerActor.release_memory)
        update = WeightUpdate(version=version, wake_cache=not moves_weights)
        proofs: list[WeightProof]
        proofs, _ = await asyncio.gather(
            self._trainer.call(TrainerActor.send_weights, update),
            self._rollout.call(RolloutActor.receive_weights, update),
        )
        if moves_weights:  # The replicas' caches wake in their place.
            await self._trainer.call(TrainerActor.offload_weights)
            await self._trainer.call(TrainerActor.release_memory)
        results: list[ProofResult] = await self._rollout.call(RolloutActor.prove, proofs[0])
        return max(result.probe_gap for result in results)
