"""The kernels of a burst against plain PyTorch in float32."""

import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from paceline.workers.rollout.vllm_engine.attention_kernels import (
    PagedRows,
    Rotation,
    append_to_cache,
    attend,
    choose_tiling,
)
from paceline.workers.rollout.vllm_engine.attention_plan import PIECE_HEADER, Prefix, Tiling, plan_attention
from paceline.workers.rollout.vllm_engine.layer_kernels import activate_and_mul, add_and_normalize

BLOCK, SIZE = 16, 32


@given(
    rows=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3000)), min_size=1, max_size=40),
    tiling=st.builds(Tiling, st.integers(1, 8), st.sampled_from([16, 64]), st.integers(1, 200)),
    padding=st.integers(0, 20),
)
def test_a_rows_pieces_cover_each_of_its_tokens_once(rows, tiling, padding):
    prefixes = [Prefix(group, 16 * group**4) if group else None for group, _ in rows]
    ends, size = [16 * group**4 + own for group, own in rows], len(rows) + padding
    pieces, counts = plan_attention([0] * len(rows), ends, prefixes, tiling, size)
    assert counts.max() <= tiling.most_pieces_of_a_row(size)
    for row, end in enumerate(ends):
        own = sorted(piece[:PIECE_HEADER].tolist() for piece in pieces if row in piece[PIECE_HEADER:])
        starts, stops, numbers = zip(*own, strict=True)
        assert (*starts, end) == (0, *stops)
        assert numbers == tuple(range(counts[row]))


@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 8), (32, 8), (28, 4), (32, 4)])
def test_a_groups_prompt_is_read_once(heads, kv_heads):
    tiling = choose_tiling(torch.empty(1, kv_heads, BLOCK, 256, dtype=torch.bfloat16), heads, 132)
    pieces, _ = plan_attention([0] * 8, [2058] * 8, [Prefix(7, 2048)] * 8, tiling, 8)
    assert (pieces[:, 1] - pieces[:, 0]).sum() == 2048 + 8 * 10


@pytest.mark.parametrize("rows", [(3,), (1, 3)])
def test_the_norm_and_the_activation_equal_the_reference(device, rows):
    torch.manual_seed(0)
    projected, weight = torch.randn(*rows, 2200, device=device), torch.randn(1100, device=device)
    first, second = projected.chunk(2, -1)
    assert_close(activate_and_mul(projected), torch.nn.functional.silu(first) * second)
    gelu = torch.nn.functional.gelu(first, approximate="tanh")
    assert_close(activate_and_mul(projected, is_gelu=True), gelu * second)
    normed = torch.nn.functional.rms_norm(first + second, (1100,), weight, 0.1)
    assert_close(add_and_normalize(first, second, weight, 0.1), (normed, first + second))
    as_in_gemma = torch.nn.functional.rms_norm(first, (1100,), 1 + weight, 0.1)
    assert_close(add_and_normalize(first, None, weight, 0.1, offset=1.0)[0], as_in_gemma)


def rotated(heads, cos_sin, norm):
    if norm is not None:
        heads = torch.nn.functional.rms_norm(heads, (SIZE,), norm, 1e-5)
    turned = torch.complex(*heads.chunk(2, 2)) * torch.complex(*cos_sin[:, None].chunk(2, 2))
    return torch.cat([turned.real, turned.imag], 2)


