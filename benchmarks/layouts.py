"""The layouts and memory that `paceline check` gives for large models on 80 GB GPUs. All is calculated."""

import math
from dataclasses import replace

from benchmarks.shapes import demand_of, qwen3
from paceline.services.plan.layout import make_layout
from paceline.services.plan.memory import GIB, H100_GIB, plan_cluster
from paceline.services.plan.memory.suggestion import suggest

GPU_BYTES = int(H100_GIB * GIB)
PROMPT_TOKENS, NEW_TOKENS = 1024, 4096
HEADER = [
    *(
        "Model",
        "Trains",
        "GPUs",
        "`trainer.parallel`",
        "`rollout.tensor`",
        "Micro-batch",
        "Checkpointing",
        "Offload",
    ),
    *("Trainer GiB", "Rollout GiB", "Fullest GPU"),
]
# The arguments of `row`. Without a layout, `check` suggests one.
CASES = [
    ("8B", True),
    ("8B", False),
    ("8B", False, {"fsdp": 8}, 1),
    ("32B", True),
    ("32B", False),
    ("32B", False, {"fsdp": 8, "tensor": 4}, 4),
    ("235B-A22B", False),
    ("235B-A22B", False, {"fsdp": 16, "pipeline": 8, "expert": 8}, 8, "separate"),
]


def row(name, lora, parallel=None, tensor=1, placement="auto"):
    memory_inputs = demand_of(
        qwen3(name),
        PROMPT_TOKENS,
        prompts_per_step=32,
        rollout={"max_new_tokens": NEW_TOKENS, "tensor": tensor},
        trainer={"parallel": parallel or {}},
        lora={} if lora else None,
        placement=placement,
    )
    if parallel is None:
        found = suggest(memory_inputs, make_layout(memory_inputs.job, math.inf, assume_vllm=True), GPU_BYTES)
        memory_inputs = replace(memory_inputs, job=found.job)
    job, (layout, memory) = memory_inputs.job, plan_cluster(memory_inputs, math.inf, GPU_BYTES)
    sizes = (memory.gpu_bytes["trainer"], memory.gpu_bytes["rollout"], memory.peak_bytes)
    gpus = f"{layout.gpus}{'*' * (parallel is None)}{', separate' * (not layout.colocated)}"
    return [
        *(name, "LoRA" if lora else "all", gpus, job.trainer.parallel.describe(), job.rollout.tensor),
        *(f"{memory.trainer_budget:,}", memory.checkpointing, memory.offloading),
        *(f"{size / GIB:.1f}" for size in sizes),
    ]


def table():
    rows = [HEADER, ["---"] * len(HEADER), *(row(*case) for case in CASES)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in rows)


if __name__ == "__main__":
    print(table())
