import pytest
import torch

from paceline.workers.engine.kernels.attention_ops import tiles
from paceline.workers.engine.models.attention import AttentionLayout, packed_attention, tree_masks
from paceline.workers.engine.packing.rows import Segment
from tests.workers.reference import assert_same_tensors

# A tree is a length, or a length and its children. They fall on, before and after the kernels' tile edges.
ROWS = {
    "short": [(6, [2, 1, 5]), (1, []), (3, [1])],
    "edges": [(128, [64, 129]), (63, [65])],
    "long": [(300, [17, 270])],
    "deep": [(5, [(65, [3, 2]), (30, [7, (64, [1, (9, [66, 4])])]), 2]), (2, [1, (3, [2])])],
}


def segments_of(trees):
    segments = []

    def add(tree, parent):
        length, children = (tree, []) if isinstance(tree, int) else tree
        start, index = segments[-1].end if segments else 0, len(segments)
        segments.append(Segment(start, start + length, parent))
        for child in children:
            add(child, index)

    for tree in trees:
        add(tree, None)
    return segments


def path_to(segments, index):
    if index is None:
        return []
    start, end, parent = segments[index]
    return [*path_to(segments, parent), *range(start, end)]


def each_sequence_alone(q, k, v, segments, scale, window, soft_cap, sinks):
    outputs = []
    for start, end, parent in segments:
        seen = [*path_to(segments, parent), *range(start, end)]
        keys, values = (x[0, seen].double().repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[0, seen].double(), keys) * scale
        scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
        everything = torch.ones_like(scores, dtype=torch.bool)
        scores = scores.masked_fill(everything.triu(1) | everything.tril(-(window or len(seen))), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(seen), 1)], 2)
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(seen)], values)[start - end :]
        )
    return torch.cat(outputs)[None].float()


def compare(segments, kernels, device, heads, dim, dtype, tolerance, window=0, soft_cap=0.0, sinks=False):
    generator, length = torch.Generator().manual_seed(0), segments[-1].end
    *qkv, d_out = (
        torch.randn(1, length, count, dim, generator=generator).to(device, dtype)
        for count in (*heads, *heads[::-1])
    )
    inputs = dict(zip("qkv", qkv, strict=True))
    if sinks:
        inputs["sinks"] = torch.randn(heads[0], generator=generator).to(device, dtype)
    operands = [tensor.requires_grad_() for tensor in inputs.values()]

    def results(out):
        gradients = torch.autograd.grad(out, operands, d_out.to(out.dtype))
        return {name: x.float() for name, x in zip(("out", *inputs), (out, *gradients), strict=True)}

    offsets = [len(path_to(segments, parent)) for _, _, parent in segments]
    positions = [
        at + i for at, (start, end, _) in zip(offsets, segments, strict=True) for i in range(end - start)
    ]
    trees = tiles(segments).to(device) if kernels == "triton" else tree_masks(segments, torch.device(device))
    settings = (dim**-0.5, window, soft_cap, inputs.get("sinks"))
    actual = results(
        packed_attention(*qkv, AttentionLayout(trees, torch.tensor(positions, device=device)), *settings)
    )
    assert_same_tensors(actual, results(each_sequence_alone(*qkv, segments, *settings)), tolerance)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize(
    ("row", "heads", "dim", "extras"),
    [
        ("short", (6, 2), 24, {}),
        ("edges", (2, 1), 16, {}),
        ("long", (1, 1), 32, {}),
        ("short", (4, 1), 16, {"window": 4, "soft_cap": 1.5}),
        ("edges", (2, 1), 16, {"window": 64, "sinks": True}),
        ("long", (1, 1), 16, {"window": 70}),
        ("edges", (2, 1), 96, {}),
        ("edges", (2, 1), 160, {}),
        ("deep", (2, 1), 16, {}),
        ("deep", (1, 1), 16, {"window": 100}),
    ],
)
def test_values_and_gradients_match_each_sequence_alone(device, kernels, row, heads, dim, extras):
    compare(segments_of(ROWS[row]), kernels, device, heads, dim, torch.float32, 1e-5, **extras)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dim", "extras"),
    [
        ((16, 8), 128, {}),
        ((9, 3), 64, {}),
        ((8, 2), 64, {}),
        ((3, 1), 256, {}),
        ((4, 2), 256, {"window": 100, "soft_cap": 2.0, "sinks": True}),
    ],
)
def test_bfloat16_kernels_stay_near_float32(device, heads, dim, extras):
    trees = [tree for row in ROWS.values() for tree in row]
    compare(segments_of(trees), "triton", device, heads, dim, torch.bfloat16, 0.02, **extras)
