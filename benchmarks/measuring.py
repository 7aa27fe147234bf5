"""Timing contenders, and printing the tables."""

import gc
import importlib.metadata
import json
import os
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

import psutil
import torch

from benchmarks.workloads import SCRATCH

RESULT = "RESULT "
LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Cost(NamedTuple):
    seconds: float
    peak_gib: float
    extra_gib: float  # beyond what was held before


def measure(work, repeats):
    """The median of `repeats` runs after a warm-up."""
    on_gpu = torch.cuda.is_available()
    work()
    gc.collect()
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, times = torch.cuda.memory_allocated(), []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated()
    return Cost(median(times), peak / 2**30, (peak - before) / 2**30)


def in_own_process(module, *arguments):
    """What `python -m module` hands to `report`. Whole systems do not share a process, or its GPU memory."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    log = SCRATCH / f"{module}-{time.strftime('%H%M%S')}.log"
    print(f"running {module}; its log is {log}", file=sys.stderr, flush=True)
    with log.open("w") as file:
        subprocess.run(command, env=os.environ | LOOPBACK, stdout=file, stderr=subprocess.STDOUT, check=False)
    output = log.read_text()
    results = [line.partition(RESULT)[2] for line in output.splitlines() if RESULT in line]
    if not results:
        raise RuntimeError(f"{module} failed:\n{output[-6000:]}")
    return json.loads(results[-1])


def report(result):
    print(f"\n{RESULT}{json.dumps(result)}", flush=True)


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)


def print_setting(*packages):
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{psutil.cpu_count()} CPU cores"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages)]
    print(f"{machine}; {', '.join(versions)}\n")
