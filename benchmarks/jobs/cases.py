"""What `python -m benchmarks.jobs` can measure, by name."""

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.workloads import MATH, Workload

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Case:
    model: str  # a name in `shapes`, or `PRETRAINED`
    workload: Workload | None  # Without one, the job is the quickstart.
    target: float | None  # the least ratio of the peer's time to Paceline's
    algorithm: str = "grpo"
    keys: tuple[str, ...] = ()  # further keys of the job, as on the command line
    work: Literal["step", "start", "eval", "export", "check"] = "step"
    teacher: str | None = None
    image_side: int = 0  # in pixels, of the one image in each prompt
    miniature: bool = False  # of the random models
    baseline: "Case | None" = None  # a job on Paceline, to stand in the peer's place

    def with_keys(self, *keys):
        return replace(self, keys=(*self.keys, *keys))

    @property
    def is_online(self):
        return self.algorithm in ("grpo", "ppo")

    @property
    def longest(self):
        """Bounds the tokens of a prompt with one answer."""
        if self.workload is None:
            return 64
        image = (self.image_side // 32) ** 2 + 2 if self.image_side else 0
        return image + self.workload.prompt_tokens + self.workload.cap + 1


# Half of a row is its prompt, and the mean row has about as many tokens as the name says.
_OFFLINE_ROWS = (Workload("200", 256, 100, 85, 400), Workload("8000", 8, 4000, 3700, 6000))
_OFFLINE = {
    "sft": {"algorithm": "sft", "target": 1.5},
    "dpo": {"algorithm": "dpo", "target": 2},
    "kto": {"algorithm": "kto", "target": 1.5},
    "reward-model": {"algorithm": "reward_model", "target": 2},
    "distill": {"algorithm": "distill", "target": 1.5, "teacher": "Llama-3.2-3B"},
}
_GRPO_1B = Case("Llama-3.2-1B", MATH, None)
_LORA_4B = Case("4B", MATH, None, keys=("lora={}",))
_SMALL = Case("0.6B", Workload("small", 16, 64, 100, 256), None)

CASES = {
    **{
        f"{name}-{rows.name}": Case("Llama-3.2-1B", rows, **own)
        for name, own in _OFFLINE.items()
        for rows in _OFFLINE_ROWS
    },
    "grpo": Case("0.6B", MATH, 2.5),
    "grpo-long-prompt": Case("0.6B", Workload("long-prompt", 16, 2048, 200, 512), 4),
    "grpo-kl": Case("Qwen2.5-1.5B", MATH, 2.5, keys=("algorithm.kl_coef=0.02",)),
    "grpo-lora": Case("Qwen2.5-7B", MATH, 2, keys=("lora={}",)),
    "grpo-4b": Case("4B", MATH, 2.3),
    "grpo-moe": Case("30B-A3B-cut", MATH, 2),
    "grpo-gemma": Case("Gemma-3-4B", MATH, 2),
    "grpo-images": Case("Qwen3-VL-2B", Workload("picture", 16, 64, 400, 1024), 2, image_side=512),
    "overlap": replace(_LORA_4B.with_keys("rollout.max_staleness=1"), target=1.2, baseline=_LORA_4B),
    "ppo": replace(_GRPO_1B, target=1 / 1.6, algorithm="ppo", baseline=_GRPO_1B),
    "tenfold-batch": replace(_SMALL, workload=Workload("wide", 160, 64, 100, 256), target=1, baseline=_SMALL),
    "tenfold-length": replace(
        _SMALL, workload=Workload("long", 16, 640, 1000, 2560), target=1, baseline=_SMALL
    ),
    "start": Case("0.6B", MATH, 1, work="start"),
    "start-4b": Case("4B", MATH, 1, work="start"),
    "eval": Case("4B", MATH, 1, work="eval"),
    "export": Case("4B", Workload("few", 2, 16, 16, 32), 0.5, "sft", work="export"),
    "quickstart": Case(PRETRAINED, None, 5),
    "sft-135m": Case(PRETRAINED, replace(_OFFLINE_ROWS[0], prompts=4), 1.5, "sft"),
    "check": Case(PRETRAINED, None, 1, work="check"),
}
