"""The reference, the teacher, the critic and the reward model score groups as these finish."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.protocol.batch import Batch, TeacherOutputs
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.groups.stateless_role import StatelessRole
from paceline.workers.actors.model_actors import RankActor, ReferenceActor


@dataclass
class _Slot:
    group: Batch
    result: Any = None


class ScoringQueue:
    """Groups that finish while the ranks are busy go together in their next call."""

    def __init__(self, ranks: ActorGroup | StatelessRole, method: Callable[..., Any]) -> None:
        self._ranks, self._method = ranks, method
        self._waiting: list[_Slot] = []
        self._turn = asyncio.Lock()

    async def result(self, group: Batch) -> Any:
        """Return the group's part of the `TokenScores` or the `TeacherOutputs` that the method returns."""
        self._waiting.append(own := _Slot(group.as_sampled()))
        await asyncio.sleep(0)  # Groups that finished together get in line together.
        async with self._turn:
            if own.result is None:
                slots = self._waiting.copy()
                whole = await self.result_alone(Batch.joined([slot.group for slot in slots]))
                masks = [slot.group.tokens.loss_mask for slot in slots]
                sizes = [
                    int(mask.sum()) if isinstance(whole, TeacherOutputs) else len(mask) for mask in masks
                ]
                for slot, part in zip(slots, whole.split(sizes), strict=True):
                    slot.result = part
                del self._waiting[: len(slots)]
        return own.result

    async def result_alone(self, batch: Batch) -> Any:
        """No other batch shares this pass, since that would change its last bits."""
        return (await self._ranks.call(self._method, batch))[0]


class ReferenceQueue(ScoringQueue):
    def __init__(self, roles: Roles, *, is_teacher: bool) -> None:
        self._is_teacher = is_teacher
        ranks = roles.reference or roles.trainer  # Under LoRA, the trainer stands in for the reference.
        super().__init__(ranks, ReferenceActor.score_as_teacher if self._is_teacher else RankActor.score)

    async def score(self, group: Batch, *, alone: bool = False) -> None:
        """Fill in the group's `teacher_outputs` or `reference_logprob`."""
        result = await (self.result_alone(group) if alone else self.result(group))
        if self._is_teacher:
            group.teacher_outputs = result
        else:
            group.tokens.reference_logprob = result.logprob
