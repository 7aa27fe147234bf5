"""This stands in for `pynvml` on nodes with pretend GPUs. `PRETEND_GPUS` describes them."""

import json
import os
from types import SimpleNamespace

H100 = {"count": 8, "name": "NVIDIA H100", "gib": 79, "used_gib": 0, "capability": [9, 0], "cuda": 13000}


class NVMLError(Exception):
    pass


def _gpus():
    return H100 | json.loads(os.environ.get("PRETEND_GPUS", "{}"))


def _memory(handle, version):
    used = _gpus()["used_gib"] * 2**30
    return SimpleNamespace(free=_gpus()["gib"] * 2**30 - used, used=used)


# The names are NVML's.
globals().update(
    nvmlMemory_v2=2,
    nvmlInit=lambda: None,
    nvmlDeviceGetCount=lambda: _gpus()["count"],
    nvmlDeviceGetHandleByIndex=int,
    nvmlDeviceGetName=lambda handle: _gpus()["name"],
    nvmlDeviceGetCudaComputeCapability=lambda handle: tuple(_gpus()["capability"]),
    nvmlDeviceGetMemoryInfo=_memory,
    nvmlSystemGetCudaDriverVersion_v2=lambda: _gpus()["cuda"],
)
