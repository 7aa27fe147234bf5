"""Offline batches come from the dataset's rows. Each is built, and scored by a reference, one step ahead."""

import asyncio
from collections import deque
from collections.abc import Sequence

from paceline.protocol.batch import Batch
from paceline.protocol.messages import EvalResult
from paceline.services.controller.batch_source import (
    Stopwatch,
    TrainBatch,
    load_visuals,
)
from paceline.services.controller.evaluation.figures import Slice
from paceline.services.controller.evaluation.held_out import EVAL_ROWS, Evaluation, eval_record
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.scoring.scoring_queue import ReferenceQueue
from paceline.services.data.held_out import slices_of
from paceline.services.data.offline_batches import offline_batch
from paceline.services.data.prompt_set import Prompt
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor


class DatasetSource:
    def __init__(self, plan: Plan, roles: Roles, prompts_taken: int) -> None:
        self._plan, self._job, self._trainer = plan, plan.job, roles.trainer
        self._reference = ReferenceQueue(roles, is_teacher=bool(plan.job.teacher))
        self._prompts_requested = prompts_taken
        self._ahead: deque[asyncio.Task[Batch]] = deque()
        self._held_out: dict[int, Batch] = {}  # by first row; they hold the reference's log-probs

    async def generate(self, step: int, clock: Stopwatch) -> TrainBatch:
        job, rows = self._job, self._plan.train.prompts
        works_ahead = not job.is_own_reference and not job.refreshes_reference_after(step)
        if job.refreshes_reference_after(step - 1):
            self._held_out.clear()
        while len(self._ahead) <= min(works_ahead, self._plan.steps - step):
            drawn = self._plan.train.draws(job.seed, self._prompts_requested, job.prompts_per_step, 0)
            self._ahead.append(asyncio.create_task(self._batch([rows[draw.row] for draw in drawn])))
            self._prompts_requested += job.prompts_per_step
        with clock("score"):
            return TrainBatch(await self._ahead.popleft(), job.prompts_per_step)

    async def evaluate(self, step: int) -> Evaluation:
        slices = {}
        for name, rows in slices_of(self._plan.held_out, None).items():
            parts = (rows[first : first + EVAL_ROWS] for first in range(0, len(rows), EVAL_ROWS))
            slices[name] = Slice(len(rows), losses=[await self._held_out_loss(part) for part in parts])
        return Evaluation(eval_record(step, self._plan, slices))

    def cancel(self) -> None:
        for task in self._ahead:
            task.cancel()

    async def _held_out_loss(self, rows: list[int]) -> EvalResult:
        if (batch := self._held_out.get(rows[0])) is None:
            batch = await self._batch([self._plan.held_out.prompts[row] for row in rows])
        if batch.teacher_outputs is None and batch.group_visuals is None:  # Those are too large to keep.
            self._held_out[rows[0]] = batch
        return (await self._trainer.call(TrainerActor.evaluate, batch))[0]

    async def _batch(self, rows: Sequence[Prompt]) -> Batch:
        batch = await asyncio.to_thread(  # The step before this one is being sent to the trainer.
            offline_batch,
            rows,
            self._job.algorithm,
            self._plan.longest_trained,
            await load_visuals(self._plan.multimodal, rows),
        )
        if self._job.needs_reference:
            await self._reference.score(batch, alone=True)
        return batch
