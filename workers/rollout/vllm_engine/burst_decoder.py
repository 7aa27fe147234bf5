"""Decoding several tokens without the host: one CUDA graph makes a token for each row and feeds it back."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.distributed.parallel_state import graph_capture
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.utils import torch_utils
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.worker.workspace import lock_workspace

from paceline.protocol.messages import BAN
from paceline.workers.rollout.vllm_engine.attention_kernels import PagedRows, choose_tiling
from paceline.workers.rollout.vllm_engine.attention_plan import PIECE_HEADER, Prefix, plan_attention
from paceline.workers.rollout.vllm_engine.burst_layers import burst_kernels, layers_of
from paceline.workers.rollout.vllm_engine.draw_kernels import BurstState, draw_and_advance
from paceline.workers.rollout.vllm_engine.scheduler import BURST_TOKENS, Burst

# A batch is padded to the next of these sizes, and each size has its graph.
_BATCH_SIZES = (1, 2, 4, *range(8, 32, 8), *range(32, 128, 16), *range(128, 512, 32))


class _LayerGroup:
    """Attention layers that have the same block tables and window, and so share one plan."""

    def __init__(self, runner: Any, cache_group: int, layers: list[Any], rows: BurstState) -> None:
        self.layers = layers
        self.cache_group, self.block_size = cache_group, layers[0].kv_cache.shape[2]
        self.request_tables = runner.block_tables.block_tables[cache_group].gpu  # [request slots, blocks]
        self.block_tables = torch.zeros_like(self.request_tables)  # [rows, blocks]
        window = layers[0].sliding_window
        self._window = window if window and window < runner.max_model_len else None
        multiprocessors = current_platform.num_compute_units(runner.device.index or 0)
        self._tiling = tiling = choose_tiling(layers[0].kv_cache, layers[0].num_heads, multiprocessors)
        self._rows, count = rows, len(rows.tokens)
        self._pieces = self.block_tables.new_full(
            (tiling.most_pieces(count), PIECE_HEADER + tiling.rows_per_piece), -1
        )
        self._piece_counts = self.block_tables.new_zeros(count)

    def batch(self, size: int) -> PagedRows:
        pieces = self._pieces[: self._tiling.most_pieces(size)]
        buffers = self._rows.positions, self._rows.remaining, self.block_tables, pieces, self._piece_counts
        return PagedRows(*buffers, self._tiling, self._window)

    def plan(self, burst: Burst, size: int) -> None:
        ends = [position + length for position, length in zip(burst.positions, burst.lengths, strict=True)]
        starts, prefixes = [0] * len(ends), burst.prefixes
        if window := self._window:  # Past it, each row has its own view of a prefix, and vLLM frees the rest.
            starts = [max(0, position + 1 - window) for position in burst.positions]
            prefixes = [each if end <= window else None for each, end in zip(prefixes, ends, strict=False)]
        pieces, counts = plan_attention(starts, ends, prefixes, self._tiling, size)
        _upload(pieces, self._pieces[: len(pieces)])
        _upload(counts, self._piece_counts[:size])


class BurstDecoder:
    """It runs the model runner's model on the runner's KV cache, and holds no state between bursts."""

    def __init__(self, runner: Any, stop_ids: Sequence[int], banned_ids: Sequence[int]) -> None:
        self._runner, most = runner, runner.max_num_reqs
        zeros = partial(torch.zeros, device=runner.device)
        self._integers = zeros(7, most, dtype=torch.int64)  # One upload fills them all.
        temperatures, ids = zeros(most), zeros(most, BURST_TOKENS, dtype=torch.int64)
        self._rows = BurstState._make([*self._integers, temperatures, ids, zeros(most, BURST_TOKENS)])
        self._is_stop = zeros(runner.vocab_size, dtype=torch.bool)
        self._is_stop[list(stop_ids)] = True
        self._ban_bias = None
        if banned_ids:
            self._ban_bias = zeros(runner.vocab_size)
            self._ban_bias[list(banned_ids)] = BAN

        alike = defaultdict(list)
        for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
            for layer in layers_of(runner, group):
                alike[number, layer.sliding_window, layer.num_heads].append(layer)
        self._groups = [_LayerGroup(runner, key[0], layers, self._rows) for key, layers in alike.items()]
        self._sizes = [*(size for size in _BATCH_SIZES if size < most), most]
        self._steps = self._capture()

    def decode(
        self,
        burst: Burst,
        slots: torch.Tensor,
        tokens: torch.Tensor,
        seeds: np.ndarray,
        temperatures: np.ndarray,
        rope_deltas: np.ndarray | int,
        after_step: Callable[[], None],
    ) -> BurstState:
        """Queues the burst on the GPU. `tokens` are the requests' last, which the host has yet to see."""
        rows = self._load(burst, seeds=seeds, temperatures=temperatures, rope_deltas=rope_deltas)
        rows.tokens.copy_(tokens)
        rows.remaining.masked_fill_(self._is_stop[tokens], 0)  # The scheduler is a step behind.
        for group in self._groups:
            torch.index_select(group.request_tables, 0, slots, out=group.block_tables[: len(slots)])
        self._run(burst, after_step)
        return rows

    def score(self, ids: list[int]) -> list[float]:
        """Scores `ids[1:]` with the graphs that sample. It overwrites blocks, so none may be in use.

        Each position is a row. They can share a step, as a layer stores all keys before it reads any.
        """
        for group in self._groups:
            blocks = -(-len(ids) // group.block_size)
            first = (
                1 + group.cache_group * blocks
            )  # Cache groups share their memory, and block 0 is reserved.
            group.block_tables[:, :blocks] = torch.arange(first, first + blocks)
        logprobs, block_size = [], self._groups[0].block_size
        for start in range(0, len(ids) - 1, self._sizes[-1]):
            positions = list(range(start, min(start + self._sizes[-1], len(ids) - 1)))
            prefixes = [Prefix(0, position - position % block_size) for position in positions]
            burst = Burst(
                positions, [1] * len(positions), [each if each.tokens else None for each in prefixes]
            )
            rows = self._load(burst, forced=[ids[position + 1] for position in positions])
            rows.tokens.copy_(torch.tensor([ids[position] for position in positions]))
            self._run(burst)
            logprobs += rows.logprobs[:, 0].tolist()
        return logprobs

    def _load(
        self, burst: Burst, seeds: Any = 0, temperatures: Any = 1, forced: Any = -1, rope_deltas: Any = 0
    ) -> BurstState:
        count, integers = len(burst.positions), np.zeros(self._integers.shape, np.int64)
        fields: list[Any] = [0, burst.positions, burst.lengths, 0, seeds, forced, rope_deltas]
        for index, values in enumerate(fields):  # in `BurstState`'s order
            integers[index, :count] = values
        _upload(integers, self._integers)
        _upload(np.full(count, temperatures, np.float32), self._rows.temperatures[:count])
        return self._rows.first(count)

    def _run(self, burst: Burst, after_step: Callable[[], None] = lambda: None) -> None:
        size = next(size for size in self._sizes if size >= len(burst.positions))
        for group in self._groups:
            group.plan(burst, size)
        for _ in range(max(burst.lengths)):
            self._steps[size]()
            after_step()

    def _step(self, size: int) -> None:
        model, rows = self._runner.model, self._rows.first(size)
        batches = {layer: group.batch(size) for group in self._groups for layer in group.layers}
        positions = rows.positions + rows.rope_deltas
        with (
            set_forward_context(None, self._runner.vllm_config, size),
            burst_kernels(model, batches, positions),
        ):
            hidden = model(input_ids=rows.tokens, positions=positions, intermediate_tensors=None)
        draw_and_advance(model.compute_logits(hidden), rows, self._is_stop, self._ban_bias)

    def _capture(self) -> dict[int, Callable[[], None]]:
        """All rows are still padding, so these steps leave the KV cache alone."""
        config, graphs = self._runner.vllm_config, {}
        with freeze_gc_for_cudagraph_capture(), graph_capture(self._runner.device) as context:
            for size in reversed(self._sizes):  # The smaller then fit into the memory of the largest.
                self._step(size)  # Kernels cannot compile during a capture.
                graphs[size] = graph = torch.cuda.CUDAGraph()
                with (
                    capture_pool(current_platform.get_global_graph_pool(), config) as pool,
                    torch.cuda.graph(graph, pool, stream=context.stream),
                ):
                    self._step(size)
        lock_workspace()  # The graphs hold its address.
        return {size: graph.replay for size, graph in graphs.items()}


def _upload(values: np.ndarray, buffer: torch.Tensor) -> None:
    """It copies through fresh pinned memory, so the host need not wait for the burst before."""
    torch_utils.async_tensor_h2d(values, out=buffer)
