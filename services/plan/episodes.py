"""What can be known of a job's agent, tools and environment before anything is sampled."""

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.secret_options import with_secret_values
from paceline.protocol.episodes import EnvironmentSetup


def environment_setup(job: JobSpec) -> EnvironmentSetup:
    rollout = with_secret_values(job.rollout)
    return EnvironmentSetup(
        tools=rollout.tools,
        environment=rollout.environment,
        agent=rollout.agent,
        options=rollout.options,
        seconds=rollout.episode_seconds if rollout.agent else rollout.call_seconds,
        memory_gib=rollout.episode_memory_gib,
        start_seconds=job.timeouts.start,
    )
