"""What a turn costs the gateway and the controller together, against a model that answers at once.

Both run in this process. The agents have processes of their own, whose time is not counted.
"""

import asyncio
import time

from benchmarks.agents.workload import CALL, TURNS, WORKLOAD, write_job
from benchmarks.workloads import CONFIG, EOS, GROUP_SIZE
from paceline.protocol.config.job_file import load_job
from paceline.protocol.messages import Sampling
from paceline.services.controller.rollout.episodes.scripted import ScriptedModel, local_runner
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.data.order import draws
from paceline.services.plan.plan import make_plan

PROMPTS = 2
_REPLY = [*range(200, 262), CALL, EOS]


async def cpu_seconds(plan, turns):
    """Returns the time for episodes of `turns` turns, with making their batches."""
    job = load_job(write_job(with_agent=True, turns=turns), [f"rollout.max_new_tokens={WORKLOAD.cap * 10}"])
    sampling = Sampling(max_new_tokens=job.rollout.max_new_tokens, temperature=1)
    prompts, played = [plan.train.prompts[row] for row in range(PROMPTS)], []

    def on_group(key, trajectories):
        group_batch(trajectories, len(prompts[key].ids))
        played.extend(trajectories)

    async with local_runner(
        job, plan.observations, CONFIG.vocab_size, ScriptedModel(lambda _: _REPLY)
    ) as runner:
        started = time.process_time()
        await runner.generate(prompts, draws(0, PROMPTS, 0, PROMPTS, GROUP_SIZE), sampling, on_group)
        seconds = time.process_time() - started
    assert {(len(each.episode.calls), len(each.branches)) for each in played} == {(turns, 1)}, played[
        0
    ].episode
    return seconds


def turn_costs():
    """Returns seconds for an episode of one turn, and for each further turn in episodes of 8 and of 80."""
    plan = make_plan(load_job(write_job(with_agent=True), []))
    _warm_up, single, usual, tenfold = (
        asyncio.run(cpu_seconds(plan, turns)) / (PROMPTS * GROUP_SIZE) for turns in (2, 1, TURNS, 10 * TURNS)
    )
    return single, (usual - single) / (TURNS - 1), (tenfold - single) / (10 * TURNS - 1)
