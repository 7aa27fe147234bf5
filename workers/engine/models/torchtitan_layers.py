"""These subclasses run torchtitan's layers on packed rows. Each sees only its rank's shards."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torchtitan.models.common.attention import GQAttention
from torchtitan.models.common.feed_forward import FeedForward
from torchtitan.protocols.module import Module

from paceline.workers.engine.models.attention import AttentionLayout
from paceline.workers.engine.models.lora import AdaptedLinear, expert_product
from paceline.workers.engine.parallel.row_split import RowSplit


class SplitAttention(GQAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(GQAttention.Config):
        pass

    split: RowSplit

    def forward(self, hidden: torch.Tensor, layout: AttentionLayout, rotations: torch.Tensor) -> torch.Tensor:
        split, linears, heads = self.split, self.qkv_linear, self.n_heads // self.split.tensor
        qkv = _fused_linear(split.gather(hidden), linears.wq, linears.wk, linears.wv)
        qkv = split.scatter_heads(qkv.unflatten(2, (-1, self.head_dim)), heads)
        out = self._attend(qkv, heads // split.context, layout, rotations)
        return _rowwise_linear(split.gather_heads(out).flatten(2), self.wo, split)

    def _attend(
        self, qkv: torch.Tensor, heads: int, layout: AttentionLayout, rotations: torch.Tensor
    ) -> torch.Tensor:
        if isinstance(layout.trees, torch.Tensor):
            norms = (self.q_norm.weight, self.k_norm.weight) if self.q_norm else (None, None)
            eps, window = self.q_norm.eps if self.q_norm else 0.0, self.inner_attention.window
            return torch.ops.paceline.rotary_attention(
                qkv, *norms, rotations, *layout, heads, eps, self.scaling, window
            )[0]
        kv_heads = (qkv.shape[2] - heads) // 2
        q, k, v = qkv.split([heads, kv_heads, kv_heads], 2)
        if self.q_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.inner_attention(*self.rope(q, k, rotations), v, layout, self.scaling)


class SplitFeedForward(FeedForward):
    @dataclass(kw_only=True, slots=True)
    class Config(FeedForward.Config):
        pass

    split: RowSplit

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = self.split.gather(hidden)
        return _rowwise_linear(F.silu(self.w1(hidden)) * self.w3(hidden), self.w2, self.split)


class StackedExperts(Module):
    """This is `inner_experts` in transformers' layout. torchtitan's own would round float32 to bfloat16."""

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        num_experts: int
        dim: int
        hidden_dim: int

    def __init__(self, config: Config) -> None:
        super().__init__()
        count, dim, width = config.num_experts, config.dim, config.hidden_dim
        self.gate_up_proj = torch.nn.Parameter(torch.empty(count, 2 * width, dim))
        self.down_proj = torch.nn.Parameter(torch.empty(count, dim, width))

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """`tokens` [R, D] are sorted by expert, and `counts` says how many each has."""
        ends = counts.cumsum(0, dtype=torch.int32)
        gate, up = expert_product(self, "gate_up_proj", tokens, ends).chunk(2, 1)
        return expert_product(self, "down_proj", F.silu(gate) * up, ends)


def _fused_linear(hidden: torch.Tensor, *linears: torch.nn.Linear) -> torch.Tensor:
    """Returns the layers' outputs side by side, from one matrix product."""
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    out = F.linear(hidden, torch.cat([linear.weight for linear in linears]), bias)
    if not any(isinstance(linear, AdaptedLinear) for linear in linears):
        return out
    parts = zip(linears, out.split([len(linear.weight) for linear in linears], 2), strict=True)
    return torch.cat([_with_lora(part, hidden, linear) for linear, part in parts], 2)


def _rowwise_linear(hidden: torch.Tensor, linear: torch.nn.Linear, split: RowSplit) -> torch.Tensor:
    """Applies a layer whose inputs are split over ranks. Its bias is added once, after their sum."""
    out = split.reduce_scatter(_with_lora(F.linear(hidden, linear.weight), hidden, linear))
    return out if linear.bias is None else out + linear.bias


def _with_lora(out: torch.Tensor, hidden: torch.Tensor, linear: torch.nn.Linear) -> torch.Tensor:
    return linear.add_update(out, hidden) if isinstance(linear, AdaptedLinear) else out


class Rotations:
    """The RoPE angles come from transformers' own frequencies, so that every kind of scaling agrees."""

    def __init__(self, config: Any, dim: int, device: torch.device) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            frequencies, self._gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:
            frequencies, self._gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: torch.Tensor) -> torch.Tensor:
        """Maps positions [L] to cosines and sines [1, L, 2, head_dim / 2], once for all layers."""
        angles = positions[:, None].float() * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1)[None] * self._gain


class Rotary(Module):
    """This is torchtitan's `rope`. It takes the row's `Rotations` where torchtitan passes positions."""

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q: torch.Tensor, k: torch.Tensor, rotations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _rotate(q, rotations), _rotate(k, rotations)


def _rotate(heads: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    cos, sin = rotations[:, :, None, :1], rotations[:, :, None, 1:]
    signs = torch.arange(-1, 2, 2, device=heads.device)[:, None]
    # A flip, unlike slicing and joining, compiles to one plain kernel in both directions.
    halves = heads.float().unflatten(-1, (2, -1))
    return (halves * cos + halves.flip(-2) * (sin * signs)).flatten(-2).to(heads.dtype)
