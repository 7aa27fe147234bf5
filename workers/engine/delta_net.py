"""Qwen3.5's linear attention over a packed row.

The state and the short convolution start afresh at each prompt, and each completion goes on from its prompt's
last state and last tokens. So a prompt is shared here just as it is in full attention.
"""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from workers.engine.packing import Segment
from workers.vision.sending import send

Tensors = Sequence[torch.Tensor]


class Runs(NamedTuple):
    """Segments that one call of the delta rule takes."""

    places: torch.Tensor  # of their tokens in the row
    bounds: torch.Tensor  # [segments + 1] among those
    lengths: list[int]


class Recurrence(NamedTuple):
    """Made once for all layers."""

    prompts: Runs
    completions: Runs
    parents: torch.Tensor  # [completions] among the prompts
    row_order: torch.Tensor  # [L] each token's place among prompts and completions, end to end
    edges: torch.Tensor  # [E] tokens whose window reaches past their segment's start
    windows: torch.Tensor  # [E, width] the places in their windows, oldest first; -1 is before the sample

    @classmethod
    def of(cls, segments: list[Segment], width: int, device: torch.device) -> Self:
        def indices(values: Any) -> torch.Tensor:
            return send(np.asarray(values, np.int64), device)

        def places(chosen: list[Segment]) -> np.ndarray:
            return np.concatenate([np.arange(0), *(np.arange(each.start, each.end) for each in chosen)])

        def runs(chosen: list[Segment]) -> Runs:
            lengths = [each.end - each.start for each in chosen]
            return Runs(indices(places(chosen)), indices(np.cumsum([0, *lengths])), lengths)

        roots = [index for index, segment in enumerate(segments) if segment.parent is None]
        prompts = [segments[index] for index in roots]
        completions = [segment for segment in segments if segment.parent is not None]
        previous = np.append(np.arange(-1, segments[-1].end - 1), -1)  # -1 follows from itself.
        for segment in segments:
            previous[segment.start] = -1 if segment.parent is None else segments[segment.parent].end - 1
        windows = [places([each._replace(end=min(each.end, each.start + width - 1)) for each in segments])]
        while len(windows) < width:
            windows.insert(0, previous[windows[0]])
        return cls(
            runs(prompts),
            runs(completions),
            indices(np.searchsorted(roots, [segment.parent or 0 for segment in completions])),
            indices(places(prompts + completions).argsort()),
            indices(windows[-1]),
            indices(np.stack(windows, 1)),
        )


def packed_delta_net(layer: Any, hidden: torch.Tensor, recurrence: Recurrence, *, fla: bool) -> torch.Tensor:
    """In place of the `forward` of transformers' layer. `hidden` is [1, L, D]."""
    hidden, rule = hidden[0], _fla_rule if fla else _plain_rule
    mixed = F.silu(_convolved(layer.in_proj_qkv(hidden), layer.conv1d.weight[:, 0], recurrence))
    beta = layer.in_proj_b(hidden).sigmoid()
    decay = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)

    def inputs(runs: Runs) -> Tensors:
        q, k, v = mixed.index_select(0, runs.places).split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
        q, k = (x.unflatten(1, (-1, layer.head_k_dim)) for x in (q, k))
        if (copies := layer.num_v_heads // layer.num_k_heads) > 1:
            q, k = (x.repeat_interleave(copies, 1) for x in (q, k))
        return q, k, v.unflatten(1, (-1, layer.head_v_dim)), decay[runs.places], beta[runs.places]

    out, states = rule(inputs(recurrence.prompts), recurrence.prompts, None)
    if recurrence.completions.lengths:
        later, _ = rule(inputs(recurrence.completions), recurrence.completions, states[recurrence.parents])
        out = torch.cat([out, later]).index_select(0, recurrence.row_order)
    gate = layer.in_proj_z(hidden).view(-1, layer.head_v_dim)
    return layer.out_proj(layer.norm(out.flatten(0, 1), gate).view(1, len(hidden), -1))


def _convolved(x: torch.Tensor, weight: torch.Tensor, recurrence: Recurrence) -> torch.Tensor:
    """[L, C] by [C, width]: over the whole row, and once more for the few tokens that this gets wrong."""
    out = F.conv1d(x.T[None], weight[:, None], padding=weight.shape[1] - 1, groups=len(weight))[
        0, :, : len(x)
    ]
    windows = x[recurrence.windows] * (recurrence.windows >= 0)[:, :, None]
    return out.T.index_copy(0, recurrence.edges, (windows.float() * weight.T).sum(1).to(x.dtype))


def _fla_rule(inputs: Tensors, runs: Runs, states: torch.Tensor | None) -> Tensors:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, decay, beta = (x[None] for x in inputs)
    out, last = chunk_gated_delta_rule(
        q,
        k,
        v,
        g=decay,
        beta=beta,
        initial_state=states,
        output_final_state=states is None,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.bounds,
    )
    return out[0], last


def _plain_rule(inputs: Tensors, runs: Runs, states: torch.Tensor | None) -> Tensors:
    """Side by side. Padding neither decays a state nor writes to it."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    padded = (pad_sequence(list(x.split(runs.lengths)), batch_first=True) for x in inputs)
    out, last = inspect.unwrap(torch_chunk_gated_delta_rule)(  # The wrapper would take fla, even on a CPU.
        *padded, initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return torch.cat([own[:length] for own, length in zip(out, runs.lengths, strict=True)]), last
