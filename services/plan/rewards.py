"""What can be known of a job's rewards before anything is sampled."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from paceline.protocol.config.job import AGENT_REWARD, ENVIRONMENT_REWARD, MODEL_REWARD, JobSpec
from paceline.protocol.config.rewards import ScoringSpec
from paceline.protocol.config.secret_options import with_secret_values
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Reward, RewardRequest, RewardSetup, Row
from paceline.workers.rewards.builtin import registry as builtin
from paceline.workers.rewards.function import RewardFunction, load_rewards
from paceline.workers.rewards.pool import RewardPool
from paceline.workers.rewards.scorer import context_of, without_samples

_MATH_ANSWERS = 100  # that are tried; each takes milliseconds


def reward_setup(job: JobSpec, steps: int | None = None) -> RewardSetup:
    return RewardSetup(
        rewards=[with_secret_values(part) for part in job.function_rewards],
        scoring=job.scoring,
        steps=steps or job.steps or 1,
        max_new_tokens=job.rollout.max_new_tokens,
        has_environment=bool(job.rollout.environment),
        start_seconds=job.timeouts.start,
    )


def check_rewards(job: JobSpec, rows: Sequence[tuple[str, Row]]) -> list[str]:
    """Refuses rewards that cannot score these rows, and returns warnings."""
    others = {
        MODEL_REWARD: job.model_reward,
        ENVIRONMENT_REWARD: job.rollout.environment,
        AGENT_REWARD: job.rollout.agent,
    }
    for part in job.function_rewards:
        if others.get(part.logged_as):
            raise BadInput(f"reward: the job logs its own '{part.logged_as}'; give this one another 'label'")
    functions = load_checked(reward_setup(job), rows)
    return [warning for function in functions for warning in _check_answers(function, rows)]


def load_checked(setup: RewardSetup, rows: Sequence[tuple[str, Row]]) -> list[RewardFunction]:
    """Loads the rewards into this process, without calling them, and refuses rows that they cannot take."""
    functions = load_rewards(setup.rewards, context_of(setup))
    for key in ("seconds", "memory_gib", "processes"):
        if _is_set(setup.scoring, key) and not functions:
            raise BadInput(f"'scoring.{key}' is set, but the job has no reward function")
    if _is_set(setup.scoring, "concurrency") and not any(each.traits.is_async for each in functions):
        raise BadInput("'scoring.concurrency' is set, but no reward is async; see scoring.processes")
    check_rows(functions, rows)
    return functions


def check_rows(functions: Sequence[RewardFunction], rows: Sequence[tuple[str, Row]]) -> None:
    for function in functions:
        function.check_rows([(where, without_samples(row)) for where, row in rows])
        if isinstance(function.function, builtin.BySource):
            for where, row in rows:
                try:
                    function.function.match_for(row.columns["data_source"])
                except BadInput as error:
                    raise BadInput(f"{where}: {error}") from None


def trial_call(job: JobSpec, row: Row, completion: str, completion_ids: list[int]) -> list[tuple[str, str]]:
    """Scores one sample as the job would, and returns each reward function's label and value as text."""
    setup = reward_setup(job)
    functions = load_rewards(setup.rewards, context_of(setup))
    if not functions or (setup.has_environment and any(each.reads("environments") for each in functions)):
        return []
    request = RewardRequest(
        row=row, completions=[completion], completion_ids=[completion_ids], truncated=[False]
    )

    async def score() -> list[Reward]:
        async with RewardPool(setup) as pool:
            return await pool.score(request)

    (reward,) = asyncio.run(score())
    if reward.error:
        failure = f"on the trial completion {completion!r:.80}, {reward.error}"
        raise BadInput(f"{failure}\n{reward.traceback or ''}".rstrip())
    lines = [(name, "none" if value is None else f"{value:g}") for name, value in reward.parts.items()]
    total = "unscored (is a `return` missing?)" if reward.total is None else f"{reward.total:g}"
    if reward.unparsed:
        total += " (no answer found in the completion)"
    return [*lines, ("total", total)]


def _is_set(scoring: ScoringSpec, key: str) -> bool:
    return getattr(scoring, key) != ScoringSpec.model_fields[key].default


def _check_answers(function: RewardFunction, rows: Sequence[tuple[str, Row]]) -> Iterator[str]:
    """A built-in reward always gives 0 for an answer that it cannot read."""
    reward, answers = function.function, dict[builtin.Match, list[tuple[str, str]]]()
    if not isinstance(reward, builtin.Match | builtin.BySource):
        return
    for where, row in rows:
        match = reward if isinstance(reward, builtin.Match) else reward.match_for(row.columns["data_source"])
        if match:
            answers.setdefault(match, []).append((where, row.answer or ""))
    for match, all_answers in answers.items():
        is_slow = match.read_answer is builtin.math.read_answer
        stride = math.ceil(len(all_answers) / _MATH_ANSWERS) if is_slow else 1
        tried = all_answers[::stride]
        unusable = [where for where, answer in tried if not _can_read(match, answer)]
        if len(unusable) == len(tried) and len(all_answers) == len(rows):
            raise BadInput(
                f"{unusable[0]}: no answer holds a {match.sought}, "
                f"so the '{function.name}' reward would always be 0"
            )
        if unusable:
            among = f" of {len(tried):,} tried" if len(tried) < len(all_answers) else ""
            yield (
                f"{len(unusable):,}{among} answers hold no {match.sought} and always score 0, "
                f"first at {unusable[0]}"
            )


def _can_read(match: builtin.Match, answer: str) -> bool:
    with suppress(TimeoutError):
        return match.expected(answer) is not None
    return False
