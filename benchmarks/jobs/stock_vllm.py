"""An evaluation's samples on stock vLLM, without any scoring."""

import json
from pathlib import Path

from vllm import LLM, SamplingParams

from benchmarks.workloads import DEVICE, GROUP_SIZE


def evaluate(model, rows, longest, new_tokens):
    # CUDA graphs without the compiler are its fastest choice when start-up counts.
    settings = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
    if DEVICE == "cpu":
        settings = {"enforce_eager": True, "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.1}
    prompts = [json.loads(line)["prompt"] for line in Path(rows).read_text().splitlines()]
    engine = LLM(model, max_model_len=longest, **settings)
    engine.generate(prompts, SamplingParams(n=GROUP_SIZE, max_tokens=new_tokens), use_tqdm=False)
