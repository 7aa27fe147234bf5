"""This node's GPUs, memory and network.

GPUs are read through NVML. Unlike CUDA, it takes no memory on them and starts at once.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
import pynvml

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Hardware

_CGROUP, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Versions 2 and 1 of cgroups have other names for a limit, and for what is used of it.
_LIMIT_FILES = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}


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
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_host_bytes() -> int:
    """Respects the limit of a container or a Slurm job, which the kernel's own figure ignores."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())])


def oom_counter() -> Path:
    """Names the file that counts the kernel's kills for lack of memory, as near to this process as any."""
    files = (group / name for group in _cgroups() for name in ("memory.events", "memory.oom_control"))
    return next(filter(Path.exists, files), Path("/proc/vmstat"))


def oom_kills(counter: Path) -> int:
    with suppress(OSError):  # Only Linux has one.
        return _figures(counter).get("oom_kill", 0)
    return 0


def is_failed_host_allocation(error: BaseException) -> bool:
    """torch has a class of error for a GPU's memory only."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator: can't allocate memory" in str(error)
    )


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yields each limit above this process, with the bytes under it that the kernel cannot reclaim."""
    for group, (limit, used) in product(_cgroups(), _LIMIT_FILES.items()):
        with suppress(OSError, ValueError, KeyError):  # The limit may be "max".
            figures = _figures(group / "memory.stat")
            yield int((group / limit).read_text()), sum(figures[name] for name in used)


def _cgroups() -> list[Path]:
    """Lists this process's memory cgroup and its ancestors. A container may see only the last."""
    if not _MEMBERSHIPS.exists():
        return []
    lines = (line.split(":", 2) for line in _MEMBERSHIPS.read_text().splitlines())
    paths = {name: Path(path.lstrip("/")) for _, names, path in lines for name in names.split(",")}
    controller = "memory" if "memory" in paths else ""  # Version 2 names none.
    own = paths.get(controller, Path())
    return [_CGROUP / controller / path for path in (own, *own.parents)]


def _figures(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}
