"""Timing contenders, and printing the tables."""

import gc
import importlib.metadata
import multiprocessing
import os
import pkgutil
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from statistics import fmean, median
from typing import NamedTuple

import psutil
import torch

from benchmarks.workloads import DEVICE, SCRATCH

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


def means(steps, warm_up=1):
    """The first steps are a warm-up, unless there are no others."""
    timed = steps[warm_up:] or steps
    return {key: fmean(step[key] for step in timed) for key, value in timed[0].items() if value is not None}


class PeakMemory:
    """The most memory in use on the GPU or on the host, beyond what was in use before.

    It counts all processes, with their caches, so the machine must be otherwise idle.
    """

    def __init__(self, device=DEVICE):
        self._device = device

    def __enter__(self):
        self._before = self._most = self._in_use()
        self._is_done, self._thread = threading.Event(), threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_done.set()
        self._thread.join()

    @property
    def gib(self):
        return (self._most - self._before) / 2**30

    def _watch(self):
        while not self._is_done.wait(0.1):
            self._most = max(self._most, self._in_use())

    def _in_use(self):
        if self._device == "cuda":
            free, total = torch.cuda.mem_get_info()
            return total - free
        host = psutil.virtual_memory()
        return host.total - host.available


class Contender:
    """A process of its own: whole systems share neither a process nor its GPU memory."""

    def __init__(self, name):
        os.environ.update(LOOPBACK)
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(_print_to, new_log(name)).result()

    def call(self, function, *arguments):
        """`function` is named as `module:name`, so that only the contender imports it."""
        return self._pool.submit(_call, function, *arguments).result()

    def close(self):
        kill_with_descendants(self._pid)
        self._pool.shutdown()


def _print_to(log):
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    return os.getpid()


def _call(function, *arguments):
    return pkgutil.resolve_name(function)(*arguments)


def in_own_process(function, *arguments):
    with closing(Contender(function.partition(":")[0])) as contender:
        return contender.call(function, *arguments)


def new_log(name):
    SCRATCH.mkdir(exist_ok=True)
    log = SCRATCH / f"{name}-{time.strftime('%H%M%S')}.log"
    print(f"running {name}; its log is {log}", file=sys.stderr, flush=True)
    return log


def kill_with_descendants(pid):
    """An orderly exit would save a checkpoint or wait for an engine. This returns once memory is free."""
    processes = []
    with suppress(psutil.NoSuchProcess):
        processes = [root := psutil.Process(pid), *root.children(recursive=True)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.02)


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print(flush=True)


def print_setting(*packages):
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{psutil.cpu_count()} CPU cores"
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages)]
    print(f"{machine}; {', '.join(versions)}\n")
