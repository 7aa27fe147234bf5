"""The roles that a step changes: the policy and, in PPO, the critic. They train side by side."""

import asyncio
from pathlib import Path
from typing import NamedTuple

from protocol.batch import Batch
from protocol.messages import StateRequest, TrainRequest, TrainResult
from services.controller.actor_group import ActorGroup
from services.controller.roles import Roles
from services.plan import Plan
from workers.actors.model_actors import TrainerActor
from workers.engine.optimizer import learning_rate

_RESTING: dict[str, object] = {"loss": None, "grad_norm": None, "updates": 0, "loss_metrics": {}}


class Update(NamedTuple):
    lr: float
    policy: list[TrainResult]  # by rank
    critic: TrainResult | None = None


class Learners:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._plan, self._policy, self._critic = plan, roles.trainer, roles.critic

    async def train(self, step: int, batch: Batch, traces: Path) -> Update:
        job, steps, warmup = self._plan.job, self._plan.steps, self._plan.critic_warmup
        critic_request = TrainRequest(step=step, lr=learning_rate(job.critic.optimizer, step, steps))
        critic_step = self._critic.call(TrainerActor.train, critic_request, batch)
        if step <= warmup:
            critic = await critic_step
            resting = _RESTING | {"skipped": critic[0].skipped or "critic_warmup"}
            return Update(0.0, [rank.model_copy(update=resting) for rank in critic], critic[0])
        request = TrainRequest(
            step=step,
            lr=learning_rate(job.optimizer, step - warmup, steps - warmup),
            trace_folder=traces / f"step-{step}" if step == job.trainer.profile_step else None,
        )
        policy, critic = await asyncio.gather(
            self._policy.call(TrainerActor.train, request, batch), critic_step
        )
        return Update(request.lr, policy, critic[0] if critic else None)

    async def save(self, checkpoint: Path) -> None:
        await asyncio.gather(
            *(group.call(TrainerActor.save, own) for group, own in self._folders(checkpoint))
        )

    async def load(self, checkpoint: Path) -> None:
        await asyncio.gather(
            *(group.call(TrainerActor.load, own) for group, own in self._folders(checkpoint))
        )

    def _folders(self, checkpoint: Path) -> list[tuple[ActorGroup, StateRequest]]:
        return [
            (group, StateRequest(folder=checkpoint / group.role)) for group in (self._policy, self._critic)
        ]
