"""The batches that every contender gets."""

import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import Qwen3Config

from benchmarks.shapes import MINIATURE
from paceline.protocol.batch import Batch, Completion

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP_SIZE, EOS = 8, 0
SCRATCH = Path(tempfile.gettempdir()) / "paceline-benchmarks"


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: int
    prompt_tokens: int
    median: int
    cap: int

    def prompt_ids(self, count):
        return np.random.default_rng(0).integers(1, CONFIG.vocab_size, (count, self.prompt_tokens)).tolist()

    def lengths(self):
        drawn = np.random.default_rng(0).lognormal(math.log(self.median), 0.6, (self.prompts, GROUP_SIZE))
        return drawn.clip(16, self.cap).astype(int)

    def group(self, _number, prompt, completions):
        return Batch.of_group(prompt, completions)

    def batch(self):
        """Random tokens in log-normal lengths, with all that GRPO's loss reads."""
        random = np.random.default_rng(1)

        def completion(length):
            ids = random.integers(1, CONFIG.vocab_size, length).tolist()
            return Completion(ids, [-12.0] * length, [0] * length, length == self.cap)

        groups = enumerate(zip(self.prompt_ids(self.prompts), self.lengths(), strict=True))
        batch = Batch.joined(
            [self.group(number, prompt, [*map(completion, sizes)]) for number, (prompt, sizes) in groups]
        )
        tokens = batch.tokens
        tokens.advantage = batch.per_token(
            torch.from_numpy(random.standard_normal(len(batch.truncated), "f"))
        )
        tokens.loss_weight = tokens.loss_mask / len(tokens)
        return batch

    def stop_probability(self):
        """The chance of EOS per token at which capped samples are, on average, as long as `lengths`.

        A workload whose median is its cap has samples of that one length.
        """
        if self.median == self.cap:
            return 0.0
        chances = np.geomspace(1e-4, 0.5, 2000)
        return chances[np.abs((1 - (1 - chances) ** self.cap) / chances - self.lengths().mean()).argmin()]


# Qwen3-0.6B's shape
CONFIG = Qwen3Config(
    num_hidden_layers=28,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    vocab_size=151_936,
    tie_word_embeddings=True,
    eos_token_id=EOS,
)
MATH = Workload("math", 32, 128, 400, 1024)
WORKLOADS = [MATH, Workload("long-prompt", 16, 2048, 200, 512)]
LONG_SAMPLES = [Workload("reasoning", 8, 256, 2000, 8192)]  # for generation only
if DEVICE == "cpu":  # A miniature, which shows only that a benchmark still runs.
    CONFIG = Qwen3Config(**CONFIG.to_diff_dict() | MINIATURE | {"layer_types": None})
    WORKLOADS = [replace(MATH, name="miniature", prompts=2, prompt_tokens=8, median=20, cap=32)]
    LONG_SAMPLES = []
BY_NAME = {workload.name: workload for workload in WORKLOADS + LONG_SAMPLES}
