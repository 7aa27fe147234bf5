"""What can be known of a job's agent, tools and environment before anything is sampled."""

import json
from collections.abc import Iterable
from typing import Any

from paceline.protocol.config.algorithms.online import PolicyGradientSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.secret_options import with_secret_values
from paceline.protocol.episodes import AgentStart, EnvironmentSetup
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.protocol.redaction import known_secrets
from paceline.workers.episodes.agents import AgentFunction
from paceline.workers.episodes.loading import EpisodeCode


def environment_setup(job: JobSpec, program_digests: dict[str, str] | None = None) -> EnvironmentSetup:
    rollout = with_secret_values(job.rollout)
    options = json.dumps([rollout.options, rollout.agent and rollout.agent.command])
    return EnvironmentSetup(
        tools=rollout.tools,
        environment=rollout.environment,
        agent=rollout.agent,
        program_digests=program_digests or {},
        options=rollout.options,
        secrets=[secret for secret in known_secrets() if json.dumps(secret)[1:-1] in options],
        seconds=rollout.episode_seconds if rollout.agent else rollout.call_seconds,
        memory_gib=rollout.episode_memory_gib,
        start_seconds=job.timeouts.start,
    )


def tool_schemas(job: JobSpec) -> list[dict[str, Any]]:
    """They include the methods of an environment that has no `step`."""
    if job.rollout.agent:
        return []
    return [tool.schema() for tool in EpisodeCode(environment_setup(job)).tools.values()]


def check_episodes(job: JobSpec, rows: Iterable[tuple[str, Row]]) -> None:
    """Refuses code that cannot play these rows."""
    if not job.rollout.rewards_itself:
        return
    if job.pools.episodes and job.rollout.agent and job.rollout.agent.command:
        return  # Only that pool's nodes need to have the program.
    code = EpisodeCode(environment_setup(job))
    if environment := code.environment:
        is_rewarded = environment.has_step or environment.has_get_reward or job.reward
        if not is_rewarded and isinstance(job.algorithm, PolicyGradientSpec):
            raise BadInput(
                f"{environment.name} has neither 'step' nor 'get_reward', so the job needs a 'reward'"
            )
        for where, row in rows:
            environment.arguments(row, 0, where)
    if isinstance(code.agent, AgentFunction):
        for where, row in rows:
            start = AgentStart(episode="", row=row, seed=0, base_url="", api_key="", model="")
            code.agent.arguments(start, where)
