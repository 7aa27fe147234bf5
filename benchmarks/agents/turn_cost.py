"""What turns and episodes cost the host, against a model that answers at once.

The gateway and the controller both run in this process, so Ray's transfers between them are not counted.
"""

import asyncio
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.agents.workload import CALL, TURNS, WORKLOAD, write_job
from benchmarks.workloads import CONFIG, EOS, GROUP_SIZE
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.messages import Sampling
from paceline.services.controller.rollout.episodes.scripted import ScriptedModel, local_runner
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.data.order import draws
from paceline.services.plan.plan import make_plan

PROMPTS = 2
_REPLY = [*range(200, 262), CALL, EOS]


class Case(NamedTuple):
    job: JobSpec
    batches: int  # in a round


def turn_costs():
    """Returns each round's seconds for an episode of one turn, and for a further turn of 8 and of 80.

    The agents have processes of their own, whose time is not counted.
    """
    # Short and long episodes play as many turns in all.
    cases = [Case(_job(1), 10), Case(_job(TURNS), 10), Case(_job(10 * TURNS), 1)]
    return [
        (single, (usual - single) / (TURNS - 1), (tenfold - single) / (10 * TURNS - 1))
        for single, usual, tenfold in asyncio.run(_play_rounds(cases, 20, time.process_time))
    ]


def key_costs():
    """Returns each round's seconds in all processes, for an episode in a reused process and in a new one."""
    code = Path(__file__).with_name("sdk_agent.py")
    jobs = (
        _job(1, f"rollout.agent={code}:{name}", "rollout.options=null")
        for name in ("with_named_key", "with_key_from_environment")
    )
    return asyncio.run(_play_rounds([Case(job, 1) for job in jobs], 5, _time_of_all_processes))


def _job(turns, *settings):
    limit = f"rollout.max_new_tokens={WORKLOAD.cap * 10}"
    return load_job(write_job(with_agent=True, turns=turns), [limit, *settings])


async def _play_rounds(cases, rounds, clock):
    """Each round plays every case, so that a change in the machine's speed falls on all of them."""
    plan, model = make_plan(load_job(write_job(with_agent=True), [])), ScriptedModel(lambda _: _REPLY)
    prompts = [plan.train.prompts[row] for row in range(PROMPTS)]
    async with AsyncExitStack() as stack:
        runners = [
            await stack.enter_async_context(local_runner(job, plan.observations, CONFIG.vocab_size, model))
            for job, _ in cases
        ]
        _warm_up, *timed = [
            [await _episode_seconds(*pair, prompts, clock) for pair in zip(runners, cases, strict=True)]
            for _ in range(1 + rounds)
        ]
    return timed


async def _episode_seconds(runner, case, prompts, clock):
    """Returns the mean time for an episode, with its share of making the group's batch."""
    sampling, shapes = Sampling(max_new_tokens=case.job.rollout.max_new_tokens, temperature=1), []

    def on_group(key, trajectories):
        group_batch(trajectories, len(prompts[key].ids))
        shapes.extend(
            (len(each.episode.calls), len(each.branches), each.episode.error) for each in trajectories
        )

    started = clock()
    for _ in range(case.batches):
        await runner.generate(prompts, draws(0, PROMPTS, 0, PROMPTS, GROUP_SIZE), sampling, on_group)
    seconds = clock() - started
    assert set(shapes) == {(case.job.rollout.max_turns, 1, None)}, shapes
    return seconds / len(shapes)


def _time_of_all_processes():
    """The time of a process that has ended is in its parent's count."""
    every = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:4]) for process in every)
