"""A job's requests on bare vLLM, in the engine settings that Paceline uses."""

import os
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams

from benchmarks.measuring import report
from paceline.protocol.config.job_file import load_job
from paceline.services.controller.groups.actor_options import vllm_environment
from paceline.services.controller.groups.setups import rollout_setup
from paceline.services.data.order import draws
from paceline.services.plan.layout import make_layout
from paceline.services.plan.limits.cluster import Cluster
from paceline.services.plan.memory.budget import plan_memory
from paceline.services.plan.plan import make_plan
from paceline.workers.rollout.vllm_engine.engine import stock_engine_arguments
from paceline.workers.runtime.hardware import inspect_gpus, visible_gpus


def main(job):
    plan, gpus = make_plan(job), visible_gpus()[:1]
    layout = make_layout(job, Cluster.of(len(gpus)))
    # Its engine gets a process of its own, as behind Paceline's actor.
    os.environ.update(vllm_environment(layout.device, layout.precision), VLLM_ENABLE_V1_MULTIPROCESSING="1")
    setup = rollout_setup(
        plan, layout, plan_memory(plan, layout, inspect_gpus(gpus).gpu_bytes if gpus else None)
    )
    engine = LLM(**stock_engine_arguments(setup) | {"model": job.model, "load_format": "auto"})
    settings = {"max_tokens": job.rollout.max_new_tokens, "stop_token_ids": setup.stop_ids}
    steps, rows, count = [], plan.train.prompts, job.prompts_per_step
    for step in range(job.steps):
        drawn = draws(job.seed, len(rows), step * count, count, job.algorithm.group_size)
        prompts = [{"prompt_token_ids": rows[draw.row].ids.tolist()} for draw in drawn for _ in draw.seeds]
        parameters = [
            SamplingParams(seed=seed, logprobs=0, flat_logprobs=True, detokenize=False, **settings)
            for draw in drawn
            for seed in draw.seeds
        ]
        started = time.perf_counter()
        outputs = engine.generate(prompts, parameters, use_tqdm=False)
        seconds = time.perf_counter() - started
        steps.append(
            {"sample": seconds, "tokens": sum(len(output.outputs[0].token_ids) for output in outputs)}
        )
    report(steps)


if __name__ == "__main__":
    main(load_job(Path(sys.argv[1])))
