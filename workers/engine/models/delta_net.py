"""Qwen3.5's linear attention (Gated DeltaNet) runs over a packed row here.

The state and the short convolution start afresh at each root, and every other segment goes on from its
parent's last state and last tokens. So a prefix is shared here just as it is in full attention.
"""

import importlib.util
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from paceline.protocol.messages import EngineSetup
from paceline.workers.engine.packing.rows import Segment
from paceline.workers.runtime.device import to_device

Tensors = Sequence[torch.Tensor]


class Depth(NamedTuple):
    """One call of the delta rule takes all segments that have equally many ancestors."""

    bounds: torch.Tensor  # [segments + 1]
    lengths: list[int]
    parents: torch.Tensor  # [segments] among those of the depth before; empty for the roots
    has_children: bool


class Recurrence(NamedTuple):
    """This reorders a row once for all layers, by the depth of its segments.

    Before each segment stands a lead: the tokens that its first convolution window reaches back to. So one
    plain convolution serves all segments. A lead neither decays a state nor writes to it.
    """

    places: torch.Tensor  # [M] in the row; L, a token of zeros, is before a sample's start
    is_own: torch.Tensor  # [M, 1] false in a lead
    row_order: torch.Tensor  # [L] among those M
    depths: list[Depth]

    @classmethod
    def of(cls, segments: list[Segment], width: int, device: torch.device) -> Self:
        def indices(values: Any) -> torch.Tensor:
            return to_device(np.asarray(values, np.int64), device)

        lead, with_leads, depth_of = width - 1, list[np.ndarray](), list[int]()
        by_depth: dict[int, list[int]] = defaultdict(list)
        for index, (start, end, parent) in enumerate(segments):
            before = np.full(lead, segments[-1].end) if parent is None else with_leads[parent]
            with_leads.append(np.concatenate([before[len(before) - lead :], np.arange(start, end)]))
            depth_of.append(0 if parent is None else depth_of[parent] + 1)
            by_depth[depth_of[-1]].append(index)
        depths = []
        for depth, chosen in by_depth.items():
            lengths = [len(with_leads[index]) for index in chosen]
            wanted = np.array([segments[index].parent for index in chosen if depth])
            parents = indices(np.searchsorted(by_depth.get(depth - 1, []), wanted))
            depths.append(Depth(indices(np.cumsum([0, *lengths])), lengths, parents, depth + 1 in by_depth))
        pieces = [with_leads[index] for chosen in by_depth.values() for index in chosen]
        places = np.concatenate(pieces)
        is_own = np.concatenate([np.arange(len(piece)) >= lead for piece in pieces])
        row_order = np.flatnonzero(is_own)[places[is_own].argsort()]
        return cls(indices(places), to_device(is_own[:, None], device), indices(row_order), depths)


class Kernels(NamedTuple):
    convolve: Callable[[torch.Tensor, torch.Tensor, int, int], Tensors]
    rule: Callable[[Tensors, Depth, torch.Tensor | None], Tensors]
    norm: Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]

    @classmethod
    def of(cls, setup: EngineSetup) -> Self:
        if setup.kernels != "triton":
            return cls(_plain_convolution, _plain_rule, lambda norm, x, gate: norm(x, gate))
        return cls.in_triton(has_fla=setup.device == "cuda" and bool(importlib.util.find_spec("fla")))

    @classmethod
    def in_triton(cls, *, has_fla: bool) -> Self:
        from paceline.workers.engine.kernels.convolution import convolved
        from paceline.workers.engine.kernels.gated_norm import gated_norm

        return cls(convolved, _fla_rule if has_fla else _plain_rule, gated_norm)


def packed_delta_net(
    layer: Any, hidden: torch.Tensor, recurrence: Recurrence, kernels: Kernels
) -> torch.Tensor:
    """Replaces the `forward` of transformers' layer. `hidden` is [1, L, D]."""
    # The token of zeros before each sample reaches the convolution as zeros: the projection has no bias.
    ordered = F.pad(hidden, (0, 0, 0, 1)).index_select(1, recurrence.places)
    q, k, v, decay, beta = rule_inputs(layer, ordered, kernels)
    inputs = q, k, v, decay * recurrence.is_own, beta * recurrence.is_own
    sizes = [sum(depth.lengths) for depth in recurrence.depths]
    outputs, states = [], None
    for depth, *own in zip(recurrence.depths, *(x.split(sizes, 1) for x in inputs), strict=True):
        out, states = kernels.rule(
            own, depth, None if states is None else states.index_select(0, depth.parents)
        )
        outputs.append(out)
    out = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
    return layer_output(layer, ordered, out, kernels).index_select(1, recurrence.row_order)


def rule_inputs(layer: Any, hidden: torch.Tensor, kernels: Kernels) -> Tensors:
    """Returns queries, keys and values [B, L, heads, dim], then log decays and betas [B, L, heads]."""
    weight = layer.conv1d.weight.squeeze(1)
    q, k, v = kernels.convolve(layer.in_proj_qkv(hidden), weight, layer.key_dim, layer.head_k_dim)
    q, k = (x.unflatten(2, (-1, layer.head_k_dim)) for x in (q, k))
    if (copies := layer.num_v_heads // layer.num_k_heads) > 1:
        q, k = (x.repeat_interleave(copies, 2) for x in (q, k))
    decay = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    return q, k, v.unflatten(2, (-1, layer.head_v_dim)), decay, layer.in_proj_b(hidden).sigmoid()


def layer_output(layer: Any, hidden: torch.Tensor, out: torch.Tensor, kernels: Kernels) -> torch.Tensor:
    """Returns the layer's output [B, L, D] from the delta rule's `out`."""
    gate = layer.in_proj_z(hidden)
    heads = (x.reshape(-1, layer.head_v_dim) for x in (out, gate))
    return layer.out_proj(kernels.norm(layer.norm, *heads).view_as(gate))


def _plain_convolution(x: torch.Tensor, weight: torch.Tensor, key_dim: int, head_dim: int) -> Tensors:
    """Computes `kernels.convolution.convolved` in plain PyTorch."""

    def of_unit_norm(part: torch.Tensor) -> torch.Tensor:
        heads = part.unflatten(2, (-1, head_dim)).float()
        return (heads * torch.rsqrt(heads.square().sum(3, keepdim=True) + 1e-6)).flatten(2).to(part.dtype)

    linear = F.conv1d(F.pad(x.mT, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))
    q, k, v = F.silu(linear.mT).tensor_split([key_dim, 2 * key_dim], 2)
    return of_unit_norm(q), of_unit_norm(k), v


def _fla_rule(inputs: Tensors, depth: Depth, states: torch.Tensor | None) -> Tensors:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(
        *inputs, initial_state=states, output_final_state=depth.has_children, cu_seqlens=depth.bounds
    )


def _plain_rule(inputs: Tensors, depth: Depth, states: torch.Tensor | None) -> Tensors:
    """Runs the segments as one padded batch. Padding neither decays a state nor writes to it."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    padded = (pad_sequence(list(x[0].split(depth.lengths)), batch_first=True) for x in inputs)
    out, last = inspect.unwrap(torch_chunk_gated_delta_rule)(  # The wrapper would take fla, even on a CPU.
        *padded, initial_state=states, output_final_state=True
    )
    return torch.cat([own[:length] for own, length in zip(out, depth.lengths, strict=True)])[None], last
