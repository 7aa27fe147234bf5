import math

import torch

from benchmarks.shapes import qwen3
from paceline.workers.engine.state.offload import host_buffers
from paceline.workers.hf.shape import ModelShape


def test_buffers_are_apart_and_fill_blocks_that_torch_need_not_round(monkeypatch):
    def recorded(size, **options):
        blocks.append(size)
        return empty(size, **options)

    # These are a 4B model's two moments, at a 1,024th of their size.
    shapes = ModelShape.of(qwen3("4B")).shapes.values()
    sizes, blocks, empty = (
        sorted([math.ceil(math.prod(dims) / 256) for dims in shapes] * 2)[::-1],
        [],
        torch.empty,
    )
    monkeypatch.setattr(torch, "empty", recorded)
    buffers = host_buffers(sizes, is_pinned=False)
    assert all(block.bit_count() == 1 for block in blocks)
    assert sum(blocks) < 1.01 * sum(sizes) < sum(1 << (size - 1).bit_length() for size in sizes) / 1.3
    for number, buffer in enumerate(buffers):
        buffer.fill_(number % 256)
    assert [buffer.untyped_storage().nbytes() for buffer in buffers] == sizes
    assert all((buffer == number % 256).all() for number, buffer in enumerate(buffers))
