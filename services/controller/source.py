"""Where a step's batch comes from. Online and offline algorithms differ in this alone."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from paceline.protocol.batch import Batch
from paceline.protocol.records import EvalRecord
from paceline.services.controller.rollout.experience import Group
from paceline.services.controller.stopwatch import Stopwatch

EVAL_ROWS = 64  # held-out rows that the trainer gets at once


class Material(NamedTuple):
    batch: Batch
    prompts_taken: int  # from the seeded order
    groups: Sequence[Group] = ()  # all that were sampled, filtered ones too
    reward_errors: Sequence[str] = ()


class Evaluation(NamedTuple):
    record: EvalRecord
    reward_errors: Sequence[str] = ()


class Source(Protocol):
    async def material(self, step: int, clock: Stopwatch) -> Material:
        """With all that the losses read. Steps are asked for in order."""

    async def evaluate(self, step: int) -> Evaluation: ...

    def cancel(self) -> None:
        """Whatever runs ahead."""
