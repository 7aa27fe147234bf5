"""A step changes the policy and, in PPO, the critic. They train side by side."""

import asyncio
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paceline.protocol.batch import Batch
from paceline.protocol.messages import StateRequest, TrainRequest, TrainResult, UploadRequest
from paceline.protocol.records import EventKind
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.faults import ActorTimeout
from paceline.services.controller.groups.roles import Roles
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor
from paceline.workers.engine.state.optimizer import learning_rate

_RESTING: dict[str, object] = {
    "loss": None,
    "grad_norm": None,
    "updates": 0,
    "loss_metrics": {},
    "shrunk_budget": None,
}
_POLL_SECONDS = 0.1


class Update(NamedTuple):
    lr: float
    policy: list[TrainResult]  # by rank
    critic: TrainResult | None = None

    @property
    def warnings(self) -> Iterator[tuple[EventKind, str]]:
        for role, result in (("trainer", self.policy[0]), ("critic", self.critic)):
            if result and (budget := result.shrunk_budget):
                yield "out_of_memory", f"ran out of memory, and went on with {role}.token_budget: {budget}"


class PolicyAndCritic:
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
        await self._each_in_its_folder(TrainerActor.save, checkpoint)

    async def begin_save(self, checkpoint: Path) -> None:
        await self._each_in_its_folder(TrainerActor.begin_save, checkpoint)

    async def until_saved(self) -> dict[str, str]:
        """Return the digests of the ranks' files, by their paths in the checkpoint."""
        digests: dict[str, str] = {}
        for group in (self._policy, self._critic):
            for files in await self._poll(group, TrainerActor.saved_files, "save"):
                digests |= {f"{group.role}/{name}": digest for name, digest in files.items()}
        return digests

    async def upload(self, checkpoint: Path, url: str) -> list[str]:
        """Each rank uploads its files of the latest save. Return their paths in the checkpoint."""
        for group in (groups := (self._policy, self._critic)):
            target = f"{checkpoint.name}/{group.role}"
            request = UploadRequest(folder=checkpoint / group.role, url=url, target=target)
            await group.call(TrainerActor.begin_upload, request)
        sent = []
        for group in groups:
            for names in await self._poll(group, TrainerActor.uploaded_files, "upload"):
                sent += [f"{group.role}/{name}" for name in names]
        return sent

    async def load(self, checkpoint: Path) -> None:
        await self._each_in_its_folder(TrainerActor.load, checkpoint)

    async def _poll(self, group: ActorGroup, method: Callable[..., Any], work: str) -> list[Any]:
        """Ask until no rank answers None. A call that waited would keep the next step waiting too."""
        deadline = time.monotonic() + (seconds := self._plan.job.timeouts.call)
        while None in (ranks := await group.call(method)):
            if time.monotonic() > deadline:
                who = f"{group.role} rank {ranks.index(None)}"
                raise ActorTimeout(
                    f"{who} did not finish '{work}' within {seconds:g} s (see 'timeouts')", group.role
                )
            await asyncio.sleep(_POLL_SECONDS)
        return ranks

    async def _each_in_its_folder(self, method: Callable[..., Any], checkpoint: Path) -> None:
        groups = self._policy, self._critic
        await asyncio.gather(
            *(group.call(method, StateRequest(folder=checkpoint / group.role)) for group in groups)
        )
