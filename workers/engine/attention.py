"""Attention over a packed row: a token sees its segment up to itself, and all of the segment's parent."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torchtitan.protocols.module import Module

from workers.engine.packing import Segment


class TreeMask(NamedTuple):
    start: int
    end: int
    allowed: torch.Tensor  # [end - start, end - start], queries by keys


# What a row's attention needs, made once for all layers: the Triton kernels' tiles, or dense masks.
Layout = torch.Tensor | list[TreeMask]


def tree_masks(segments: list[Segment], device: torch.device) -> list[TreeMask]:
    roots = [index for index, segment in enumerate(segments) if segment.parent is None]
    masks = []
    for root, next_root in zip(roots, [*roots[1:], len(segments)], strict=True):
        start, end = segments[root].start, segments[next_root - 1].end
        lengths = torch.tensor([segment.end - segment.start for segment in segments[root:next_root]])
        owner = torch.repeat_interleave(lengths).to(device, non_blocking=True)  # 0 is the prompt
        masks.append(TreeMask(start, end, ((owner[:, None] == owner) | (owner == 0)).tril()))
    return masks


class PackedAttention(Module):
    """torchtitan's `inner_attention`. Its sharding rules look the arguments up by these names."""

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(
        self,
        q_BLNH: torch.Tensor,
        k_BLNH: torch.Tensor,
        v_BLNH: torch.Tensor,
        *,
        attention_masks: Layout,
        scale: float,
        enable_gqa: bool,
    ) -> torch.Tensor:
        if isinstance(attention_masks, torch.Tensor):
            return torch.ops.paceline.tree_attention(q_BLNH, k_BLNH, v_BLNH, attention_masks, scale)[0]
        return _attend_by_tree(q_BLNH, k_BLNH, v_BLNH, attention_masks, scale)


@torch.compiler.disable  # The loop's bounds change with every row.
def _attend_by_tree(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, masks: list[TreeMask], scale: float
) -> torch.Tensor:
    sizes = [mask.end - mask.start for mask in masks]
    pieces = (tensor.transpose(1, 2).split(sizes, dim=2) for tensor in (q, k, v))
    outputs = [
        F.scaled_dot_product_attention(query, key, value, mask.allowed, scale=scale, enable_gqa=True)
        for mask, query, key, value in zip(masks, *pieces, strict=True)
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)
