"""A supported model's dimensions, and what follows from them: tensors, sizes and arithmetic."""

import math
from dataclasses import dataclass
from typing import Any, Self

from protocol.errors import BadInput

FAMILIES = ("llama", "qwen3")
# The other kinds change their frequencies with the sequence's length, which packing would mix up.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class ModelShape:
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_eps: float
    tied: bool
    qk_norm: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a transformers config. Refuses whatever the engine would compute differently."""
        rope = config.rope_parameters
        unsupported = {
            "quantized weights": getattr(config, "quantization_config", None),
            f"the activation '{config.hidden_act}'": config.hidden_act != "silu",
            f"'{rope.get('rope_type')}' rope scaling": rope.get("rope_type") not in ROPE_TYPES,
            "partial rotary embeddings": rope.get("partial_rotary_factor", 1.0) != 1.0,
            "sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        }
        if features := [name for name, present in unsupported.items() if present]:
            raise BadInput(f"the model uses {' and '.join(features)}, which Paceline does not support")
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            feed_forward=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            vocabulary=config.vocab_size,
            context=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            qk_norm=config.model_type == "qwen3",
            attention_bias=config.attention_bias,
            mlp_bias=getattr(config, "mlp_bias", False),
        )

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Shapes by Hugging Face name. A tied head has no entry."""
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.hidden)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in self._block().items()}
        shapes["model.norm.weight"] = (self.hidden,)
        return shapes if self.tied else shapes | {HEAD: shapes[EMBEDDING]}

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors().values())

    @property
    def block_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self._block().values())

    @property
    def cache_values(self) -> int:
        """Numbers that a sampler caches per token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def forward_flops(self, tokens: int, attended_pairs: int, targets: int) -> int:
        """Matrix arithmetic of a forward pass. A backward pass takes twice as much."""
        block = 2 * self.block_parameters * tokens + 4 * self.heads * self.head_dim * attended_pairs
        return self.layers * block + 2 * self.vocabulary * self.hidden * targets

    def _block(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.feed_forward, self.hidden),
            "mlp.up_proj": (self.feed_forward, self.hidden),
            "mlp.down_proj": (self.hidden, self.feed_forward),
        }
        norms = {"input_layernorm": self.hidden, "post_attention_layernorm": self.hidden}
        if self.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (size,) for name, size in norms.items()}
        for name, shape in matrices.items():
            shapes[f"{name}.weight"] = shape
            if self.mlp_bias if name.startswith("mlp") else self.attention_bias:
                shapes[f"{name}.bias"] = shape[:1]
        return shapes