@pytest.mark.parametrize(
    ("queries", "window", "rotation"),
    [(2, None, "normed"), (7, None, "plain"), (1, 20, None), (4, 150, None)],
)
def test_attention_equals_the_reference_and_only_live_rows_write(device, queries, window, rotation):
    torch.manual_seed(0)
    # BurstState 0 to 3 share five blocks. Row 0 has ended, row 3 fills a block, and row 5 is padding.
    positions, remaining = torch.tensor([90, 80, 230, 143, 0, 0]), torch.tensor([0, 3, 1, 8, 2, 0])
    tables = torch.randperm(6 * 15).view(6, 15).int()
    tables[:4, :5] = tables[0, :5]
    cache = torch.randn(6 * 15, BLOCK, 2, 2 * SIZE).transpose(1, 2)
    for row in range(5):  # What a row has not written yet may be anything.
        unwritten = torch.arange(positions[row], 15 * BLOCK)
        cache[tables[row, unwritten // BLOCK], :, unwritten % BLOCK] = torch.nan
    projected, angles = torch.randn(6, 2 * queries + 4, SIZE), torch.randn(256, SIZE // 2)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    norms = list(torch.randn(2, SIZE)) if rotation == "normed" else [None, None]

    tiling, prefixes = Tiling(rows_per_piece=3, tokens_per_tile=32, even_pieces=16), [Prefix(1, 80)] * 4
    starts = (positions[:5] + 1 - (window or 999)).clamp(min=0).tolist()
    plan = plan_attention(starts, (positions[:5] + 8).tolist(), [] if window else prefixes, tiling, 6)
    given = [positions, remaining, tables, *map(torch.from_numpy, plan)]
    batch = PagedRows(*(each.to(device) for each in given), tiling, window)
    written, inputs = (
        cache.to(device, copy=True),
        projected.to(device, copy=True).split([2 * queries, 2, 2], 1),
    )
    rope_positions = positions - positions // 3
    weights = [None if each is None else each.to(device) for each in (rope_positions, cos_sin, *norms)]
    append_to_cache(*inputs, written, batch, rotation and Rotation(*weights, 1e-5))
    output = attend(inputs[0], written, batch, scale=0.3).cpu()

    query, key, value = projected.split([2 * queries, 2, 2], 1)
    if rotation:
        own = cos_sin[rope_positions]
        query, key = rotated(query, own, norms[0]), rotated(key, own, norms[1])
    expected = torch.zeros_like(query)
    for row in remaining.nonzero()[:, 0]:
        position = positions[row]
        cache[tables[row, position // BLOCK], :, position % BLOCK] = torch.cat([key[row], value[row]], 1)
        keys, values = (
            cache[tables[row]].transpose(0, 1).flatten(1, 2)[:, starts[row] : position + 1].chunk(2, 2)
        )
        expected[row] = torch.nn.functional.scaled_dot_product_attention(
            query[row, :, None], keys, values, scale=0.3, enable_gqa=True
        )[:, 0]
    assert_close(written.cpu(), cache, equal_nan=True)
    assert_close(output, expected, atol=2e-5, rtol=1e-5)


@pytest.fixture(scope="module")
def kernels(device):
    """vLLM's CPU build puts a dummy in Triton's place, so its file with the noise is loaded alone."""

    def load(path):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    if not (vllm := importlib.util.find_spec("vllm")):
        pytest.skip("needs vLLM")
    real_triton = {"vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language)}
    with pytest.MonkeyPatch.context() as environment, patch.dict(sys.modules, real_triton):
        environment.setenv("TRITON_INTERPRET", str(int(device == "cpu")))
        noise = load(Path(vllm.origin).parent / "v1/worker/gpu/sample/gumbel.py")
        sys.modules["vllm.v1.worker.gpu.sample.gumbel"] = noise
        return load(
            Path(importlib.util.find_spec("paceline.workers.rollout.vllm_engine.draw_kernels").origin)
        )


def rows_of(kernels, device, count, **given):
    fields = {
        "tokens": 0,
        "positions": 5,
        "remaining": 2,
        "drawn": 0,
        "seeds": 1,
        "forced": -1,
        "rope_deltas": 0,
        "temperatures": 1.0,
    }
    state = {name: torch.as_tensor(values).expand(count).clone() for name, values in (fields | given).items()}
    state |= {"ids": torch.zeros(count, 2, dtype=torch.int64), "logprobs": torch.zeros(count, 2)}
    return kernels.BurstState(**{name: values.to(device) for name, values in state.items()})


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_draws_follow_the_tempered_softmax(kernels, device, varied):
    count, logits = 600 if device == "cpu" else 50_000, torch.linspace(-1.5, 1.5, 10, device=device)
    rows = rows_of(kernels, device, count, temperatures=0.7, **{varied: torch.arange(count)})
    kernels.draw_and_advance(logits.expand(count, -1), rows, torch.zeros_like(logits, dtype=torch.bool))
    expected = count * (logits / 0.7).softmax(0)
    assert ((rows.tokens.bincount(minlength=10) - expected) ** 2 / expected).sum() < 27.9  # 9 degrees, 0.1%
    assert_close(rows.logprobs[:, 0], (logits / 0.7).log_softmax(0)[rows.tokens])


def test_a_bias_bans_a_token_from_the_draw_but_not_from_a_score(kernels, device):
    logits, bias = torch.tensor([[9.0, 0, 1], [-100, 0, 0]], device=device)
    rows = rows_of(kernels, device, 9, seeds=torch.arange(9), temperatures=0.5, forced=[0] + [-1] * 8)
    kernels.draw_and_advance(logits.expand(9, -1), rows, torch.zeros_like(logits, dtype=torch.bool), bias)
    assert rows.tokens[1:].all()
    assert_close(rows.logprobs[0, 0], (2 * logits).log_softmax(0)[0])
    assert_close(rows.logprobs[1:, 0], (2 * (logits + bias)).log_softmax(0)[rows.tokens[1:]])


def test_a_row_goes_on_until_its_stop_token_or_its_last_step(kernels, device):
    torch.manual_seed(0)
    logits = torch.randn(kernels.CHUNK * 2 + 5, device=device).expand(6, -1)
    best, stop = logits[0].argmax().item(), logits.shape[1] - 1
    given = {"temperatures": [0.0, 0.5, 1, 1, 1, 1], "forced": [-1, 7, stop, -1, -1, -1]}
    rows = rows_of(kernels, device, 6, remaining=[2, 2, 2, 1, 0, 2], **given)
    for _ in range(3):
        kernels.draw_and_advance(logits, rows, torch.arange(stop + 1, device=device) == stop)
    assert rows.drawn.tolist() == [2, 2, 1, 1, 0, 2]
    assert rows.ids[:3].tolist() == [[best, best], [7, 7], [stop, 0]]
    assert rows.ids[3, 0] == rows.ids[5, 0] != rows.ids[5, 1]  # The noise follows the seed and the position.
    tempered = (logits / torch.tensor([[1], [0.5], [1], [1], [1], [1]], device=device)).log_softmax(1)
    is_drawn = torch.arange(2, device=device) < rows.drawn[:, None]
    assert_close(rows.logprobs, tempered.gather(1, rows.ids) * is_drawn)
