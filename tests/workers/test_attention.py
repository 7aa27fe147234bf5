import pytest
import torch

from tests.workers.reference import assert_same_tensors
from workers.engine.attention import PackedAttention, tree_masks
from workers.engine.attention_kernels import tiles
from workers.engine.packing import Segment

# (prompt, completions) of each tree; the lengths fall on, before and after the kernels' tile edges.
ROWS = {
    "short": [(6, [2, 1, 5]), (1, []), (3, [1])],
    "edges": [(128, [64, 129]), (63, [65])],
    "long": [(300, [17, 270])],
}


def segments_of(trees):
    segments, end = [], 0
    for prompt, completions in trees:
        root = len(segments)
        for length, parent in [(prompt, None), *((length, root) for length in completions)]:
            segments.append(Segment(end, end + length, parent))
            end += length
    return segments


def each_sequence_alone(q, k, v, segments, scale):
    outputs = []
    for start, end, parent in segments:
        seen = [*(range(*segments[parent][:2]) if parent is not None else ()), *range(start, end)]
        keys, values = (x[0, seen].double().repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[0, seen].double(), keys) * scale
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values)[start - end :])
    return torch.cat(outputs)[None].float()


def compare(segments, kernels, device, heads, dim, dtype, tolerance):
    generator, length = torch.Generator().manual_seed(0), segments[-1].end
    *qkv, d_out = (
        torch.randn(1, length, count, dim, generator=generator).to(device, dtype)
        for count in (*heads, *heads[::-1])
    )
    q, k, v = (tensor.requires_grad_() for tensor in qkv)

    def results(out):
        gradients = torch.autograd.grad(out, (q, k, v), d_out.to(out.dtype))
        return {name: x.float() for name, x in zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True)}

    layout = tiles(segments).to(device) if kernels == "triton" else tree_masks(segments, torch.device(device))
    attention = PackedAttention(PackedAttention.Config())
    actual = results(attention(q, k, v, attention_masks=layout, scale=dim**-0.5, enable_gqa=True))
    assert_same_tensors(actual, results(each_sequence_alone(q, k, v, segments, dim**-0.5)), tolerance)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize(
    ("row", "heads", "dim"), [("short", (6, 2), 24), ("edges", (2, 1), 16), ("long", (1, 1), 32)]
)
def test_values_and_gradients_match_each_sequence_alone(device, kernels, row, heads, dim):
    compare(segments_of(ROWS[row]), kernels, device, heads, dim, torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dim"), [((16, 8), 128), ((9, 3), 64)])
def test_bfloat16_kernels_stay_near_float32(device, heads, dim):
    trees = [tree for row in ROWS.values() for tree in row]
    compare(segments_of(trees), "triton", device, heads, dim, torch.bfloat16, 0.02)
