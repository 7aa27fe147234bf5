"""This node's GPUs are read through NVML. Unlike CUDA, it takes no memory on them and starts at once."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Hardware


def inspect_gpus(ids: list[str]) -> Hardware:
    """`ids` are indices or UUIDs, as in `CUDA_VISIBLE_DEVICES`."""
    try:
        pynvml.nvmlInit()
        return Hardware(gpu_ids=ids, gpu_bytes=min(map(_free_bytes, ids)))
    except pynvml.NVMLError as error:
        raise BadInput(f"cannot read the free memory of GPU {', '.join(ids)}: {error}") from None


def _free_bytes(gpu: str) -> int:
    handle = (
        pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        if gpu.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(gpu)
    )
    return pynvml.nvmlDeviceGetMemoryInfo(handle).free


def visible_gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    everything = ",".join(str(index) for index in range(pynvml.nvmlDeviceGetCount()))
    return [
        gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",") if gpu not in ("", "-1")
    ]


def free_host_bytes() -> int:
    """Respects a container's limit, which the kernel's own figure ignores."""
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError, KeyError):  # The limit may be "max".
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free
