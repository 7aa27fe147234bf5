"""The shapes of published models, and what a job on one asks of memory. No weights are needed."""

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

MINIATURE = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64}
MINIATURE |= {"head_dim": 32, "vocab_size": 512}
_LLAMA = {"model_type": "llama", "vocab_size": 128_256}
_QWEN2 = {"model_type": "qwen2"}
_GEMMA = {"model_type": "gemma3_text", "vocab_size": 262_208, "head_dim": 256, "sliding_window": 1024}
_MOE = {"model_type": "qwen3_moe"} | _EXPERTS | {"moe_intermediate_size": 768}
_OTHERS = {
    "Llama-3.2-1B": ((16, 2048, 8192, 32, 8, True), _LLAMA | {"head_dim": 64}),
    "Llama-3.2-3B": ((28, 3072, 8192, 24, 8, True), _LLAMA),
    "Qwen2.5-1.5B": ((28, 1536, 8960, 12, 2, True), _QWEN2),
    "Qwen2.5-7B": ((28, 3584, 18944, 28, 4, False), _QWEN2 | {"vocab_size": 152_064}),
    "Gemma-3-4B": ((34, 2560, 10240, 8, 4, True), _GEMMA),
    "30B-A3B-cut": ((5, 2048, 6144, 32, 4, False), _MOE),  # as many of its 48 layers as train in 80 GB
}
# A VLM's language model, and the vision encoder that both have.
_VLMS = {"Qwen3-VL-2B": (28, 2048, 6144, 16, 8, True), "Qwen3-VL-4B": _SIZES["4B"]}
_ENCODER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
# These take the vocabulary's last ids.
VISION_MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
NAMES = (*_SIZES, *_OTHERS, *_VLMS)


def qwen3(name, **changes):
    architecture = {"model_type": "qwen3_moe"} | _EXPERTS if "-A" in name else {"model_type": "qwen3"}
    return AutoConfig.for_model(
        **architecture | _COMMON | dict(zip(_KEYS, _SIZES[name], strict=True)) | changes
    )


def config_of(name, *, miniature=False):
    """A bare size names Qwen3's. A miniature keeps the architecture, and little else."""
    changes = MINIATURE | {"num_attention_heads": 4, "num_key_value_heads": 2} if miniature else {}
    if name in _SIZES:
        return qwen3(name, **changes)
    if name in _VLMS:
        return _qwen3_vl(_COMMON | dict(zip(_KEYS, _VLMS[name], strict=True)) | changes, miniature)
    sizes, own = _OTHERS[name]
    if miniature and "num_experts" in own:
        changes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    return AutoConfig.for_model(**_COMMON | dict(zip(_KEYS, sizes, strict=True)) | own | changes)


def _qwen3_vl(text, miniature):
    sections, encoder = [24, 20, 20], _ENCODER | {"deepstack_visual_indexes": [5, 11, 17]}
    if miniature:
        sections = [6, 5, 5]
        encoder = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        encoder |= {"deepstack_visual_indexes": [0]}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections, "mrope_interleaved": True}
    return AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"rope_parameters": rope},
        vision_config=encoder | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        **{key: text["vocab_size"] - place for place, key in enumerate(VISION_MARKS, 1)},
    )


def demand_of(config, prompt_tokens, **settings):
    job = JobSpec.model_validate({"model": "none", "data": {"train": "none"}, "reward": "exact"} | settings)
    shape, length = ModelShape.of(config), prompt_tokens + job.rollout.max_new_tokens
    check_layouts(job, shape)
    parameter_counts = ParameterCounts.of(shape, job.lora and resolve_lora(job.lora, shape))
    return MemoryInputs(
        job, shape, parameter_counts, prompt_tokens, longest_trained=length - 1, max_length=length
    )
