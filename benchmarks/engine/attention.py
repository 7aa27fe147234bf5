"""One layer's attention over a packed row, forward and backward, by each path that could serve."""

from itertools import accumulate

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.measuring import measure, print_setting, print_table
from benchmarks.workloads import CONFIG, WORKLOADS
from paceline.workers.engine.kernels.attention_ops import tiles, tree_attention
from paceline.workers.engine.packing.rows import Packer

BUDGET = 16_384
SCALE = CONFIG.head_dim**-0.5
compiled_flex = torch.compile(flex_attention, dynamic=False)


def packed_rows(batch, budget=BUDGET, *, of_one_length=False):
    packer = Packer(batch, batch.tokens.loss_mask)
    plan, multiple = packer.plan(budget, ranks=1)[0], 64
    if of_one_length:
        multiple = max(len(packer.row(trees, 128).ids) for trees in plan)
    return [packer.row(trees, multiple) for trees in plan]


def paceline(segments):
    table, unused_positions = tiles(segments).cuda(), torch.zeros(1, dtype=torch.int64).cuda()
    return lambda q, k, v: tree_attention(q, k, v, None, table, unused_positions, SCALE, 0, 0.0)[0]


def flash_varlen(segments):
    """Each segment attends to a gathered copy of its parent's keys and its own, as in TRL's prefix tree."""
    places = [torch.arange(start, end) for start, end, _ in segments]
    paths = [
        own if segment.parent is None else torch.cat([places[segment.parent], own])
        for segment, own in zip(segments, places, strict=True)
    ]
    sizes = ([segment.end - segment.start for segment in segments], [len(path) for path in paths])
    bounds = [torch.tensor([0, *accumulate(side)], dtype=torch.int32).cuda() for side in sizes]
    index, longest = torch.cat(paths).cuda(), [max(side) for side in sizes]

    def attend(q, k, v):
        k, v = k[0].index_select(0, index), v[0].index_select(0, index)
        return torch.ops.aten._flash_attention_forward(q[0], k, v, *bounds, *longest, 0.0, True, False)[0][
            None
        ]

    return attend


def block_mask(segments):
    lengths = torch.tensor([segment.end - segment.start for segment in segments])
    owner = torch.repeat_interleave(lengths).cuda()
    parent = torch.tensor([-1 if segment.parent is None else segment.parent for segment in segments]).cuda()[
        owner
    ]

    def sees(_batch, _head, query, key):
        return (key <= query) & ((owner[key] == owner[query]) | (owner[key] == parent[query]))

    return create_block_mask(sees, None, None, len(owner), len(owner), device=owner.device)


def flex(segments):
    mask = block_mask(segments)
    return lambda *qkv: compiled_flex(
        *(x.transpose(1, 2) for x in qkv), block_mask=mask, enable_gqa=True
    ).transpose(1, 2)


def operands(row):
    heads = (CONFIG.num_attention_heads, CONFIG.num_key_value_heads, CONFIG.num_key_value_heads)
    return [
        torch.randn(
            1, len(row.ids), count, CONFIG.head_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True
        )
        for count in heads
    ]


def milliseconds(path, row):
    attend, qkv = path(row.segments), operands(row)
    d_out = torch.randn_like(qkv[0])
    torch.testing.assert_close(attend(*qkv), paceline(row.segments)(*qkv), atol=0.03, rtol=0.03)

    def layers():
        for _ in range(CONFIG.num_hidden_layers):
            torch.autograd.grad(attend(*qkv), qkv, d_out)

    return measure(layers, 5).seconds * 1e3 / CONFIG.num_hidden_layers


def main():
    print_setting("triton")
    rows = [packed_rows(workload.batch())[0] for workload in WORKLOADS]
    paths = {
        "Paceline": paceline,
        "FlashAttention-2 varlen": flash_varlen,
        "FlexAttention, mask not timed": flex,
    }
    print_table(
        ["One row, ms", *(workload.name for workload in WORKLOADS)],
        [[name, *(f"{milliseconds(path, row):.2f}" for row in rows)] for name, path in paths.items()],
    )


if __name__ == "__main__":
    main()
