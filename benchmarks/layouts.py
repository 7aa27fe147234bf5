"""The layouts and memory that `paceline check` gives for large models on 80 GB GPUs. All is calculated."""

from benchmarks.shapes import demand_of, qwen3
from paceline.services.plan.limits.cluster import GIB, Cluster
from paceline.services.plan.search.advice import plan_cluster

PROMPT_TOKENS, NEW_TOKENS = 1024, 4096
HEADER = [
    *("Model", "Trains", "`gpus`", "`trainer.parallel`", "Replicas x tensor"),
    *("Micro-batch", "Checkpointing", "Offload", "Fullest GPU, GiB"),
]
CASES = [  # the arguments of `row`
    ("8B", True, 1),
    ("8B", False, 2),
    ("8B", False, 8),
    ("32B", True, 2),
    ("32B", False, 8),
    ("32B", False, 32),
    ("235B-A22B", True, 16),
    ("235B-A22B", False, 128),
]


def row(name, lora, gpus):
    settings = {
        "prompts_per_step": 32,
        "rollout": {"max_new_tokens": NEW_TOKENS},
        "lora": {} if lora else None,
    }
    job, layout, memory = plan_cluster(demand_of(qwen3(name), PROMPT_TOKENS, **settings), Cluster.of(gpus))
    return [
        *(name, "LoRA" if lora else "all", gpus if layout.colocated else f"{gpus}, separate"),
        *(job.trainer.parallel.describe(), f"{job.rollout.replicas} x {job.rollout.tensor}"),
        *(f"{memory.trainer_budget:,}", memory.checkpointing, memory.offloading),
        f"{memory.peak_bytes / GIB:.1f}",
    ]


def table():
    rows = [HEADER, ["---"] * len(HEADER), *(row(*case) for case in CASES)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in rows)


if __name__ == "__main__":
    print(table())
