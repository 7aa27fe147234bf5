"""What a step cost: memory, share of the card's peak, and profiler traces."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()


def peak_memory(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss


def utilization(flops_per_second: float, device: torch.device) -> float | None:
    peak = _peak_flops(torch.cuda.get_device_name()) if device.type == "cuda" else None
    return flops_per_second / peak if peak else None


@functools.cache
def _peak_flops(card: str) -> float | None:
    from torchtitan.tools.utils import get_peak_flops

    peak = get_peak_flops(card)
    # torchtitan answers with the A100's figure for any card that it does not know.
    return None if peak == 312e12 and "A100" not in card else peak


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
