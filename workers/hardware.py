"""This node's GPUs, asked through NVML: unlike CUDA, it takes no memory on them and starts at once."""

import os

import pynvml

from protocol.errors import BadInput
from protocol.messages import Hardware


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
