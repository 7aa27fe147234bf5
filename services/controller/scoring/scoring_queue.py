"""Forward passes for groups as they finish."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paceline.protocol.batch import Batch, TeacherOutputs
from paceline.services.controller.groups.actor_group import ActorGroup


@dataclass
class _Slot:
    group: Batch
    result: Any = None


class ScoringQueue:
    """Groups that finish while the ranks are busy go together in their next call."""

    def __init__(self, ranks: ActorGroup, method: Callable[..., Any]) -> None:
        self._ranks, self._method = ranks, method
        self._waiting: list[_Slot] = []
        self._turn = asyncio.Lock()

    async def result(self, group: Batch) -> Any:
        """Its part of the `TokenScores` or the `TeacherOutputs` that the method returns."""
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
        """What shares a pass changes its last bits. Here nothing does."""
        return (await self._ranks.call(self._method, batch))[0]
