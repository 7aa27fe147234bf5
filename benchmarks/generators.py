"""The contenders of the generation benchmark."""

import asyncio
import os
import time

from transformers import AutoConfig
from vllm import LLM, SamplingParams

from benchmarks.workloads import BY_NAME, DEVICE, GROUP_SIZE
from paceline.protocol.messages import GroupRequest, ModelSource, RolloutSetup, SampleRequest
from paceline.services.controller.groups.actor_options import vllm_environment
from paceline.workers.hf.shape import ModelShape
from paceline.workers.rollout.vllm_engine.engine import VllmEngine, stock_engine_arguments

CACHE_TOKENS = 80_000  # No workload is preempted.


def setup_for(model):
    shape = ModelShape.of(AutoConfig.from_pretrained(model))
    return RolloutSetup(
        model=ModelSource(name=model),
        engine="vllm",
        device=DEVICE,
        precision="bfloat16",
        max_length=max(each.prompt_tokens + each.cap for each in BY_NAME.values()),
        max_sequences=256,
        cache_bytes=CACHE_TOKENS * shape.kv_cache_values * 2,
        stop_ids=[],
    )


class Paceline:
    drops_cache_after = None  # seconds

    def __init__(self, setup):
        async def start():
            self.rollout = VllmEngine(setup, load_format="auto")
            await self.rollout.llm.update_weight_version("0")

        self.run = asyncio.Runner().run
        self.run(start())

    def generate(self, samples):
        """Only a group can have a length of its own, so each sample is one."""
        groups = [
            GroupRequest(key=seed, prompt_ids=prompt, seeds=[seed], max_new_tokens=length)
            for seed, (prompt, length) in enumerate(samples)
        ]
        request = SampleRequest(groups=groups, max_new_tokens=1, temperature=1)

        async def count_tokens():
            interruption = asyncio.create_task(self._drop_cache())
            groups = [group async for part in self.rollout.sample(request) for group in part.values()]
            await interruption
            return sum(len(completion.ids) for group in groups for completion in group)

        return self.run(count_tokens())

    def forget(self):
        self.run(self.rollout.llm.reset_prefix_cache())

    async def _drop_cache(self):
        """This is what a weight sync does to the samples in flight, apart from sending weights."""
        if self.drops_cache_after is not None:
            await asyncio.sleep(self.drops_cache_after)
            await self.rollout.llm.pause_generation(mode="keep", clear_cache=False)
            assert await self.rollout.llm.reset_prefix_cache(reset_running_requests=True)
            await self.rollout.llm.resume_generation()


class Stock:
    def __init__(self, arguments):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"  # Its engine gets a process, as Paceline's does.
        self.engine = LLM(**arguments | {"load_format": "auto"})

    def generate(self, samples):
        settings = {"ignore_eos": True, "logprobs": 0, "flat_logprobs": True, "detokenize": False}
        outputs = self.engine.generate(
            [{"prompt_token_ids": prompt} for prompt, _ in samples],
            [SamplingParams(seed=seed, max_tokens=each[1], **settings) for seed, each in enumerate(samples)],
            use_tqdm=False,
        )
        return sum(len(output.outputs[0].token_ids) for output in outputs)

    def forget(self):
        self.engine.reset_prefix_cache()


def with_defaults(setup):
    kept = ("model", "dtype", "skip_tokenizer_init", "max_model_len", "kv_cache_memory_bytes")
    kept += ("gpu_memory_utilization", "logprobs_mode", "enforce_eager")
    return Stock({key: value for key, value in stock_engine_arguments(setup).items() if key in kept})


CONTENDERS = {
    "Paceline": Paceline,
    "vLLM's defaults": with_defaults,
    "vLLM in Paceline's settings": lambda setup: Stock(stock_engine_arguments(setup)),
}


def seconds_for(contender, workload, cap=None):
    """From an empty prefix cache to the last token, so with the prefill."""
    prompts, lengths = (
        workload.prompt_ids(workload.prompts),
        workload.lengths().clip(max=cap).flatten().tolist(),
    )
    samples = [(prompts[index // GROUP_SIZE], length) for index, length in enumerate(lengths)]
    contender.forget()
    started = time.perf_counter()
    tokens = contender.generate(samples)
    seconds = time.perf_counter() - started
    assert tokens == sum(lengths), (tokens, sum(lengths))
    return seconds


def warm_contender(name, model, *workloads):
    os.environ.update(vllm_environment(DEVICE, "bfloat16"))
    contender = CONTENDERS[name](setup_for(model))
    for workload in workloads:
        seconds_for(contender, BY_NAME[workload], cap=32)
    return contender


def timed(name, model, *workloads):
    contender = warm_contender(name, model, *workloads)
    return [seconds_for(contender, BY_NAME[workload]) for workload in workloads]


def with_and_without_a_sync(model, workload):
    contender = warm_contender("Paceline", model, workload)
    without = seconds_for(contender, BY_NAME[workload])
    contender.drops_cache_after = without / 2
    return seconds_for(contender, BY_NAME[workload]), without
