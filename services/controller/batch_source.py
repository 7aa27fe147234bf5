"""Online and offline algorithms differ only in where a step's batch comes from."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from paceline.protocol.batch import Batch
from paceline.protocol.visuals import Visual
from paceline.services.controller.evaluation.held_out import Evaluation
from paceline.services.controller.scoring.group_scorer import ScoredGroup
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.data.prompt_set import Prompt


class Stopwatch:
    """It adds up a step's time by phase."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self.phases: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.phases[phase] = self.phases.get(phase, 0.0) + time.perf_counter() - started

    @property
    def step_seconds(self) -> float:
        return time.perf_counter() - self._started - self.phases.get("eval", 0.0)


class TrainBatch(NamedTuple):
    batch: Batch
    prompts_taken: int  # from the seeded order
    groups: Sequence[ScoredGroup] = ()  # all that were sampled, filtered ones too
    reward_errors: Sequence[str] = ()


class BatchSource(Protocol):
    async def generate(self, step: int, clock: Stopwatch) -> TrainBatch:
        """The batch holds all that the losses read. Steps are asked for in order."""

    async def evaluate(self, step: int) -> Evaluation: ...

    def cancel(self) -> None:
        """Cancel the work for later steps."""


async def load_visuals(
    multimodal: MultimodalProcessor | None, prompts: Sequence[Prompt]
) -> list[list[Visual]]:
    """Each row's pixels are decoded once, on a thread, for all samples and roles."""
    if multimodal is None:
        return [[] for _ in prompts]
    return await asyncio.gather(
        *(asyncio.to_thread(multimodal.visuals, each.media, each.where) for each in prompts)
    )
