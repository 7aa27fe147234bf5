"""vLLM's CPU worker as a GPU's: its model runner, its layout of the KV cache, and bursts without graphs."""

from functools import partial

import torch
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from paceline.workers.rollout.vllm_engine.burst_decoder import BurstDecoder
from paceline.workers.rollout.vllm_engine.burst_worker import BurstWorker


class InterpretedWorker(CPUWorker, BurstWorker):
    def compile_or_warm_up_model(self):
        self._capture_ordinary_graphs = lambda: 0
        self._capture_graphs()
        return super().compile_or_warm_up_model()


def _store(_, layer, key, value, cache, slots):
    block = cache.shape[2]
    cache[slots // block, :, slots % block] = torch.cat([key, value], 2)


def _attend(_, layer, query, key, value, cache, metadata, output, **__):
    starts = metadata.query_start_loc.tolist()
    for start, end, length, table in zip(starts, starts[1:], metadata.seq_lens, metadata.block_table):  # noqa: B905
        keys, values = cache[table].transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, 2)
        distance = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (layer.sliding_window or length))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=layer.impl.scale, enable_gqa=True
        ).transpose(0, 1)
    return output


CPUAttentionBackendImpl.do_kv_cache_update, CPUAttentionBackendImpl.forward = _store, _attend
BurstDecoder._capture = lambda decoder: {size: partial(decoder._step, size) for size in decoder._sizes}
topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run vLLM's kernel for top-k and top-p.
