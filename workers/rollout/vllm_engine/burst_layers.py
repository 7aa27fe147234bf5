"""Which of vLLM's models can decode in bursts, and running their layers on our kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec

from paceline.workers.rollout.vllm_engine.attention_kernels import (
    PagedRows,
    Rotation,
    append_to_cache,
    attend,
)
from paceline.workers.rollout.vllm_engine.layer_kernels import activate_and_mul, add_and_normalize

# Between their projection and their attention, these do no more than normalize and rotate each head.
_PLAIN_ATTENTION = (
    "Gemma3Attention",
    "LlamaAttention",
    "MistralAttention",
    "Qwen2Attention",
    "Qwen3Attention",
    "Qwen3MoeAttention",
)
# A sampled token is text, whose positions in time, height and width are all the same.
_PLAIN_ROTARY = (RotaryEmbedding.forward_cuda, MRotaryEmbedding.forward_cuda)


def layers_of(runner: Any, cache_group: Any) -> list[Any]:
    return [runner.compilation_config.static_forward_context[name] for name in cache_group.layer_names]


def why_not_in_bursts(runner: Any) -> str | None:
    """Names what the model needs and the kernels lack. The start-up check covers all that this overlooks."""
    config = runner.vllm_config
    if not config.use_v2_model_runner:
        return "vLLM runs this model on its older model runner"
    if config.model_config.return_sampling_mask:
        return "bursts draw from all tokens, and the job sets rollout.top_k or top_p"
    for group in runner.kv_cache_config.kv_cache_groups:
        spec = group.kv_cache_spec
        for layer in layers_of(runner, group):
            if type(layer) is not Attention or type(spec) not in (FullAttentionSpec, SlidingWindowSpec):
                return "the model has layers other than full or sliding-window attention"
            if getattr(layer.impl, "logits_soft_cap", None):
                return "the model caps its attention scores"
            if any(getattr(layer.impl, name, None) is not None for name in ("sinks", "alibi_slopes")):
                return "the model's attention has sinks or ALiBi"
            if layer.head_size not in (32, 64, 128, 256):
                return f"the model's heads have {layer.head_size} channels, not 32, 64, 128 or 256"
            cache, layout = layer.kv_cache, (layer.num_kv_heads, spec.block_size, 2 * layer.head_size)
            if cache.shape[1:] != layout or cache.stride(3) != 1 or cache.dtype != runner.dtype:
                return f"vLLM's {layer.attn_backend.get_name()} backend lays out its KV cache differently"
    layers = [layer for layer in runner.model.modules() if isinstance(layer, Attention)]
    if any(layer.kv_sharing_target_layer_name for layer in layers):
        return "the model's layers share keys and values"
    return None


@contextmanager
def burst_kernels(
    model: torch.nn.Module, batches: dict[Any, PagedRows], rope_positions: torch.Tensor
) -> Iterator[None]:
    """Within it, the model runs our kernels, and each attention layer on its own of `batches`."""
    replaced: dict[torch.nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if type(module) is SiluAndMul:
            replaced[module] = activate_and_mul
        elif type(module) is GeluAndMul and module.approximate == "tanh":
            replaced[module] = partial(activate_and_mul, is_gelu=True)
        elif type(module) is GemmaRMSNorm or (
            type(module) is RMSNorm and module.has_weight and not module.variance_size_override
        ):
            replaced[module] = partial(_norm, module)
    parents: dict[Any, Any] = {child: parent for parent in model.modules() for child in parent.children()}
    for layer, batch in batches.items():
        rotation = _rotation(parents.get(layer), rope_positions)
        replaced[layer] = partial(_attention, layer, batch, rotation)
        if rotation:  # The kernel that stores the keys then normalizes and rotates, which saves launches.
            replaced[parents[layer].rotary_emb] = lambda _positions, query, key: (query, key)
            replaced |= dict.fromkeys(_head_norms(parents[layer]), torch.nn.Identity())
    for module, forward in replaced.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in replaced:
            del vars(module)["forward"]


def _norm(norm: Any, hidden: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    normed, total = add_and_normalize(
        hidden, residual, norm.weight, norm.variance_epsilon, _gain_offset(norm)
    )
    return normed if residual is None else (normed, total)


def _gain_offset(norm: Any) -> float:
    return 1.0 if isinstance(norm, GemmaRMSNorm) else 0.0


def _attention(
    layer: Any, batch: PagedRows, rotation: Rotation | None, *projections: torch.Tensor
) -> torch.Tensor:
    query, key, value = (each.view(len(each), -1, layer.head_size) for each in projections)
    append_to_cache(query, key, value, layer.kv_cache, batch, rotation)
    return attend(query, layer.kv_cache, batch, layer.impl.scale).flatten(1)


def _rotation(parent: Any, positions: torch.Tensor) -> Rotation | None:
    if type(parent).__name__ not in _PLAIN_ATTENTION or getattr(parent, "do_llama_4_scaling", False):
        return None
    rotary = parent.rotary_emb
    is_plain = type(rotary).forward_cuda in _PLAIN_ROTARY
    if not (is_plain and rotary.is_neox_style and rotary.rotary_dim == rotary.head_size):
        return None
    if not (norms := _head_norms(parent)):
        return Rotation(positions, rotary.cos_sin_cache)
    query, key = norms
    return Rotation(
        positions, rotary.cos_sin_cache, query.weight, key.weight, query.variance_epsilon, _gain_offset(query)
    )


def _head_norms(parent: Any) -> list[Any]:
    return [parent.q_norm, parent.k_norm] if hasattr(parent, "q_norm") else []
