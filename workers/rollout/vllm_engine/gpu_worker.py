"""vLLM's GPU worker, with or without bursts. It keeps to the kernels that need no CUDA toolkit."""

import sys
from typing import Any

from vllm.utils import flashinfer
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.worker.gpu_worker import Worker


def hide_flashinfer() -> None:
    """Its kernels need nvcc or NVIDIA's servers. vLLM passes over every backend that it cannot import."""
    for name in ["flashinfer", *(name for name in sys.modules if name.startswith("flashinfer."))]:
        sys.modules[name] = None  # type: ignore[assignment]
    for probe in vars(flashinfer).values():  # vLLM has asked for it while it was imported.
        if hasattr(type(probe), "cache_clear"):
            probe.cache_clear()


class GpuWorker(Worker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        hide_flashinfer()
        super().__init__(*arguments, **options)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """vLLM keeps routes for as many tokens as its KV cache holds, and evicts them in another order.

        A cache hit whose routes are gone would end the engine, so their store gets twice the room.
        """
        model, routes = self.model_config, self.vllm_config.aux_output_config
        if routes.enabled:
            block_tokens, _ = resolve_kv_cache_block_sizes(kv_cache_config, self.vllm_config)
            choices = model.get_total_num_hidden_layers() * model.get_num_experts_per_tok()
            token_bytes = choices * (1 if model.get_num_experts() <= 256 else 2)
            routes.max_bytes = 2 * kv_cache_config.num_blocks * block_tokens * token_bytes
        super().initialize_from_config(kv_cache_config)
