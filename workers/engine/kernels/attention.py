"""These kernels run flash attention over a packed row's trees; `attention_ops` launches them.

Tiles begin at segment starts, so no tile mixes sequences, and only a diagonal or a last tile needs a
mask. The backward pass is two kernels that each make the scores again. One kernel with atomic sums
would spare two of their seven products, but is slower and not deterministic.
Shapes: q [1, L, heads, dim]; k, v [1, L, kv_heads, dim]; lse, delta [heads, L], with lse in base 2.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

TILE = tl.constexpr(64)
COLUMNS = tl.constexpr(7)  # of the table of tiles; see `attention_ops.tiles`
LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class Constants:
    """A kernel is compiled for one set of these, which it takes as `C`."""

    heads: int
    group: int  # query heads per key-value head
    dim: int
    q_stride: int  # heads from one token to the next, in q and its gradient
    kv_stride: int
    scale: float
    window: int  # a query sees this many positions, its own included; 0 is all
    soft_cap: float  # 0 is none
    block: int  # tokens that a program owns; divides TILE
    step: int  # tokens that it visits at a time; divides `block`, or for keys is a multiple of it
    pack: int  # query heads that a program owns; divides `group`
    has_links: bool = False  # whether any tile's ancestors lie in several runs


@triton.jit
def _my_tile(Tiles: Array, C: tl.constexpr) -> Array:
    entry = Tiles + tl.program_id(1) // (TILE // C.block) * COLUMNS
    start = tl.load(entry) + tl.program_id(1) % (TILE // C.block) * C.block
    return start, tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4), entry + 5


@triton.jit
def _follow_link(Tiles: Array, tile: Array, link: Array, gap: Array, C: tl.constexpr) -> Array:
    """Returns `tile` with the next older run of ancestors as its parent, and the link and gap after that.

    The gap counts the tokens of other branches that lie between a run and the tile.
    """
    entry = Tiles + (2 * (tl.num_programs(1) // (TILE // C.block)) + link) * COLUMNS
    parent_start, parent_end = tl.load(entry + 3), tl.load(entry + 4)
    gap += tl.load(entry + 1) - parent_end
    return (tile[0], parent_end + gap, tile[2], parent_start, parent_end, tile[5]), tl.load(entry + 6), gap


@triton.jit
def _cells(
    start: Array, head: Array, TOKENS: tl.constexpr, PACK: tl.constexpr, STRIDE: tl.constexpr, C: tl.constexpr
) -> Array:
    """Stacks PACK heads of TOKENS tokens, and returns (origin, offsets, each row's token, real columns)."""
    rows = tl.arange(0, TOKENS * PACK)
    columns = tl.arange(0, triton.next_power_of_2(max(C.dim, 16)))[None, :]
    tokens, heads = (rows % TOKENS, rows // TOKENS) if PACK > 1 else (rows, 0)
    offsets = (tokens * STRIDE + heads)[:, None] * C.dim + columns
    return (start.to(tl.int64) * STRIDE + head) * C.dim, offsets, start + tokens, columns < C.dim


@triton.jit
def _load(Base: Array, cells: Array, end: Array, RAGGED: tl.constexpr = True) -> Array:
    origin, offsets, tokens, exists = cells
    if RAGGED:
        exists = exists & (tokens < end)[:, None]
    return tl.load(Base + origin + offsets, mask=exists, other=0.0)


@triton.jit
def _store(Base: Array, cells: Array, end: Array, values: Array) -> None:
    origin, offsets, tokens, exists = cells
    tl.store(Base + origin + offsets, values, mask=exists & (tokens < end)[:, None])


@triton.jit
def _dot(left: Array, right: Array, total: Array = None) -> Array:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _capped(products: Array, C: tl.constexpr) -> Array:
    """Returns the unscaled scores, and their derivative in `products`."""
    derivative = 1.0
    if C.soft_cap > 0:
        tanh = 2 * tl.sigmoid(products * (2 * C.scale / C.soft_cap)) - 1
        products, derivative = tanh * (C.soft_cap / C.scale), 1 - tanh * tanh
    return products, derivative


@triton.jit
def _key_walk(tile: Array, C: tl.constexpr, MASKED: tl.constexpr, OWN: tl.constexpr) -> Array:
    """Splits a query tile's keys into two runs of steps, one in the parent and one in its own segment.

    The unmasked walk takes their whole steps; the masked one, the parent's remainder and the diagonal.
    Under a window there is only the masked walk, which begins where the window does.
    Without OWN, it leaves out the tile's own segment.
    """
    start, segment_start, segment_end, parent_start, parent_end, _ = tile
    whole = (parent_end - parent_start) // C.step
    if not MASKED:
        parent_from, own_from = parent_start, segment_start
        parent_steps, own_steps = whole, (start - segment_start) // C.step
    else:
        parent_from, own_from = parent_start + whole * C.step, start
        if C.window > 0:
            own_from = tl.maximum(segment_start, start - C.window)
            parent_from = tl.maximum(parent_start, parent_end - C.window + (start - own_from))
        parent_steps = tl.cdiv(parent_end - parent_from, C.step)
        own_steps = tl.cdiv(tl.minimum(segment_end, start + C.block) - own_from, C.step)
    return parent_steps + own_steps if OWN else parent_steps, parent_steps, parent_from, own_from


@triton.jit
def _scores_at(
    index: Array,
    walk: Array,
    tile: Array,
    q: Array,
    K: Array,
    V: Array,
    C: tl.constexpr,
    MASKED: tl.constexpr,
) -> Array:
    """Returns one step's unscaled scores [queries, step], their derivative, and its keys and values."""
    _, parent_steps, parent_from, own_from = walk
    in_parent = index < parent_steps
    first = tl.where(in_parent, parent_from, own_from - parent_steps * C.step) + index * C.step
    end = tl.where(in_parent, tile[4], tile[2])
    cells = _cells(first, tl.program_id(0) * C.pack // C.group, C.step, 1, C.kv_stride, C)
    k, v = _load(K, cells, end, MASKED), _load(V, cells, end, MASKED)
    scores, derivative = _capped(_dot(q, tl.trans(k)), C)
    if MASKED:
        queries, keys = (tile[0] + tl.arange(0, q.shape[0]) % C.block)[:, None], cells[2][None, :]
        seen = keys <= tl.minimum(queries, end - 1)
        if C.window > 0:  # Siblings lie between a segment and its parent, and take no positions.
            seen &= queries - keys - tl.where(in_parent, tile[1] - tile[4], 0) < C.window
        scores = tl.where(seen, scores, -math.inf)
    return scores, derivative, k, v


@triton.jit
def _attend(
    tile: Array,
    q: Array,
    K: Array,
    V: Array,
    peak: Array,
    mass: Array,
    out: Array,
    C: tl.constexpr,
    OWN: tl.constexpr,
) -> Array:
    """Adds the keys of `_key_walk` to the online softmax."""
    for masked in tl.static_range(1 if C.window > 0 else 0, 2):
        walk = _key_walk(tile, C, masked, OWN)
        for index in range(walk[0]):
            scores, _, _, v = _scores_at(index, walk, tile, q, K, V, C, masked)
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (C.scale * LOG2_E))
            weights = tl.exp2(scores * (C.scale * LOG2_E) - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            mass = mass * decay + tl.sum(weights, 1)
            out = _dot(weights, v, out * decay[:, None])
            peak = new_peak
    return peak, mass, out


@triton.jit
def _add_query_gradient(
    tile: Array,
    q: Array,
    K: Array,
    V: Array,
    d_out: Array,
    lse: Array,
    delta: Array,
    d_q: Array,
    C: tl.constexpr,
    OWN: tl.constexpr,
) -> Array:
    for masked in tl.static_range(1 if C.window > 0 else 0, 2):
        walk = _key_walk(tile, C, masked, OWN)
        for index in range(walk[0]):
            scores, derivative, k, v = _scores_at(index, walk, tile, q, K, V, C, masked)
            d_weights = _dot(d_out, tl.trans(v))
            weights = tl.exp2(scores * (C.scale * LOG2_E) - lse[:, None])
            d_q = _dot(weights * (d_weights - delta[:, None]) * derivative, k, d_q)
    return d_q


@triton.jit(do_not_specialize=["length"])
def forward_kernel(
    Q: Array, K: Array, V: Array, Out: Array, Lse: Array, Tiles: Array, length: Array, C: tl.constexpr
) -> None:
    tile = _my_tile(Tiles, C)
    start, end, head = tile[0], tile[2], tl.program_id(0) * C.pack
    if start >= end:
        return
    q = _load(Q, _cells(start, head, C.block, C.pack, C.q_stride, C), end)
    peak = tl.full([q.shape[0]], -1e30, tl.float32)  # finite: a window may hide a whole step from a query
    mass = tl.zeros([q.shape[0]], tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    peak, mass, out = _attend(tile, q, K, V, peak, mass, out, C, True)
    if C.has_links:
        link, gap = tl.load(tile[5] + 1), tile[1] - tile[4]
        while link > 0:
            older, link, gap = _follow_link(Tiles, tile, link, gap, C)
            peak, mass, out = _attend(older, q, K, V, peak, mass, out, C, False)
    cells = _cells(start, head, C.block, C.pack, C.heads, C)
    mass = tl.maximum(mass, 1e-30)  # Rows past the segment's end may have seen nothing.
    _store(Out, cells, end, out * (1.0 / mass)[:, None])
    places = (head + tl.arange(0, q.shape[0]) // C.block) * length + cells[2]
    tl.store(Lse + places, peak + tl.log2(mass), mask=cells[2] < end)


@triton.jit(do_not_specialize=["length"])
def query_gradient_kernel(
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
    C: tl.constexpr,
) -> None:
    """Also writes delta, the product of each output with its gradient, for the keys' kernel."""
    tile = _my_tile(Tiles, C)
    start, end, head = tile[0], tile[2], tl.program_id(0) * C.pack
    if start >= end:
        return
    q = _load(Q, _cells(start, head, C.block, C.pack, C.q_stride, C), end)
    cells = _cells(start, head, C.block, C.pack, C.heads, C)
    d_out = _load(dOut, cells, end)
    delta = tl.sum(_load(Out, cells, end).to(tl.float32) * d_out.to(tl.float32), 1)
    places = (head + tl.arange(0, q.shape[0]) // C.block) * length + cells[2]
    tl.store(Delta + places, delta, mask=cells[2] < end)
    lse = tl.load(Lse + places, mask=cells[2] < end, other=0.0)
    d_q = tl.zeros(q.shape, tl.float32)
    d_q = _add_query_gradient(tile, q, K, V, d_out, lse, delta, d_q, C, True)
    if C.has_links:
        link, gap = tl.load(tile[5] + 1), tile[1] - tile[4]
        while link > 0:
            older, link, gap = _follow_link(Tiles, tile, link, gap, C)
            d_q = _add_query_gradient(older, q, K, V, d_out, lse, delta, d_q, C, False)
    _store(dQ, _cells(start, head, C.block, C.pack, C.q_stride, C), end, d_q * C.scale)


@triton.jit(do_not_specialize=["length"])
def key_gradient_kernel(
    Q: Array,
    K: Array,
    V: Array,
    dOut: Array,
    dK: Array,
    dV: Array,
    Delta: Array,
    Lse: Array,
    Positions: Array,
    Tiles: Array,
    length: Array,
    C: tl.constexpr,
) -> None:
    """A key is seen by one unbroken run of queries: the rest of its segment, then its descendants."""
    tile = _my_tile(Tiles, C)
    start, end, kv_head = tile[0], tile[2], tl.program_id(0)
    if start >= end:
        return
    reach = tl.load(tile[5])
    cells = _cells(start, kv_head, C.block, 1, C.kv_stride, C)
    k, v, keys = _load(K, cells, end), _load(V, cells, end), cells[2]
    if C.window > 0:
        reach = tl.where(start + C.block + C.window <= end, start + C.block + C.window, reach)
        window_ends = tl.load(Positions + keys, mask=keys < end, other=0).to(tl.int32) + C.window
    d_k = tl.zeros(k.shape, tl.float32)
    d_v = tl.zeros(k.shape, tl.float32)
    visits = tl.cdiv(reach - start, C.step) * C.group
    diagonal = tl.minimum(visits, (C.block + C.step - 1) // C.step * C.group)
    for below in tl.static_range(2):
        for index in range(diagonal * below, visits if below else diagonal):
            first, head = start + index // C.group * C.step, kv_head * C.group + index % C.group
            queries = first + tl.arange(0, C.step)
            # Queries past `reach` load as zeros, and so add nothing.
            q = _load(Q, _cells(first, head, C.step, 1, C.q_stride, C), reach)
            d_out = _load(dOut, _cells(first, head, C.step, 1, C.heads, C), reach)
            lse = tl.load(Lse + head * length + queries, mask=queries < reach, other=0.0)
            delta = tl.load(Delta + head * length + queries, mask=queries < reach, other=0.0)
            scores, derivative = _capped(_dot(k, tl.trans(q)), C)  # keys by queries
            d_weights = _dot(v, tl.trans(d_out))
            weights = tl.exp2(scores * (C.scale * LOG2_E) - lse[None, :])
            if not below:
                weights = tl.where(keys[:, None] <= queries[None, :], weights, 0.0)
            if C.window > 0:
                positions = tl.load(Positions + queries, mask=queries < reach, other=0).to(tl.int32)
                weights = tl.where(positions[None, :] < window_ends[:, None], weights, 0.0)
            d_v = _dot(weights, d_out, d_v)
            d_k = _dot(weights * (d_weights - delta[None, :]) * derivative, q, d_k)
    cells = _cells(start, kv_head, C.block, 1, C.kv_stride, C)
    _store(dK, cells, end, d_k * C.scale)
    _store(dV, cells, end, d_v)
