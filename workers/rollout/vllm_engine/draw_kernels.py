"""Triton kernels that draw each row's next token, and make it the input of the next step.

The noise is that of vLLM's own sampler: a hash of the seed, the position and the token. A sample therefore
gets the same random numbers in a burst as in an ordinary step, wherever the scheduler changes between them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language import tensor as Array  # a pointer, a block or a scalar
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

CHUNK = 2048  # logits for one program


class BurstState(NamedTuple):
    """The state of a burst on the GPU. Each is [rows], unless it says otherwise."""

    tokens: torch.Tensor  # the input of the next step
    positions: torch.Tensor  # of that token
    remaining: torch.Tensor  # tokens that the row may still draw in this burst
    drawn: torch.Tensor  # tokens that it has drawn in this burst
    seeds: torch.Tensor
    forced: torch.Tensor  # a token to score in place of a drawn one, or -1
    rope_deltas: torch.Tensor  # M-RoPE's position less the token's, as an image takes few positions
    temperatures: torch.Tensor  # 0 is greedy
    ids: torch.Tensor  # [rows, steps]
    logprobs: torch.Tensor  # [rows, steps]

    def first(self, count: int) -> "BurstState":
        return BurstState(*(field[:count] for field in self))


def draw_and_advance(
    logits: torch.Tensor, rows: BurstState, is_stop: torch.Tensor, bias: torch.Tensor | None = None
) -> None:
    """`logits` is [rows, vocabulary], and the others [vocabulary]. A forced token is scored without bias."""
    count, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    log_sums, best_scores = logits.new_empty(2, count, chunks, dtype=torch.float32)
    best_tokens = logits.new_empty(count, chunks, dtype=torch.int32)
    summaries = logits, logits.stride(0), bias, log_sums, best_scores, best_tokens
    _summarize_chunks[(count, chunks)](
        *summaries, rows.positions, rows.remaining, rows.seeds, rows.forced, rows.temperatures, vocabulary,
        CHUNK=CHUNK,
    )  # fmt: skip
    _advance[(count,)](
        *summaries, rows.tokens, rows.positions, rows.remaining, rows.drawn, rows.forced, rows.temperatures,
        rows.ids, rows.logprobs, is_stop, vocabulary,
        STEPS=rows.ids.shape[1], CHUNKS=chunks, LANES=triton.next_power_of_2(chunks), num_warps=1,
    )  # fmt: skip


@triton.jit
def _scores(
    logits: Array, bias: Array, token: Array, exists: Array, forced: Array, temperature: Array
) -> Array:
    scores = tl.load(logits + token, exists, float("-inf")).to(tl.float32)
    if bias is not None:
        scores += tl.load(bias + token, exists & (forced < 0), 0.0)
    return scores / tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _log_sum(values: Array) -> Array:
    top = tl.maximum(tl.max(values), -1e30)
    return top + tl.log(tl.sum(tl.exp(values - top)))


@triton.jit
def _summarize_chunks(
    logits: Array, logits_row: Array, bias: Array, log_sums: Array, best_scores: Array, best_tokens: Array,
    positions: Array, remaining: Array, seeds: Array, forced: Array, temperatures: Array, vocabulary: Array,
    CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.program_id(1)
    if tl.load(remaining + row) > 0:
        token, temperature = chunk * CHUNK + tl.arange(0, CHUNK), tl.load(temperatures + row)
        exists = token < vocabulary
        scores = _scores(
            logits + row.to(tl.int64) * logits_row, bias, token, exists, tl.load(forced + row), temperature
        )
        best_score, best = gumbel_noised_argmax(
            scores, token, exists, tl.load(seeds + row), tl.load(positions + row), temperature,
            IS_DRAFTING=False, USE_FP64=False, APPLY_TEMPERATURE=False,
        )  # fmt: skip
        place = row * tl.num_programs(1) + chunk
        tl.store(log_sums + place, _log_sum(scores))
        tl.store(best_scores + place, best_score)
        tl.store(best_tokens + place, chunk * CHUNK + best)


@triton.jit
def _advance(
    logits: Array, logits_row: Array, bias: Array, log_sums: Array, best_scores: Array, best_tokens: Array,
    tokens: Array, positions: Array, remaining: Array, drawn: Array, forced: Array, temperatures: Array,
    ids: Array, logprobs: Array, is_stop: Array, vocabulary: Array, STEPS: tl.constexpr, CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0), tl.arange(0, LANES)
    left, count, position = tl.load(remaining + row), tl.load(drawn + row), tl.load(positions + row)
    if left > 0:
        log_sum = _log_sum(tl.load(log_sums + row * CHUNKS + chunk, chunk < CHUNKS, float("-inf")))
        best = tl.argmax(tl.load(best_scores + row * CHUNKS + chunk, chunk < CHUNKS, float("-inf")), 0)
        # Logits that are not numbers have no best, and must not lead outside the vocabulary.
        best_token = tl.minimum(
            tl.load(best_tokens + row * CHUNKS + tl.minimum(best, CHUNKS - 1)), vocabulary - 1
        )
        given = tl.load(forced + row)
        token = tl.where(given >= 0, given, best_token.to(tl.int64))
        temperature = tl.load(temperatures + row)
        score = _scores(logits + row.to(tl.int64) * logits_row, bias, token, token >= 0, given, temperature)
        goes_on = (left > 1) & (tl.load(is_stop + token) == 0)
        tl.store(ids + row * STEPS + count, token)
        tl.store(logprobs + row * STEPS + count, score - log_sum)
        tl.store(tokens + row, token)
        tl.store(drawn + row, count + 1)
        tl.store(positions + row, tl.where(goes_on, position + 1, position))
        tl.store(remaining + row, tl.where(goes_on, left - 1, 0))
