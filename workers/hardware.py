"""This node's GPUs, asked through NVML: unlike CUDA, it takes no memory on them and starts at once."""

import os

import pynvml

from protocol.messages import Hardware


def inspect_gpus(ids: list[str]) -> Hardware:
    """`ids` are indices or UUIDs, as in `CUDA_VISIBLE_DEVICES`."""
    pynvml.nvmlInit()
    handles = (
        pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        if gpu.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(gpu)
        for gpu in ids
    )
    return Hardware(
        gpu_ids=ids, gpu_bytes=min(pynvml.nvmlDeviceGetMemoryInfo(handle).free for handle in handles)
    )


def visible_gpus() -> list[str]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    everything = ",".join(str(index) for index in range(pynvml.nvmlDeviceGetCount()))
    return [
        gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",") if gpu not in ("", "-1")
    ]
