"""Triton kernels for one new token per row, on vLLM's paged KV cache.

The KV cache is [blocks, KV heads, tokens of a block, 2 * head size], with each key before its value.
A row whose `remaining` is 0 has ended or is padding: it writes nothing to the KV cache, and gets zeros.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar

from paceline.workers.rollout.vllm_engine.attention_plan import PIECE_HEADER, Tiling
from paceline.workers.rollout.vllm_engine.layer_kernels import await_inputs, dependent_launch

_HEADER = tl.constexpr(PIECE_HEADER)
_FAR_BELOW = tl.constexpr(-1e30)  # Unlike -inf, it can be subtracted from itself.
_FEWEST_LANES = 16  # A matrix product has at least so many rows.
_MOST_LANES = 64  # More than these, or than a tile has tokens, do not fit in a program's registers.
_USUAL_GROUP = 8
_TILE_BYTES = 2**14  # of the keys that a program reads at once


class PagedRows(NamedTuple):
    """A batch as the layers of one KV cache group see it."""

    positions: torch.Tensor  # [rows], of each row's new token
    remaining: torch.Tensor  # [rows], tokens that each may still draw in this burst
    block_tables: torch.Tensor  # [rows, blocks]
    pieces: torch.Tensor  # as `plan_attention` gives them
    piece_counts: torch.Tensor  # [rows]
    tiling: Tiling
    window: int | None


class Rotation(NamedTuple):
    """Rotary embedding over the two halves of a whole head, after an optional RMS norm of each head."""

    positions: torch.Tensor  # [rows]; after an image, M-RoPE's lag behind those in the KV cache
    cos_sin: torch.Tensor  # [positions, head size]
    query_norm: torch.Tensor | None = None
    key_norm: torch.Tensor | None = None
    epsilon: float = 0.0
    gain_offset: float = 0.0  # The norms' gains are this plus their weights.


def choose_tiling(cache: torch.Tensor, heads: int, multiprocessors: int) -> Tiling:
    _, kv_heads, _, width = cache.shape
    queries = heads // kv_heads  # of one row, for each KV head
    tile = max(16, min(128, _TILE_BYTES // (width // 2 * cache.element_size())))
    readers = max(1, _FEWEST_LANES // queries, min(_USUAL_GROUP, min(_MOST_LANES, tile) // queries))
    programs, stages = (4, 5) if readers * queries <= _FEWEST_LANES else (2, 3)  # the fastest on an H200
    return Tiling(
        rows_per_piece=readers,
        tokens_per_tile=tile,
        even_pieces=triton.cdiv(programs * multiprocessors, kv_heads),
        stages=stages,
    )


def append_to_cache(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: torch.Tensor,
    batch: PagedRows,
    rotation: Rotation | None,
) -> None:
    """Each is [rows, heads, head size]. A rotation applies to the stored key, and in place to the query."""
    rows, kv_heads, size = key.shape
    queries = query.shape[1] // kv_heads
    _append[(rows, kv_heads)](
        query, key, value, cache, batch.block_tables, batch.positions, batch.remaining,
        *(rotation or (None, None, None, None, 0.0, 0.0)),
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], *cache.stride()[:3],
        batch.block_tables.stride(0),
        QUERIES=queries, LANES=triton.next_power_of_2(queries), SIZE=size, BLOCK=cache.shape[2], num_warps=1,
        **dependent_launch(cache.device),
    )  # fmt: skip


def attend(query: torch.Tensor, cache: torch.Tensor, batch: PagedRows, scale: float) -> torch.Tensor:
    """The result is [rows, heads, head size], like the query. The KV cache must hold the new tokens."""
    rows, heads, size = query.shape
    _, kv_heads, block, _ = cache.shape
    tiling, queries = batch.tiling, heads // kv_heads
    parts = tiling.most_pieces_of_a_row(rows)
    partials = query.new_empty(rows, heads, parts, size, dtype=torch.float32)
    log_sums = query.new_empty(rows, heads, parts, dtype=torch.float32)
    _attend_to_pieces[(kv_heads, len(batch.pieces))](
        query, cache, batch.block_tables, batch.pieces, batch.positions, batch.remaining, partials, log_sums,
        scale * math.log2(math.e), *query.stride()[:2], *cache.stride()[:3], batch.block_tables.stride(0),
        parts, HEADS=heads, QUERIES=queries, READERS=tiling.rows_per_piece,
        FEW_LANES=_lanes(queries), LANES=_lanes(queries * tiling.rows_per_piece),
        TILE=tiling.tokens_per_tile, SIZE=size, BLOCK=block, WINDOW=batch.window or 0,
        num_warps=4, num_stages=tiling.stages, **dependent_launch(cache.device),
    )  # fmt: skip
    output = query.new_empty(rows, heads, size)
    together = math.gcd(heads, 4)
    _merge_pieces[(rows, heads // together)](
        partials, log_sums, batch.piece_counts, batch.remaining, output,
        HEADS=heads, TOGETHER=together, PARTS=parts, SIZE=size, num_warps=together,
        **dependent_launch(cache.device),
    )  # fmt: skip
    return output


def _lanes(queries: int) -> int:
    return max(_FEWEST_LANES, triton.next_power_of_2(queries))


@triton.jit
def _rotated(
    heads: Array, mask: Array, cos_sin: Array, norm: Array, epsilon: Array, offset: Array,
    SIZE: tl.constexpr,
) -> tuple[Array, Array]:  # fmt: skip
    """Returns both halves of the heads that begin at the pointers `heads`, which are [lanes, 1]."""
    half = tl.arange(0, SIZE // 2)[None, :]
    first = tl.load(heads + half, mask, 0.0).to(tl.float32)
    second = tl.load(heads + SIZE // 2 + half, mask, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + epsilon)[:, None]
        first *= scale * (offset + tl.load(norm + half).to(tl.float32))
        second *= scale * (offset + tl.load(norm + SIZE // 2 + half).to(tl.float32))
    cos, sin = tl.load(cos_sin + half).to(tl.float32), tl.load(cos_sin + SIZE // 2 + half).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def _append(
    query: Array, key: Array, value: Array, cache: Array, block_tables: Array, positions: Array,
    remaining: Array, rope_positions: Array, cos_sin: Array, query_norm: Array, key_norm: Array,
    epsilon: Array, offset: Array, query_row: Array, query_head: Array, key_row: Array, key_head: Array,
    value_row: Array, value_head: Array, cache_block: Array, cache_head: Array, cache_token: Array,
    table_row: Array, QUERIES: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    position, is_live = tl.load(positions + row), tl.load(remaining + row) > 0
    block = tl.load(block_tables + row * table_row + position // BLOCK, is_live, 0).to(tl.int64)
    entry = cache + block * cache_block + head * cache_head + position % BLOCK * cache_token
    whole, half = tl.arange(0, SIZE), tl.arange(0, SIZE // 2)[None, :]
    key += row * key_row + head * key_head
    await_inputs(PDL)
    values = tl.load(value + row * value_row + head * value_head + whole)
    if cos_sin is None:
        tl.store(entry + whole, tl.load(key + whole), is_live)
    else:
        cos_sin += tl.load(rope_positions + row) * SIZE
        lane, one = tl.arange(0, LANES)[:, None], tl.arange(0, 1)[:, None]
        query += row * query_row + (head * QUERIES + lane) * query_head
        key_first, key_second = _rotated(key + one, one == 0, cos_sin, key_norm, epsilon, offset, SIZE)
        query_first, query_second = _rotated(
            query, lane < QUERIES, cos_sin, query_norm, epsilon, offset, SIZE
        )
        tl.store(entry + half, key_first, is_live)
        tl.store(entry + SIZE // 2 + half, key_second, is_live)
        tl.store(query + half, query_first, lane < QUERIES)
        tl.store(query + SIZE // 2 + half, query_second, lane < QUERIES)
    tl.store(entry + SIZE + whole, values, is_live)


@triton.jit(do_not_specialize=["parts"])
def _attend_to_pieces(
    query: Array, cache: Array, block_tables: Array, pieces: Array, positions: Array, remaining: Array,
    partials: Array, log_sums: Array, scale: Array, query_row: Array, query_head: Array, cache_block: Array,
    cache_head: Array, cache_token: Array, table_row: Array, parts: Array, HEADS: tl.constexpr,
    QUERIES: tl.constexpr, READERS: tl.constexpr, FEW_LANES: tl.constexpr, LANES: tl.constexpr,
    TILE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, WINDOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one piece and KV head. A lane is one query head of one row. Logs are to base 2.

    Most pieces have one row, and would waste all but a few of the lanes that a shared prefix needs.
    """
    kv_head, piece = tl.program_id(0), pieces + tl.program_id(1) * (_HEADER + READERS)
    start, stop, part = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    channel, first_row = tl.arange(0, SIZE)[None, :], tl.load(piece + _HEADER)
    table, cache = block_tables + first_row * table_row, cache + kv_head * cache_head
    is_wide = False
    if LANES > FEW_LANES:
        is_wide = tl.load(piece + _HEADER + FEW_LANES // QUERIES) >= 0
    for wide in tl.static_range(2 if LANES > FEW_LANES else 1):
        if (first_row >= 0) & (is_wide == (wide == 1)):
            lane = tl.arange(0, LANES if wide else FEW_LANES)
            row = tl.load(piece + _HEADER + lane // QUERIES, lane < READERS * QUERIES, -1)
            is_live = tl.load(remaining + row, row >= 0, 0) > 0
            position = tl.load(positions + row, row >= 0, 0).to(tl.int32)
            await_inputs(PDL)
            head = kv_head * QUERIES + lane % QUERIES
            places = (row * query_row + head * query_head)[:, None] + channel
            queries = tl.load(query + places, row[:, None] >= 0, 0.0)
            # A shared piece ends before any of its rows does. A row's own last piece grows with each token.
            length = tl.max(tl.where(is_live, position + 1, 0))
            begin, end = tl.maximum(start, length - WINDOW) if WINDOW > 0 else start, tl.minimum(stop, length)
            top, total = tl.full(lane.shape, _FAR_BELOW, tl.float32), tl.zeros(lane.shape, tl.float32)
            weighted = tl.zeros(queries.shape, tl.float32)
            for first in range(begin, end, TILE):
                token = first + tl.arange(0, TILE)
                block = tl.load(table + token // BLOCK, token < end, 0).to(tl.int64)
                entry = cache + (block * cache_block + token % BLOCK * cache_token)[:, None] + channel
                keys = tl.load(entry, token[:, None] < end, 0.0)
                values = tl.load(entry + SIZE, token[:, None] < end, 0.0)
                scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
                scores = tl.where(token[None, :] < end, scores, _FAR_BELOW)
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
                top, total = new_top, total * decay + tl.sum(weights, 1)
                weighted = tl.dot(
                    weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee"
                )
            total = tl.maximum(total, 1.0)  # It is less only for a piece that its row has not reached.
            place = (row * HEADS + head) * parts + part
            tl.store(partials + place[:, None] * SIZE + channel, weighted / total[:, None], is_live[:, None])
            tl.store(log_sums + place, top + tl.log2(total), is_live)


@triton.jit
def _merge_pieces(
    partials: Array, log_sums: Array, piece_counts: Array, remaining: Array, output: Array,
    HEADS: tl.constexpr, TOGETHER: tl.constexpr, PARTS: tl.constexpr, SIZE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The loops are unrolled so that each warp merges one head, with no reduction across threads."""
    row, channel = tl.program_id(0), tl.arange(0, SIZE)[None, :]
    head = row * HEADS + tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    count = tl.where(tl.load(remaining + row) > 0, tl.load(piece_counts + row), 0)
    await_inputs(PDL)
    top = tl.full([TOGETHER, 1], _FAR_BELOW, tl.float32)
    for part in tl.static_range(PARTS):
        top = tl.maximum(top, tl.load(log_sums + head * PARTS + part, part < count, _FAR_BELOW))
    total, merged = tl.zeros([TOGETHER, 1], tl.float32), tl.zeros([TOGETHER, SIZE], tl.float32)
    for part in tl.static_range(PARTS):
        weight = tl.exp2(tl.load(log_sums + head * PARTS + part, part < count, _FAR_BELOW) - top)
        total += weight
        merged += weight * tl.load(partials + (head * PARTS + part) * SIZE + channel, part < count, 0.0)
    tl.store(output + head * SIZE + channel, merged / total)
