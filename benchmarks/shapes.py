"""Qwen3's shapes, and what a job on one asks of memory. No weights are needed."""

from transformers import AutoConfig

from paceline.protocol.config.job import JobSpec
from paceline.services.plan.limits.feasibility import check_layouts
from paceline.services.plan.lora import resolve_lora
from paceline.services.plan.memory.inputs import MemoryInputs, ParameterCounts
from paceline.workers.hf.shape import ModelShape

_KEYS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
_SIZES = {
    "0.6B": (28, 1024, 3072, 16, 8, True),
    "4B": (36, 2560, 9728, 32, 8, True),
    "8B": (36, 4096, 12288, 32, 8, False),
    "32B": (64, 5120, 25600, 64, 8, False),
    "235B-A22B": (94, 4096, 12288, 64, 4, False),
}
_COMMON = {"head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40_960, "eos_token_id": 0}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}


def qwen3(name, **changes):
    architecture = {"model_type": "qwen3_moe"} | _EXPERTS if "-A" in name else {"model_type": "qwen3"}
    return AutoConfig.for_model(
        **architecture | _COMMON | dict(zip(_KEYS, _SIZES[name], strict=True)) | changes
    )


def demand_of(config, prompt_tokens, **settings):
    job = JobSpec.model_validate({"model": "none", "data": {"train": "none"}, "reward": "exact"} | settings)
    shape, length = ModelShape.of(config), prompt_tokens + job.rollout.max_new_tokens
    check_layouts(job, shape)
    parameter_counts = ParameterCounts.of(shape, job.lora and resolve_lora(job.lora, shape))
    return MemoryInputs(
        job, shape, parameter_counts, prompt_tokens, longest_trained=length - 1, max_length=length
    )
