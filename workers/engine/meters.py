"""These functions measure a step's peak memory, FLOPs and MFU, and write profiler traces."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from paceline.protocol.messages import EngineSetup
from paceline.workers.engine.packing.rows import PackedRow
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.hf.shape import ModelShape


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss


def row_work(row: PackedRow, shape: ModelShape, mesh: Mesh, setup: EngineSetup) -> tuple[int, int]:
    """Returns the tokens and the FLOPs of a row's forward and backward pass."""
    tokens, pairs = 0, 0.0
    if mesh.context.rank == 0:  # The others differ only in their targets.
        tokens = len(row.ids) - row.padding
        layers = Counter(shape.windows)
        pairs = sum(layers[window] * row.pairs_within(window) for window in layers) / shape.layers
    passes = 2 if setup.lora else 3  # Frozen weights take no gradient.
    matrices = shape.forward_flops(tokens, 0, len(row.targets))
    return tokens, passes * matrices + 3 * shape.forward_flops(0, pairs, 0)


def utilization(flops_per_second: float, device: torch.device) -> float | None:
    peak = _peak_flops(torch.cuda.get_device_name()) if device.type == "cuda" else None
    return flops_per_second / peak if peak else None


@functools.cache
def _peak_flops(gpu: str) -> float | None:
    from torchtitan.tools.utils import get_peak_flops

    peak = get_peak_flops(gpu)
    # torchtitan answers with the A100's figure for any GPU that it does not know.
    return None if peak == 312e12 and "A100" not in gpu else peak


@contextmanager
def trace(folder: Path | None, device: torch.device) -> Iterator[None]:
    """Profile the block into `folder`, one Chrome trace per rank."""
    if folder is None:
        yield
        return
    on_gpu = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    with profile(activities=[ProfilerActivity.CPU, *on_gpu]) as profiler:
        yield
    folder.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"trainer-{dist.get_rank()}.json.gz"))
