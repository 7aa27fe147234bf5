"""torchtitan's decoder, configured from a Hugging Face config and run on packed rows.

Llama is built as Qwen3 without its query and key norms. torchtitan's own Llama rotates complex pairs,
which would need permuted weights on every load and sync, and which torch.compile cannot fuse.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.nn.functional as F
from torchtitan.models.common.attention import GQAttention, QKVLinear
from torchtitan.models.common.embedding import Embedding
from torchtitan.models.common.feed_forward import FeedForward
from torchtitan.models.common.linear import Linear
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock

from workers.engine.attention import Layout, PackedAttention
from workers.engine.rotary import Rotary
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
    parts = [
        _HUGGING_FACE_NAMES.get(part, part) for part in name.split(".") if part not in ("qkv_linear", "rope")
    ]
    return ".".join(parts if parts[0] == "lm_head" else ["model", *parts])


class ReadoutLinear(Linear):
    """Lends its weight to a readout inside its own forward, which is where FSDP has it gathered."""

    @dataclass(kw_only=True, slots=True)
    class Config(Linear.Config):
        pass

    def forward(self, hidden: torch.Tensor, readout: Readout[Result]) -> Result:
        return readout(hidden, self.weight, self.bias)


class JoinedAttention(GQAttention):
    """Projects queries, keys and values in one matrix product."""

    @dataclass(kw_only=True, slots=True)
    class Config(GQAttention.Config):
        pass

    def forward(self, hidden: torch.Tensor, layout: Layout, rotations: torch.Tensor) -> torch.Tensor:
        parts = (self.qkv_linear.wq, self.qkv_linear.wk, self.qkv_linear.wv)
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        qkv = F.linear(hidden, torch.cat([part.weight for part in parts]), bias)
        qkv = qkv.unflatten(2, (-1, self.head_dim))
        if isinstance(layout.trees, torch.Tensor):
            norms = (self.q_norm.weight, self.k_norm.weight) if self.q_norm else (None, None)
            eps = self.q_norm.eps if self.q_norm else 0.0
            out, _ = torch.ops.paceline.rotary_attention(
                qkv, *norms, rotations, *layout, self.n_heads, eps, self.scaling, self.inner_attention.window
            )
        else:
            q, k, v = qkv.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], 2)
            if self.q_norm:
                q, k = self.q_norm(q), self.k_norm(k)
            out = self.inner_attention(*self.rope(q, k, rotations), v, layout, self.scaling)
        return self.wo(out.flatten(2))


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


def build_model(shape: ModelShape, *, triton: bool) -> PackedDecoder:
    """On the meta device: no memory is taken before the model is sharded."""
    if triton:
        from workers.engine import rotary_kernels  # noqa: F401 - It registers an operator.

    def linear(inputs: int, outputs: int, bias: bool) -> Linear.Config:
        return Linear.Config(in_features=inputs, out_features=outputs, bias=bias)

    def norm(size: int) -> RMSNorm.Config:
        return RMSNorm.Config(normalized_shape=size, eps=shape.norm_eps)

    def block() -> Qwen3TransformerBlock.Config:
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        return Qwen3TransformerBlock.Config(
            attention_norm=norm(shape.hidden),
            attention=JoinedAttention.Config(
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
