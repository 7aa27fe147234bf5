"""A step's calls go straight to the rollout engine: `python -m benchmarks.agents.replay CALLS_FILE`.

The file holds each episode's calls, as the lengths of their prompts and replies.
"""

import asyncio
import json
import os
import time
from pathlib import Path

import numpy as np

from benchmarks.agents.workload import CACHE_GIB, CALL, FOLDER, WORKLOAD
from benchmarks.generators import Paceline, setup_for
from benchmarks.workloads import CONFIG, DEVICE, GROUP_SIZE
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.services.controller.groups.actor_options import vllm_environment


async def replay(engine, episodes):
    """As in a job, a group shares its first prompt, a call extends the one before, and no episode waits."""

    async def play(number, calls):
        random, context = np.random.default_rng(number // GROUP_SIZE), []
        for prompt_tokens, sampled_tokens in calls:
            context += random.integers(CALL + 1, CONFIG.vocab_size, prompt_tokens - len(context)).tolist()
            turn = GroupRequest(key=0, prompt_ids=context, seeds=[number])
            request = SampleRequest(
                groups=[turn], max_new_tokens=sampled_tokens, temperature=1, are_turns=True
            )
            async for finished in engine.sample(request):
                context = context + finished[0][0].ids
            assert len(context) == prompt_tokens + sampled_tokens

    await asyncio.gather(*(play(number, calls) for number, calls in enumerate(episodes)))


def timed(calls_file):
    os.environ.update(vllm_environment(DEVICE, "bfloat16"))
    episodes = json.loads(Path(calls_file).read_text())
    sizes = {"max_length": 2 * WORKLOAD.prompt_tokens + WORKLOAD.cap, "cache_bytes": CACHE_GIB * 2**30}
    contender = Paceline(setup_for(str(FOLDER / "model")).model_copy(update=sizes))
    contender.run(replay(contender.rollout, [calls[:2] for calls in episodes]))  # a warm-up
    contender.forget()
    started = time.perf_counter()
    contender.run(replay(contender.rollout, episodes))
    return time.perf_counter() - started
