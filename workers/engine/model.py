"""torchtitan's decoder, configured from a Hugging Face config and run on packed rows.

Llama is built as Qwen3 without its query and key norms. torchtitan's own Llama rotates complex pairs,
which would need permuted weights on every load and sync, and which torch.compile cannot fuse.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torchtitan.models.common.attention import GQAttention, QKVLinear
from torchtitan.models.common.embedding import Embedding
from torchtitan.models.common.feed_forward import FeedForward
from torchtitan.models.common.linear import Linear
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock
from torchtitan.protocols.module import Module

from workers.engine.attention import Layout, PackedAttention
from workers.model_shape import ModelShape

Result = TypeVar("Result")
# (hidden states [N, D], the head's weight, its bias) -> whatever the caller wants of them
Readout = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], Result]

_HUGGING_FACE_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}


def hugging_face_name(name: str) -> str:
    parts = [_HUGGING_FACE_NAMES.get(part, part) for part in name.split(".") if part != "qkv_linear"]
    return ".".join(parts if parts[0] == "lm_head" else ["model", *parts])


class Rotations:
    """Rotary angles from transformers' own frequencies, so that every kind of scaling agrees with it."""

    def __init__(self, config: Any, device: torch.device) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope, dim = config.rope_parameters, config.head_dim
        if rope["rope_type"] == "default":
            frequencies, self._gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:
            frequencies, self._gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: torch.Tensor) -> torch.Tensor:
        """[L] -> cosines and sines [1, L, 2, head_dim / 2], made once for all layers."""
        angles = positions[:, None].float() * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1)[None] * self._gain


class Rotary(Module):
    """Takes the row's `Rotations` where torchtitan passes positions."""

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q: torch.Tensor, k: torch.Tensor, rotations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cos, sin = rotations[:, :, None, :1], rotations[:, :, None, 1:]
        signs = torch.arange(-1, 2, 2, device=q.device)[:, None]

        def rotate(heads: torch.Tensor) -> torch.Tensor:
            # A flip, unlike slicing and joining, compiles to one plain kernel in both directions.
            halves = heads.float().unflatten(-1, (2, -1))
            return (halves * cos + halves.flip(-2) * (sin * signs)).flatten(-2).to(heads.dtype)

        return rotate(q), rotate(k)


class ReadoutLinear(Linear):
    """Lends its weight to a readout inside its own forward, which is where FSDP has it gathered."""

    @dataclass(kw_only=True, slots=True)
    class Config(Linear.Config):
        pass

    def forward(self, hidden: torch.Tensor, readout: Readout[Result]) -> Result:
        return readout(hidden, self.weight, self.bias)


class PackedDecoder(Qwen3Model):
    _skip_lm_head = True

    def forward(
        self,
        ids: torch.Tensor,
        rotations: torch.Tensor,
        layout: Layout,
        sources: torch.Tensor,
        readout: Readout[Result],
    ) -> Result:
        hidden = super().forward(ids[None], rotations, layout)[0]
        return self.lm_head(hidden.index_select(0, sources), readout)


def build_model(shape: ModelShape) -> PackedDecoder:
    """On the meta device: no memory is taken before the model is sharded."""

    def linear(inputs: int, outputs: int, bias: bool) -> Linear.Config:
        return Linear.Config(in_features=inputs, out_features=outputs, bias=bias)

    def norm(size: int) -> RMSNorm.Config:
        return RMSNorm.Config(normalized_shape=size, eps=shape.norm_eps)

    def block() -> Qwen3TransformerBlock.Config:
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        return Qwen3TransformerBlock.Config(
            attention_norm=norm(shape.hidden),
            attention=GQAttention.Config(
                dim=shape.hidden,
                n_heads=shape.heads,
                n_kv_heads=shape.kv_heads,
                head_dim=shape.head_dim,
                qkv_linear=QKVLinear.Config(
                    head_dim=shape.head_dim,
                    wq=linear(shape.hidden, queries, shape.attention_bias),
                    wkv=linear(shape.hidden, keys, shape.attention_bias),
                ),
                qk_norm=norm(shape.head_dim) if shape.qk_norm else None,
                rope=Rotary.Config(),
                inner_attention=PackedAttention.Config(),
                wo=linear(queries, shape.hidden, shape.attention_bias),
            ),
            ffn_norm=norm(shape.hidden),
            feed_forward=FeedForward.Config(
                w1=linear(shape.hidden, shape.feed_forward, shape.mlp_bias),
                w3=linear(shape.hidden, shape.feed_forward, shape.mlp_bias),
                w2=linear(shape.feed_forward, shape.hidden, shape.mlp_bias),
            ),
        )

    config = Qwen3Model.Config(
        dim=shape.hidden,
        vocab_size=shape.vocabulary,
        tok_embeddings=Embedding.Config(num_embeddings=shape.vocabulary, embedding_dim=shape.hidden),
        layers=[block() for _ in range(shape.layers)],
        norm=norm(shape.hidden),
        lm_head=ReadoutLinear.Config(in_features=shape.hidden, out_features=shape.vocabulary),
        enable_weight_tying=shape.tied,
    )
    with torch.device("meta"):
        return PackedDecoder(config)
