"""One evaluation: held-out rows are sampled and scored, and become a record."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import numpy as np

from paceline.protocol.batch import Batch
from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import EvalResult, Sampling
from paceline.protocol.records import EvalRecord, SampleRecord
from paceline.services.controller.evaluation.figures import Slice, figures_of
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.reports.samples import sample_records
from paceline.services.controller.scoring.group_scorer import (
    ScoredGroup,
    penalized_as_one,
    reward_errors,
    rewards_of,
)
from paceline.services.controller.scoring.reward_failures import TracebackLog
from paceline.services.data.held_out import slices_of
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.plan.plan import Plan
from paceline.services.plan.user_code import source_digest
from paceline.services.run.manifest import digest_of, job_settings
from paceline.workers.actors.model_actors import TrainerActor

EVAL_ROWS = 64  # held-out rows or samples that the trainer gets at once
_SAMPLES_AT_ONCE = 4096
_MULTIMODAL_ROWS = 128  # whose pixels are in memory at once
# Besides the sampling and users' code, these keys of `rollout` decide where a sample ends and what it meets.
_SHAPE_SAMPLES = ("stop", "options", "max_turns", "max_turn_tokens", "max_observation_tokens")
Generate = Callable[[Sequence[Prompt], list[Draw], Sampling], Awaitable[list[ScoredGroup]]]


class Evaluation(NamedTuple):
    record: EvalRecord
    samples: Sequence[SampleRecord] = ()
    groups: Sequence[ScoredGroup] = ()
    reward_errors: Sequence[str] = ()


class Evaluator:
    """It samples from whichever weights the rollout engines serve."""

    def __init__(self, plan: Plan, generate: Generate, trainer: ActorGroup, tracebacks: TracebackLog) -> None:
        self._plan, self._job, self._generate = plan, plan.job, generate
        self._trainer, self._tracebacks = trainer, tracebacks

    async def evaluate(self, step: int) -> Evaluation:
        job = self._job
        groups = penalized_as_one(await self._sample(step), job, trains=False)
        self._tracebacks.add(step, rewards_of(groups))
        records = [sample_records(step, [group], job.show_columns) for group in groups]
        slices = {}
        for name, rows in slices_of(self._plan.evaluated, job.eval.by).items():
            losses = await self._losses([groups[row] for row in rows]) if job.teacher else []
            problems = [self._problem_of(row) for row in rows]
            slices[name] = Slice(len(rows), [records[row] for row in rows], problems, losses)
        record = eval_record(step, self._plan, slices)
        for name in record.slices:
            for sample in (sample for group in slices[name].groups for sample in group):
                sample.slice = name
        samples = [sample for group in records for sample in group]
        return Evaluation(record, samples, groups, reward_errors(groups, must_score=False))

    def _problem_of(self, row: int) -> int:
        """An environment or an agent may make another task of each row, whatever its prompt."""
        if self._job.rollout.rewards_itself:
            return row
        prompt = self._plan.evaluated.prompts[row]
        return hash((prompt.as_bytes(), repr(prompt.row.answer)))

    async def _sample(self, step: int) -> list[ScoredGroup]:
        job, prompts, groups = self._job, self._plan.evaluated.prompts, list[ScoredGroup]()
        size = _SAMPLES_AT_ONCE // job.eval.samples
        if self._plan.multimodal:
            size = min(size, _MULTIMODAL_ROWS)
        for first in range(0, len(prompts), size):
            rows = range(len(prompts))[first : first + size]
            drawn = [_draw(job.seed, row, job.eval.samples) for row in rows]
            groups += await self._generate(prompts, drawn, _sampling(job))
            # Later on, a failed evaluation is not worth the steps since the last checkpoint.
            if step == first == 0 and all(reward.error for reward in rewards_of(groups)):
                self._tracebacks.add(step, rewards_of(groups))
                reward_errors(groups, must_score=True)
        return groups

    async def _losses(self, groups: list[ScoredGroup]) -> list[EvalResult]:
        size, results = max(1, EVAL_ROWS // self._job.eval.samples), []
        for first in range(0, len(groups), size):
            batch = Batch.joined([group.batch for group in groups[first : first + size]])
            results.append((await self._trainer.call(TrainerActor.evaluate, batch))[0])
        return results


def _sampling(job: JobSpec) -> Sampling:
    return Sampling(
        max_new_tokens=job.eval_new_tokens,
        temperature=job.eval_temperature,
        top_p=job.eval.top_p or job.rollout.top_p,
        top_k=job.rollout.kept_tokens,
    )


def _draw(seed: int, row: int, samples: int) -> Draw:
    """Every evaluation of a run has the same seeds, so that steps differ by their weights alone."""
    states = np.random.SeedSequence([seed, row]).generate_state(samples, np.uint64)
    seeds = (states >> np.uint64(1)).tolist()  # vLLM takes signed seeds.
    # An environment makes its task from the first seed's lower half. Runs of any seed must get the same task.
    seeds[0] += row - seeds[0] % 2**32
    return Draw(0, row, seeds)


def eval_record(step: int, plan: Plan, slices: dict[str, Slice]) -> EvalRecord:
    job = plan.job
    whole, parts = figures_of(slices, job)
    return EvalRecord(
        **dict(whole),
        step=step,
        samples=job.eval.samples,
        temperature=job.eval_temperature,
        held_out=bool(plan.held_out.prompts) and plan.eval_is_held_out,
        by=job.eval.by,
        slices=parts if job.eval.by or len(parts) > 1 else {},
        fingerprint=_fingerprint(plan),
    )


def _fingerprint(plan: Plan) -> str:
    """Covers what the figures depend on, apart from the weights. It holds no path, as a run may move."""
    job = plan.job
    settings = job_settings(job)
    rewards = [job.reward_names, *((reward["weight"], reward["options"]) for reward in settings["reward"])]
    loss = {} if job.is_rewarded else job.algorithm.model_dump(exclude={"teacher", *job.algorithm.files()})
    # A module with a computed name is among these only until Python has cached its bytecode.
    data_digests = [digest for path, digest in plan.code.data_digests.items() if not path.endswith(".py")]
    return digest_of(
        [
            plan.held_out.fingerprints,
            job.eval.model_dump(include={"samples", "right", "threshold"}),
            _sampling(job).model_dump(),
            [settings["rollout"][key] for key in _SHAPE_SAMPLES],
            rewards,
            job.scoring.on_failure,
            loss,
            sorted([*map(source_digest, plan.code.sources.values()), *data_digests]),
        ]
    )
