"""torchtitan's decoder is configured from a Hugging Face config here, and runs on packed rows.

Every architecture is built as Qwen3, with or without its query and key norms. torchtitan's own Llama rotates
complex pairs, which would need permuted weights on every load and sync, and which torch.compile cannot fuse.
"""

import warnings
from typing import Any

import torch
from torchtitan.models.common.attention import QKVLinear
from torchtitan.models.common.embedding import Embedding
from torchtitan.models.common.linear import Linear
from torchtitan.models.common.moe import MoE, RoutedExperts, TokenChoiceTopKRouter
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher
from torchtitan.models.qwen3.model import Qwen3Model, Qwen3TransformerBlock

from paceline.workers.engine.models.attention import AttentionLayout, PackedAttention
from paceline.workers.engine.models.decoder import Decoder, ReadoutFn, Result, empty_scalar_head
from paceline.workers.engine.models.torchtitan_layers import (
    Rotary,
    Rotations,
    SplitAttention,
    SplitFeedForward,
    StackedExperts,
)
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.engine.parallel.row_split import RowSplit
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.splitting import stage_layers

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
    "moe": "mlp",
    "inner_experts": "experts",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
}
# torchtitan's router asks for float32 by autocast, which only a GPU has.
warnings.filterwarnings("ignore", "In CPU autocast", module="torchtitan")
_WITHOUT_NAME = ("model", "qkv_linear", "router", "routed_experts")


class TorchtitanDecoder(Decoder):
    def __init__(self, config: Any, shape: ModelShape, mesh: Mesh, device: torch.device) -> None:
        super().__init__()
        with torch.device("meta"):
            self.model = model = Qwen3Model(_model_config(config, shape))
        self._mesh, self._split = mesh, RowSplit(mesh)
        self._rotations = Rotations(config, shape.head_dim, device)
        own_layers = stage_layers(shape.layers, mesh.pipeline.size)[mesh.pipeline.rank]
        for layer in set(range(shape.layers)).difference(own_layers):
            del model.layers[str(layer)]
        if mesh.tensor.size > 1:
            model.tok_embeddings.tp_group = mesh.tensor.group
        if not (mesh.is_first_stage or (mesh.is_last_stage and shape.tied)):
            model.tok_embeddings = None
        if shape.tied or shape.scalar_head or not mesh.is_last_stage:
            model.lm_head = None
        model.score = empty_scalar_head(shape) if shape.scalar_head and mesh.is_last_stage else None
        if not mesh.is_last_stage:
            model.norm = None
        for module in model.modules():
            if isinstance(module, SplitAttention | SplitFeedForward):
                module.split = self._split
            elif isinstance(module, RoutedExperts):
                module.token_dispatcher.wire_meshes(ep_mesh=mesh.expert.mesh)

    def blocks(self) -> list[torch.nn.Module]:
        return list(self.model.layers.values())

    def hugging_face_name(self, name: str) -> str:
        parts = [_HUGGING_FACE_NAMES.get(part, part) for part in name.split(".") if part not in _WITHOUT_NAME]
        return ".".join(parts if parts[:1] in (["lm_head"], ["score"]) else ["model", *parts])

    def forward(
        self, inputs: torch.Tensor, layout: AttentionLayout, sources: torch.Tensor, readout: ReadoutFn[Result]
    ) -> Result | torch.Tensor:
        model, split, hidden = self.model, self._split, inputs
        if self._mesh.is_first_stage:
            hidden = split.reduce_scatter(model.tok_embeddings(split.local_ids(inputs)))
            if torch.is_grad_enabled():  # Under a frozen embedding, the first block would compile apart.
                hidden.requires_grad_()
        rotations = self._rotations(layout.positions)
        for block in model.layers.values():
            hidden = block(hidden, layout, rotations)
        if not self._mesh.is_last_stage:
            return hidden
        hidden = split.gather_row(model.norm(hidden))[0].index_select(0, sources)
        return readout(hidden, (model.score or model.lm_head or model.tok_embeddings).weight, None)


def _model_config(config: Any, shape: ModelShape) -> Qwen3Model.Config:
    return Qwen3Model.Config(
        dim=shape.hidden,
        vocab_size=shape.vocabulary,
        tok_embeddings=Embedding.Config(num_embeddings=shape.vocabulary, embedding_dim=shape.hidden),
        layers=[_block_config(config, shape, layer) for layer in range(shape.layers)],
        norm=RMSNorm.Config(normalized_shape=shape.hidden, eps=config.rms_norm_eps),
        lm_head=Linear.Config(in_features=shape.hidden, out_features=shape.vocabulary),
    )


def _block_config(config: Any, shape: ModelShape, layer: int) -> Qwen3TransformerBlock.Config:
    """Takes the sizes, biases and norms that transformers gives this layer."""

    def size(name: str) -> tuple[int, ...]:
        return shape.shapes.get(f"{shape.blocks[layer]}.{name}", ())

    def linear(name: str) -> Linear.Config:
        outputs, inputs = size(f"{name}.weight")
        return Linear.Config(in_features=inputs, out_features=outputs, bias=bool(size(f"{name}.bias")))

    def norm(name: str) -> RMSNorm.Config | None:
        width = size(f"{name}.weight")
        return RMSNorm.Config(normalized_shape=width[0], eps=config.rms_norm_eps) if width else None

    attention = SplitAttention.Config(
        dim=shape.hidden,
        n_heads=shape.heads,
        n_kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        qkv_linear=QKVLinear.Config(
            head_dim=shape.head_dim, wq=linear("self_attn.q_proj"), wkv=linear("self_attn.k_proj")
        ),
        qk_norm=norm("self_attn.q_norm"),
        rope=Rotary.Config(),
        inner_attention=PackedAttention.Config(window=shape.windows[layer]),
        wo=linear("self_attn.o_proj"),
    )
    if size("mlp.gate.weight"):
        mlp = {"moe": _experts_config(config, shape, linear("mlp.gate"))}
    else:
        matrices = {"w1": linear("mlp.gate_proj"), "w3": linear("mlp.up_proj"), "w2": linear("mlp.down_proj")}
        mlp = {"feed_forward": SplitFeedForward.Config(**matrices)}
    return Qwen3TransformerBlock.Config(
        attention_norm=norm("input_layernorm"),
        attention=attention,
        ffn_norm=norm("post_attention_layernorm"),
        **mlp,
    )


def _experts_config(config: Any, shape: ModelShape, gate: Linear.Config) -> MoE.Config:
    choice = {"num_experts": shape.experts, "top_k": shape.active_experts}
    experts = StackedExperts.Config(
        num_experts=shape.experts, dim=shape.hidden, hidden_dim=config.moe_intermediate_size
    )
    return MoE.Config(
        num_experts=shape.experts,
        router=TokenChoiceTopKRouter.Config(
            gate=gate, score_func="softmax", route_norm=config.norm_topk_prob, **choice
        ),
        routed_experts=RoutedExperts.Config(
            inner_experts=experts, token_dispatcher=AllToAllTokenDispatcher.Config(**choice)
        ),
        load_balance_coeff=None,  # Its bias is in no export, so the rollout would route differently.
    )
