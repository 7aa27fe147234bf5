"""In a packed row, a token attends to its segment up to itself, and to all of the segment's ancestors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torchtitan.protocols.module import Module

from paceline.workers.engine.packing.rows import Segment, subtree_ends


class TreeMask(NamedTuple):
    start: int
    end: int
    allowed: torch.Tensor  # [end - start, end - start], queries by keys


class AttentionLayout(NamedTuple):
    """It is made once per row, and serves all layers."""

    trees: torch.Tensor | list[TreeMask]  # the Triton kernels' tiles, or dense masks
    positions: torch.Tensor  # [L]


def tree_masks(segments: list[Segment], device: torch.device) -> list[TreeMask]:
    reach, masks = subtree_ends(segments), []
    roots = [index for index, segment in enumerate(segments) if segment.parent is None]
    for root, next_root in zip(roots, [*roots[1:], len(segments)], strict=True):
        start, end = segments[root].start, reach[root]
        lengths = torch.tensor([segment.end - segment.start for segment in segments[root:next_root]])
        seen_until = torch.tensor(reach[root:next_root]).repeat_interleave(lengths)
        queries = torch.arange(start, end, device=device)[:, None]
        masks.append(TreeMask(start, end, (queries < seen_until.to(device, non_blocking=True)).tril()))
    return masks


def packed_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layout: AttentionLayout,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """All are [1, L, heads, dim]. A window counts positions; 0 turns it, or the cap on scores, off."""
    if isinstance(layout.trees, torch.Tensor):
        return torch.ops.paceline.tree_attention(q, k, v, sinks, *layout, scale, window, soft_cap)[0]
    return _attend_by_tree(q, k, v, layout.trees, layout.positions, scale, window, soft_cap, sinks)


class PackedAttention(Module):
    """This serves as torchtitan's `inner_attention`."""

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        window: int = 0

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.window = config.window

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: AttentionLayout, scale: float
    ) -> torch.Tensor:
        return packed_attention(q, k, v, layout, scale, self.window)


@torch.compiler.disable  # The loop's bounds change with every row.
def _attend_by_tree(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    masks: list[TreeMask],
    positions: torch.Tensor,
    scale: float,
    window: int,
    soft_cap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    sizes, outputs = [mask.end - mask.start for mask in masks], []
    pieces = (tensor.transpose(1, 2).split(sizes, dim=2) for tensor in (q, k, v))
    for (start, end, allowed), query, key, value in zip(masks, *pieces, strict=True):
        if window:
            allowed = allowed & (positions[start:end, None] - positions[start:end] < window)
        if not soft_cap and sinks is None:
            out = F.scaled_dot_product_attention(query, key, value, allowed, scale=scale, enable_gqa=True)
        else:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
            scores = (query @ key.mT).float() * scale
            scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
            scores = scores.masked_fill(~allowed, -torch.inf)
            total = scores.logsumexp(3, keepdim=True)
            total = total if sinks is None else torch.logaddexp(total, sinks.float()[:, None, None])
            out = (scores - total).exp().to(value.dtype) @ value
        outputs.append(out.transpose(1, 2))
    return torch.cat(outputs, dim=1)
