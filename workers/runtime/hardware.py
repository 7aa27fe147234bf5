"""This node's GPUs, memory and network.

GPUs are read through NVML. Unlike CUDA, it takes no memory on them and starts at once.
"""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Hardware

_CGROUP = Path("/sys/fs/cgroup")


def inspect_gpus(ids: list[str], *, when_idle: bool = False) -> Hardware:
    """`ids` are indices or UUIDs, as in `CUDA_VISIBLE_DEVICES`.

    With `when_idle`, the memory that other processes hold now counts as free.
    """
    try:
        pynvml.nvmlInit()
        handles = list(map(_handle, ids))
        oldest = min(handles, key=pynvml.nvmlDeviceGetCudaComputeCapability)
        # Only the second version tells what processes use from what the driver reserves.
        memories = [pynvml.nvmlDeviceGetMemoryInfo(each, version=pynvml.nvmlMemory_v2) for each in handles]
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        return Hardware(
            gpu_ids=ids,
            gpu_bytes=min(memory.free + memory.used if when_idle else memory.free for memory in memories),
            host_bytes=_total_host_bytes() if when_idle else free_host_bytes(),
            gpu_name=pynvml.nvmlDeviceGetName(oldest),
            capability=pynvml.nvmlDeviceGetCudaComputeCapability(oldest),
            driver_cuda=(cuda // 1000, cuda % 1000 // 10),
        )
    except pynvml.NVMLError as error:
        raise BadInput(f"the NVIDIA driver cannot describe GPU {', '.join(ids)}: {error}") from None


def _handle(gpu: str) -> object:
    if gpu.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
    return pynvml.nvmlDeviceGetHandleByUUID(gpu)


def visible_gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    everything = ",".join(str(index) for index in range(pynvml.nvmlDeviceGetCount()))
    return [
        gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",") if gpu not in ("", "-1")
    ]


def interface_of(address: str) -> str | None:
    """Name the network interface that holds this address. Behind a NAT, none does."""
    interfaces = psutil.net_if_addrs()
    return next((name for name, own in interfaces.items() if address in (each.address for each in own)), None)


def _total_host_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def free_host_bytes() -> int:
    """Respects a container's limit, which the kernel's own figure ignores."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # The limit may be "max".
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free
