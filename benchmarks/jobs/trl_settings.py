"""TRL's fastest settings that fit a job on this machine."""

import math

import torch
from transformers import AutoConfig

from benchmarks.workloads import DEVICE
from paceline.workers.hf.shape import ModelShape

MICRO_BATCH = "per_device_train_batch_size"
_GIB, _GOOD_TOKENS = 2**30, 16_384
_CACHE_TOKENS = 65_536  # Samples end at different times, so a step of `math` holds about 57,000 at most.
_FULL_SPEED_TOKENS = 2048  # Shorter micro-batches lose more time than recomputing does.


def trl_settings(job, longest, cache_tokens=_CACHE_TOKENS):
    """`longest` bounds the tokens of a prompt with one answer."""
    rows = job.prompts_per_step * (job.algorithm.group_size if job.algorithm.is_online else 1)
    least = 2 if job.algorithm.name == "kto" else 1  # KTO pairs each row with another in its micro-batch.
    if DEVICE == "cpu":
        # Most CPUs are far slower in bfloat16. Offline rows are long enough alone, and then need no padding.
        settings = {"use_cpu": True, "bf16": False, "model_init_kwargs": {"dtype": "float32"}}
        return settings | {
            "pad_to_multiple_of": None,
            MICRO_BATCH: rows if job.algorithm.is_online else least,
        }

    shape, total = _shape_of(job.model), torch.cuda.get_device_properties().total_memory
    # bfloat16 weights and moments are faster and smaller than Paceline's float32 ones.
    settings = {"model_init_kwargs": {"dtype": "bfloat16"}, "use_liger_kernel": True}
    # TRL has its own fused head, and Liger's would replace a reward model's forward pass.
    settings["liger_kernel_config"] = {"fused_linear_cross_entropy": False}
    if shape.experts:  # Liger's experts tune for minutes, so transformers' grouped products stay.
        settings["liger_kernel_config"]["swiglu"] = False
    room = 0.9 * total - _state_bytes(job, shape)
    if job.algorithm.is_online:
        cache = 2 * shape.kv_cache_values * min(rows * longest, cache_tokens)
        vllm = 2 * shape.parameters + cache + 5 * _GIB
        room, most_tokens = room - vllm, 49_152
        settings |= {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": round(vllm / total, 2),
            # TRL's prompts reach vLLM longer by an image's tokens, and samples would be cut short.
            "vllm_max_model_length": 2 * longest if shape.vision_encoder else longest,
            "vllm_importance_sampling_correction": False,  # It would cost TRL another forward pass.
        }
    else:
        most_tokens = _GOOD_TOKENS  # Longer micro-batches only have more padding.
        settings["pad_to_multiple_of"] = None  # Every step has the same shapes anyway.
    row_tokens = longest * (2 if job.algorithm.name in ("dpo", "reward_model") else 1)
    tokens = room / _token_bytes(job, shape)
    size = _power_of_two(min(tokens, most_tokens) / row_tokens, least)
    if not _FULL_SPEED_TOKENS <= size * row_tokens <= tokens:
        settings["gradient_checkpointing"], size = True, _power_of_two(_GOOD_TOKENS / row_tokens, least)
    return settings | {MICRO_BATCH: math.gcd(size, rows)}


def with_less_memory(settings):
    """For a second try, after the estimate has proved too low."""
    if settings[MICRO_BATCH] > 2:
        return settings | {MICRO_BATCH: settings[MICRO_BATCH] // 2}
    return settings | {"gradient_checkpointing": True}


def _power_of_two(most, least):
    return 2 ** int(math.log2(max(least, most)))


def _shape_of(folder):
    return ModelShape.of(AutoConfig.from_pretrained(folder))


def _state_bytes(job, shape):
    """Weights, gradients and two moments, and any frozen model beside them."""
    if job.lora:
        return 2 * shape.parameters
    frozen = _shape_of(job.teacher or job.model).parameters if job.needs_reference else 0
    return 8 * shape.parameters + 2 * frozen


def _token_bytes(job, shape):
    """What the backward pass keeps for one token. The factors fit Qwen3-0.6B with Liger's layers."""
    layer = 6 * shape.hidden + 3 * shape.feed_forward + 4 * shape.heads * shape.head_dim
    layer += 3 * shape.active_experts * shape.hidden
    has_more = job.lora or shape.vision_encoder
    logits = 16 * shape.vocabulary if job.teacher else 0  # GKDTrainer makes them whole.
    return 2 * shape.layers * layer * (1.4 if has_more else 1) + logits
