"""vLLM's GPU worker, kept to the kernels that need no CUDA toolkit."""

import sys
from typing import Any

from vllm.utils import flashinfer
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
