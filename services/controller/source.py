"""Where a step's batch comes from. Online and offline algorithms differ in this alone."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from paceline.protocol.batch import Batch
from paceline.protocol.records import EvalRecord
from paceline.services.controller.rollout.experience import ScoredGroup
from paceline.services.controller.stopwatch import Stopwatch

EVAL_ROWS = 64  # held-out rows that the trainer gets at once


class TrainBatch(NamedTuple):
    batch: Batch
    prompts_taken: int  # from the seeded order
    groups: Sequence[ScoredGroup] = ()  # all that were sampled, filtered ones too
    reward_errors: Sequence[str] = ()


class Evaluation(NamedTuple):
    record: EvalRecord
    reward_errors: Sequence[str] = ()


class BatchSource(Protocol):
    async def train_batch(self, step: int, clock: Stopwatch) -> TrainBatch:
        """With all that the losses read. Steps are asked for in order."""

    async def evaluate(self, step: int) -> Evaluation: ...

    def cancel(self) -> None:
        """Whatever runs ahead."""
