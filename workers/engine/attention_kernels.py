"""Flash attention over a packed row's trees, in Triton. Importing this registers `paceline::tree_attention`.

Tiles begin at segment starts, so no tile mixes sequences, and only a diagonal or a last tile needs a
mask. The backward pass is two kernels without atomics, which makes it deterministic.
Shapes: q [1, L, HEADS, DIM]; k, v [1, L, KV_HEADS, DIM]; lse, delta [HEADS, L], with lse in base 2.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

from workers.engine.custom_ops import operator
from workers.engine.packing import Segment

TILE = 64


class Launch(NamedTuple):
    BLOCK: int  # tokens that a program owns; divides TILE
    STEP: int  # tokens that it visits at a time; divides BLOCK
    num_warps: int
    num_stages: int


class Launches(NamedTuple):
    forward: Launch
    queries: Launch
    keys: Launch


# The fastest of 25 settings on an H200. Small programs share a multiprocessor and fill each other's gaps.
HOPPER = Launches(Launch(64, 64, 4, 3), Launch(64, 32, 4, 3), Launch(64, 32, 4, 3))
# These fit the 99 KiB of shared memory that the smallest cards with bfloat16 have.
PORTABLE = Launches(Launch(64, 32, 4, 2), Launch(64, 32, 4, 2), Launch(64, 32, 4, 2))
WIDE = Launches(Launch(32, 16, 4, 1), Launch(32, 16, 4, 1), Launch(32, 16, 4, 1))


def tiles(segments: list[Segment]) -> torch.Tensor:
    """[2, tiles, 6]: the row's tiles as queries and as keys, each with the longest work first.

    A tile is (start, segment start, segment end, parent start, parent end, end of the queries that see it).
    """
    reach = [segment.end for segment in segments]
    for segment in segments:
        if segment.parent is not None:
            reach[segment.parent] = segment.end  # Children follow their parent without a gap.
    table = [(0,) * 6]  # An idle tile: torch.compile would treat a table of one as a new case.
    for (start, end, parent), seen_until in zip(segments, reach, strict=True):
        prefix = (0, 0) if parent is None else segments[parent][:2]
        table += [(first, start, end, *prefix, seen_until) for first in range(start, end, TILE)]
    rows = np.array(table, np.int32)
    query_work = rows[:, 0] - rows[:, 1] + rows[:, 4] - rows[:, 3]
    key_work = rows[:, 5] - rows[:, 0]
    return torch.from_numpy(np.stack([rows[np.argsort(-work)] for work in (query_work, key_work)]))


@triton.jit
def _my_tile(Tiles: Array, BLOCK: tl.constexpr, PARTS: tl.constexpr) -> Array:
    entry = Tiles + tl.program_id(1) // PARTS * 6
    start = tl.load(entry) + tl.program_id(1) % PARTS * BLOCK
    return start, tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4), entry + 5


@triton.jit
def _cells(
    Base: Array, start: Array, head: Array, ROWS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr
) -> Array:
    """Pointers to one head of ROWS tokens, padded to a power of two, and which of its columns exist."""
    columns = tl.arange(0, triton.next_power_of_2(max(DIM, 16)))[None, :]
    offsets = tl.arange(0, ROWS)[:, None] * (HEADS * DIM) + columns
    return Base + (start.to(tl.int64) * HEADS + head) * DIM + offsets, columns < DIM


@triton.jit
def _load(
    Base: Array,
    start: Array,
    end: Array,
    head: Array,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    RAGGED: tl.constexpr = True,
) -> Array:
    cells, exists = _cells(Base, start, head, ROWS, HEADS, DIM)
    if RAGGED:
        exists = exists & (start + tl.arange(0, ROWS) < end)[:, None]
    return tl.load(cells, mask=exists, other=0.0)


@triton.jit
def _store(
    Base: Array, values: Array, start: Array, end: Array, head: Array, HEADS: tl.constexpr, DIM: tl.constexpr
) -> None:
    cells, exists = _cells(Base, start, head, values.shape[0], HEADS, DIM)
    tl.store(cells, values, mask=exists & (start + tl.arange(0, values.shape[0]) < end)[:, None])


@triton.jit
def _dot(left: Array, right: Array, total: Array = None) -> Array:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _key_walk(tile: Array, BLOCK: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr) -> Array:
    """The keys of a query tile as two runs of steps, one in the parent and one in its own segment.

    The unmasked walk takes their whole steps; the masked one, the parent's remainder and the diagonal.
    """
    start, segment_start, segment_end, parent_start, parent_end, _ = tile
    whole = (parent_end - parent_start) // STEP
    if MASKED:
        parent_from, own_from = parent_start + whole * STEP, start
        parent_steps = tl.cdiv(parent_end - parent_from, STEP)
        own_steps = tl.cdiv(tl.minimum(segment_end - start, BLOCK), STEP)
    else:
        parent_from, own_from = parent_start, segment_start
        parent_steps, own_steps = whole, (start - segment_start) // STEP
    return parent_steps + own_steps, parent_steps, parent_from, own_from


@triton.jit
def _scores_at(
    index: Array,
    walk: Array,
    tile: Array,
    q: Array,
    K: Array,
    V: Array,
    kv_head: Array,
    STEP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MASKED: tl.constexpr,
) -> Array:
    """Unscaled scores [BLOCK, STEP], keys and values of one step of a walk."""
    _, parent_steps, parent_from, own_from = walk
    in_parent = index < parent_steps
    first = tl.where(in_parent, parent_from, own_from - parent_steps * STEP) + index * STEP
    end = tl.where(in_parent, tile[4], tile[2])
    k = _load(K, first, end, kv_head, STEP, KV_HEADS, DIM, MASKED)
    v = _load(V, first, end, kv_head, STEP, KV_HEADS, DIM, MASKED)
    scores = _dot(q, tl.trans(k))
    if MASKED:
        last_seen = tl.minimum(tile[0] + tl.arange(0, q.shape[0]), end - 1)
        scores = tl.where((first + tl.arange(0, STEP))[None, :] <= last_seen[:, None], scores, -math.inf)
    return scores, k, v


@triton.jit(do_not_specialize=["length"])
def _forward_kernel(
    Q: Array,
    K: Array,
    V: Array,
    Out: Array,
    Lse: Array,
    Tiles: Array,
    length: Array,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    tile = _my_tile(Tiles, BLOCK, PARTS)
    start, end, head = tile[0], tile[2], tl.program_id(0)
    if start >= end:
        return
    to_base_2: tl.constexpr = SCALE * 1.4426950408889634
    q = _load(Q, start, end, head, BLOCK, HEADS, DIM)
    peak = tl.full([BLOCK], -math.inf, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    for masked in tl.static_range(2):
        walk = _key_walk(tile, BLOCK, STEP, masked)
        for index in range(walk[0]):
            scores, _, v = _scores_at(
                index, walk, tile, q, K, V, head // (HEADS // KV_HEADS), STEP, KV_HEADS, DIM, masked
            )
            new_peak = tl.maximum(peak, tl.max(scores, 1) * to_base_2)
            weights = tl.exp2(scores * to_base_2 - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            mass = mass * decay + tl.sum(weights, 1)
            out = _dot(weights, v, out * decay[:, None])
            peak = new_peak
    _store(Out, out * (1.0 / mass)[:, None], start, end, head, HEADS, DIM)
    rows = start + tl.arange(0, BLOCK)
    tl.store(Lse + head * length + rows, peak + tl.log2(mass), mask=rows < end)


@triton.jit(do_not_specialize=["length"])
def _query_gradient_kernel(
    Q: Array,
    K: Array,
    V: Array,
    Out: Array,
    dOut: Array,
    dQ: Array,
    Delta: Array,
    Lse: Array,
    Tiles: Array,
    length: Array,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes delta, the product of each output with its gradient, for the keys' kernel."""
    tile = _my_tile(Tiles, BLOCK, PARTS)
    start, end, head = tile[0], tile[2], tl.program_id(0)
    if start >= end:
        return
    rows = start + tl.arange(0, BLOCK)
    q = _load(Q, start, end, head, BLOCK, HEADS, DIM)
    d_out = _load(dOut, start, end, head, BLOCK, HEADS, DIM)
    delta = tl.sum(_load(Out, start, end, head, BLOCK, HEADS, DIM).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(Delta + head * length + rows, delta, mask=rows < end)
    lse = tl.load(Lse + head * length + rows, mask=rows < end, other=0.0)
    d_q = tl.zeros(q.shape, tl.float32)
    for masked in tl.static_range(2):
        walk = _key_walk(tile, BLOCK, STEP, masked)
        for index in range(walk[0]):
            scores, k, v = _scores_at(
                index, walk, tile, q, K, V, head // (HEADS // KV_HEADS), STEP, KV_HEADS, DIM, masked
            )
            d_weights = _dot(d_out, tl.trans(v))
            weights = tl.exp2(scores * (SCALE * 1.4426950408889634) - lse[:, None])
            d_q = _dot(weights * (d_weights - delta[:, None]), k, d_q)
    _store(dQ, d_q * SCALE, start, end, head, HEADS, DIM)


@triton.jit(do_not_specialize=["length"])
def _key_gradient_kernel(
    Q: Array,
    K: Array,
    V: Array,
    dOut: Array,
    dK: Array,
    dV: Array,
    Delta: Array,
    Lse: Array,
    Tiles: Array,
    length: Array,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A key is seen by one unbroken run of queries: the rest of its segment, then the segment's children."""
    tile = _my_tile(Tiles, BLOCK, PARTS)
    start, end, kv_head = tile[0], tile[2], tl.program_id(0)
    if start >= end:
        return
    reach = tl.load(tile[5])
    k = _load(K, start, end, kv_head, BLOCK, KV_HEADS, DIM)
    v = _load(V, start, end, kv_head, BLOCK, KV_HEADS, DIM)
    d_k = tl.zeros(k.shape, tl.float32)
    d_v = tl.zeros(k.shape, tl.float32)
    group: tl.constexpr = HEADS // KV_HEADS
    for index in range(tl.cdiv(reach - start, STEP) * group):
        first, head = start + index // group * STEP, kv_head * group + index % group
        rows = first + tl.arange(0, STEP)
        # Rows past `reach` load as zeros, and so add nothing.
        q = _load(Q, first, reach, head, STEP, HEADS, DIM)
        d_out = _load(dOut, first, reach, head, STEP, HEADS, DIM)
        lse = tl.load(Lse + head * length + rows, mask=rows < reach, other=0.0)
        delta = tl.load(Delta + head * length + rows, mask=rows < reach, other=0.0)
        scores = _dot(k, tl.trans(q))  # keys by queries
        d_weights = _dot(v, tl.trans(d_out))
        weights = tl.exp2(scores * (SCALE * 1.4426950408889634) - lse[None, :])
        weights = tl.where((start + tl.arange(0, BLOCK))[:, None] <= rows[None, :], weights, 0.0)
        d_v = _dot(weights, d_out, d_v)
        d_k = _dot(weights * (d_weights - delta[None, :]), q, d_k)
    _store(dK, d_k * SCALE, start, end, kv_head, KV_HEADS, DIM)
    _store(dV, d_v, start, end, kv_head, KV_HEADS, DIM)


@functools.cache
def _launches(device: torch.device, dim: int, itemsize: int) -> Launches:
    if device.type != "cuda":
        return HOPPER  # Triton's interpreter, which then checks the tiling that matters most
    if dim * itemsize > 256:
        return WIDE
    return HOPPER if itemsize == 2 and torch.cuda.get_device_capability(device)[0] == 9 else PORTABLE


def _run(
    kernel: Any, launch: Launch, heads: int, table: torch.Tensor, scale: float, *data: torch.Tensor
) -> None:
    q, k = data[:2]
    parts = TILE // launch.BLOCK
    shape = {"HEADS": q.shape[2], "KV_HEADS": k.shape[2], "DIM": q.shape[3], "PARTS": parts}
    kernel[heads, len(table) * parts](*data, table, q.shape[1], SCALE=scale, **shape, **launch._asdict())


def _empty_outputs(q: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[2], q.shape[1]), dtype=torch.float32)


def _empty_gradients(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@operator(_empty_outputs)
def tree_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, table: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    out, lse = _empty_outputs(q)
    launch = _launches(q.device, q.shape[3], q.itemsize).forward
    _run(_forward_kernel, launch, q.shape[2], table[0], scale, q, k, v, out, lse)
    return out, lse


@operator(_empty_gradients)
def tree_attention_backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    table: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    q, k, v, d_out = q.contiguous(), k.contiguous(), v.contiguous(), d_out.contiguous()
    d_q, d_k, d_v = _empty_gradients(q, k, v)
    delta, launches = torch.empty_like(lse), _launches(q.device, q.shape[3], q.itemsize)
    for_queries, for_keys = (q, k, v, out, d_out, d_q, delta, lse), (q, k, v, d_out, d_k, d_v, delta, lse)
    _run(_query_gradient_kernel, launches.queries, q.shape[2], table[0], scale, *for_queries)
    _run(_key_gradient_kernel, launches.keys, k.shape[2], table[1], scale, *for_keys)
    return d_q, d_k, d_v


def _remember(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: torch.Tensor, _: torch.Tensor) -> tuple:
    return *tree_attention_backward(*ctx.saved_tensors, d_out, ctx.scale), None, None


torch.library.register_autograd(tree_attention, _backward, setup_context=_remember)
