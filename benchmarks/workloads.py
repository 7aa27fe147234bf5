"""The model and the batches that every contender gets."""

import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3Config

from benchmarks.shapes import qwen3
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
        """The chance of EOS per token at which capped samples are, on average, as long as `lengths`."""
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
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
    CONFIG = Qwen3Config(**CONFIG.to_diff_dict() | sizes | {"layer_types": None, "head_dim": 32})
    WORKLOADS = [replace(MATH, name="miniature", prompts=2, prompt_tokens=8, median=20, cap=32)]
    LONG_SAMPLES = []
BY_NAME = {workload.name: workload for workload in WORKLOADS + LONG_SAMPLES}


def prepared(workload, size="0.6B"):
    """A folder with a random `model` that stops at the workload's mean length, and `prompts.jsonl`."""
    folder = SCRATCH / f"{workload.name}-{size}"
    if not (folder / "prompts.jsonl").exists():
        _random_model(workload, CONFIG if size == "0.6B" else qwen3(size)).save_pretrained(folder / "model")
        _word_tokenizer().save_pretrained(folder / "model")
        texts = (" ".join(f"w{token}" for token in ids) for ids in workload.prompt_ids(16 * workload.prompts))
        (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return folder


@torch.no_grad()
def _random_model(workload, config):
    """Channel 0 carries a constant from the embedding to the head, where it acts as a bias on EOS."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    decoder, table = model.model, model.lm_head.weight
    for layer in decoder.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    # Large embeddings keep the stream's norm, and so the bias, steady. A small last norm tames their logits.
    table.normal_()
    table[:, 0], table[EOS, 1:] = 8, 0
    decoder.norm.weight.fill_(2**-7)
    ids = torch.randint(1, CONFIG.vocab_size, (1, workload.prompt_tokens + workload.median), device=DEVICE)
    hidden = decoder(ids).last_hidden_state[0, workload.prompt_tokens :]
    others = (hidden @ table[1:].T).float().logsumexp(1).mean()
    table[EOS, 0] = (others + torch.tensor(workload.stop_probability()).logit()) / hidden[:, 0].float().mean()
    return model


def _word_tokenizer():
    words = {f"w{token}" if token != EOS else "</s>": token for token in range(CONFIG.vocab_size)}
    core = Tokenizer(models.WordLevel(words, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")
