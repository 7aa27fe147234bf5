"""These operators launch the attention kernels. Importing them registers `paceline::tree_attention`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.workers.engine.kernels import attention as kernels
from paceline.workers.engine.kernels.custom_ops import launch, operator
from paceline.workers.engine.packing.rows import Segment, subtree_ends


class LaunchConfig(NamedTuple):
    block: int
    step: int
    pack: int
    warps: int
    stages: int


class LaunchConfigs(NamedTuple):
    forward: LaunchConfig
    queries: LaunchConfig
    keys: LaunchConfig


# These were the fastest of about 80 on an H200. Small programs fill each other's gaps on a multiprocessor.
HOPPER = LaunchConfigs(
    LaunchConfig(64, 64, 1, 4, 3), LaunchConfig(64, 32, 1, 4, 3), LaunchConfig(64, 32, 1, 4, 3)
)
HOPPER_PAIRS = HOPPER._replace(forward=LaunchConfig(64, 64, 2, 8, 3), queries=LaunchConfig(64, 64, 2, 8, 4))
# For heads of up to 64, these were the fastest of 8 on an H200.
HOPPER_NARROW = LaunchConfigs(*[LaunchConfig(64, 64, 1, 4, 3)] * 3)
HOPPER_NARROW_PAIRS = HOPPER_NARROW._replace(queries=LaunchConfig(64, 64, 2, 4, 3))
# For heads of 256, these were the fastest of 11 on an H100.
HOPPER_WIDE = LaunchConfigs(
    LaunchConfig(64, 32, 1, 4, 2), LaunchConfig(64, 64, 1, 4, 2), LaunchConfig(32, 64, 1, 4, 2)
)
HOPPER_WIDE_PAIRS = HOPPER_WIDE._replace(
    forward=LaunchConfig(64, 64, 2, 8, 2), queries=LaunchConfig(64, 32, 2, 8, 3)
)
# These fit the 99 KiB of shared memory that the smallest GPUs with bfloat16 have.
PORTABLE = LaunchConfigs(*[LaunchConfig(64, 32, 1, 4, 2)] * 3)
WIDE = LaunchConfigs(*[LaunchConfig(32, 16, 1, 4, 1)] * 3)


class Pattern(NamedTuple):
    tiles: Tensor
    positions: Tensor
    scale: float
    window: int = 0
    soft_cap: float = 0.0


def tiles(segments: list[Segment]) -> Tensor:
    """Returns [2, tiles, 7]: the row's tiles as queries and as keys, each with the longest work first.

    A tile is (start, segment start, segment end, parent start, parent end, end of the queries that see it,
    link). Its parent takes in the ancestors that lie right before it. If there are others, the link leads to
    the tile that the parent begins with, in a third table of the tiles in the row's order.
    """
    table = [
        (0,) * kernels.COLUMNS.value
    ]  # An idle tile: torch.compile would treat a table of one as a new case.
    query_work = [0]
    # These are by segment: where its unbroken run of ancestors begins, the link past that run, and the
    # length of its context with itself.
    run_starts, links, depths = list[int](), list[int](), list[int]()
    for (start, end, parent), seen_until in zip(segments, subtree_ends(segments), strict=True):
        prefix, link, depth = (0, 0), 0, 0
        if parent is not None:
            prefix, link, depth = (run_starts[parent], segments[parent].end), links[parent], depths[parent]
        continues_run = parent is not None and prefix[1] == start
        run_starts.append(prefix[0] if continues_run else start)
        links.append(link if continues_run or parent is None else len(table))
        depths.append(depth + end - start)
        firsts = range(start, end, kernels.TILE.value)
        table += [(first, start, end, *prefix, seen_until, link) for first in firsts]
        query_work += [depth + first - start for first in firsts]
    rows = np.array(table, np.int32)
    tables = [rows[np.argsort(-work)] for work in (np.array(query_work), rows[:, 5] - rows[:, 0])]
    return torch.from_numpy(np.stack([*tables, rows] if rows[:, 6].any() else tables))


@functools.cache
def _launch_configs(device: torch.device, dim: int, itemsize: int, group: int) -> LaunchConfigs:
    # Triton's interpreter takes Hopper's too, and so checks the tiling that matters most.
    is_tuned = device.type != "cuda" or (itemsize == 2 and torch.cuda.get_device_capability(device)[0] == 9)
    if is_tuned and dim <= 64:
        return HOPPER_NARROW if group % 2 else HOPPER_NARROW_PAIRS
    if is_tuned and dim <= 128:
        return HOPPER if group % 2 else HOPPER_PAIRS
    if is_tuned and dim <= 256:
        return HOPPER_WIDE if group % 2 else HOPPER_WIDE_PAIRS
    return WIDE if dim * itemsize > 256 else PORTABLE


def _run(kernel: Any, pattern: Pattern, q: Tensor, k: Tensor, *others: Tensor) -> None:
    _, length, heads, dim = q.shape
    group, for_keys = heads // k.shape[2], kernel is kernels.key_gradient_kernel
    configs = _launch_configs(q.device, dim, q.itemsize, group)
    for_queries = configs.forward if kernel is kernels.forward_kernel else configs.queries
    block, step, pack, warps, stages = configs.keys if for_keys else for_queries
    sizes = (heads, group, dim, q.stride(1) // dim, k.stride(1) // dim)
    scores = (pattern.scale, pattern.window, pattern.soft_cap)
    has_links = len(pattern.tiles) == 3 and not for_keys
    constants = kernels.Constants(*sizes, *scores, block, step, pack, has_links)
    table = pattern.tiles[int(for_keys)]
    grid = (heads // (group if for_keys else pack), table.shape[0] * kernels.TILE.value // block)
    launch(kernel, grid, (q, k, *others, table), length, C=constants, num_warps=warps, num_stages=stages)


def empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty((q.shape[2], q.shape[1]), dtype=torch.float32)


def attend(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> tuple[Tensor, Tensor]:
    """The operands may be runs of heads in a wider tensor; `k` and `v` have the same strides."""
    out, lse = empty_outputs(q)
    _run(kernels.forward_kernel, pattern, q, k, v, out, lse)
    return out, lse


def attend_backward(
    qkv: Sequence[Tensor], into: Sequence[Tensor], pattern: Pattern, out: Tensor, lse: Tensor, d_out: Tensor
) -> None:
    """Writes the gradients `into` tensors that have the strides of `qkv`."""
    (d_q, d_k, d_v), d_out, delta = into, d_out.contiguous(), torch.empty_like(lse)
    _run(kernels.query_gradient_kernel, pattern, *qkv, out, d_out, d_q, delta, lse)
    _run(kernels.key_gradient_kernel, pattern, *qkv, d_out, d_k, d_v, delta, lse, pattern.positions)


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@operator(empty_outputs)
def tree_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
) -> tuple[Tensor, Tensor]:
    """`sinks` [heads] are the scores of one more key, which every query sees and whose value is 0."""
    pattern = Pattern(table, positions, scale, window, soft_cap)
    out, lse = attend(q.contiguous(), k.contiguous(), v.contiguous(), pattern)
    if sinks is None:
        return out, lse
    whole = torch.logaddexp2(lse, sinks.float()[:, None] * kernels.LOG2_E.value)
    return out.mul_((lse - whole).exp2().T[..., None]), whole


@operator(_empty_gradients)
def tree_attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    table: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    soft_cap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gradients, pattern = _empty_gradients(q, k, v), Pattern(table, positions, scale, window, soft_cap)
    attend_backward([x.contiguous() for x in (q, k, v)], gradients, pattern, out, lse, d_out)
    return gradients


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.settings = inputs[6:]
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple:
    q, k, v, sinks, table, positions, out, lse = ctx.saved_tensors
    gradients = tree_attention_backward(q, k, v, out, lse, d_out, table, positions, *ctx.settings)
    d_sinks = None
    if sinks is not None:
        sink_weights = (sinks.float()[:, None] * kernels.LOG2_E.value - lse).exp2()
        d_sinks = -(sink_weights.T * (out.float() * d_out).sum((0, 3))).sum(0).to(sinks.dtype)
    return *gradients, d_sinks, *[None] * 5


torch.library.register_autograd(tree_attention, _backward, setup_context=_setup_context)
