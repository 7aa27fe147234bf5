"""Each kind of work, done by Paceline and then by its peer."""

import os
import shutil
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from benchmarks.jobs import paceline_steps
from benchmarks.jobs.cases import PRETRAINED
from benchmarks.jobs.job_files import ROWS, warm_up_steps, write_job
from benchmarks.jobs.paceline_steps import run_to_its_end
from benchmarks.jobs.trl_settings import trl_settings, with_less_memory
from benchmarks.measuring import Contender, PeakMemory, in_own_process, means
from benchmarks.workloads import DEVICE, GROUP_SIZE
from paceline.protocol.config.job_file import load_job
from paceline.services.controller.groups.actor_options import vllm_environment
from paceline.workers.runtime.flushing import flush_folder

_CHECK_SECONDS = 3
# Paceline sets the same for its engines: freed memory is kept, and spares the page faults of the next step.
_ALLOCATOR = {
    "cpu": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)},
    "cuda": {},
}


class Side(NamedTuple):
    name: str
    seconds: float
    peak_gib: float | None = None
    tokens: float | None = None  # sampled in a step
    start_seconds: float | None = None  # from the command's start to the end of the first step
    details: str = ""


class Sides:
    """Offline jobs of random models on TRL share one process, which saves its imports."""

    def __init__(self, trl_changes):
        self._trl_changes, self._trl, self._baselines = trl_changes, None, {}

    def close(self):
        if self._trl:
            self._trl.close()
        self._trl = None

    def of(self, case):
        """An idle TRL would hold GPU memory that the largest online jobs need."""
        if not _shares_process(case):
            self.close()
        return getattr(self, case.work)(case)

    def step(self, case):
        path = write_job(case)
        yield _on_paceline("Paceline", path)
        if case.baseline is None:
            yield self._on_trl(case, load_job(path))
            return
        if case.baseline not in self._baselines:
            self._baselines[case.baseline] = _on_paceline("Baseline", write_job(case.baseline))
        yield self._baselines[case.baseline]

    def start(self, case):
        """Each side first runs once to warm its caches."""
        path = write_job(case.with_keys("steps=1"))
        for run in (partial(_on_paceline, "Paceline", path), partial(self._on_trl, case, load_job(path))):
            cold, warm = run(), run()
            yield Side(
                warm.name, warm.start_seconds, warm.peak_gib, details=f"{cold.start_seconds:.1f} s at first"
            )

    def eval(self, case):
        """Each side first runs once to warm its caches."""
        path = write_job(case)
        yield _warm("Paceline", partial(run_to_its_end, "eval", path, "--samples", GROUP_SIZE))
        arguments = load_job(path).model, path.with_name(ROWS), case.longest, case.workload.cap
        forking = {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "1",  # This and the next are vLLM's defaults.
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # A spawned engine would import it a second time.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Else looking for a GPU would bar the fork from it.
        }
        with patch.dict(os.environ, vllm_environment(DEVICE, "bfloat16") | forking):
            stock = _warm("vLLM", partial(in_own_process, "benchmarks.jobs.stock_vllm:evaluate", *arguments))
        yield stock

    def export(self, case):
        """Both sides read from the disk, and wait until it has their files.

        Each parameter takes 4 bytes of memory, and 8 of the disk.
        """
        path = write_job(case.with_keys("steps=1"))
        run, exported, copied = (path.with_name(name) for name in ("run", "exported", "copied"))

        def copy():
            flush_folder(shutil.copytree(exported, copied))

        try:
            in_own_process("benchmarks.jobs.untrained_run:write_run", path, run)
            run_to_its_end("check", path)  # Writing the run may have pushed the libraries out of memory.
            _evict(run)
            yield _whole("Paceline", partial(run_to_its_end, "export", run, "--out", exported), "cpu")
            shutil.rmtree(run)
            _evict(exported)
            yield _whole("Copying", copy, "cpu")
        finally:
            shutil.rmtree(path.parent)

    def check(self, case):
        check = partial(run_to_its_end, "check", write_job(case))
        runs = sorted(_whole("Paceline", check, "cpu") for _ in range(3))
        yield runs[1]
        yield Side("The goal", _CHECK_SECONDS)

    def _on_trl(self, case, job):
        settings = trl_settings(job, case.longest) | self._trl_changes
        try:
            return self._try_trl(case, job, settings)
        except torch.OutOfMemoryError:
            return self._try_trl(case, job, with_less_memory(settings))

    def _try_trl(self, case, job, settings):
        started, is_new = time.time(), self._trl is None
        try:
            with PeakMemory() as memory, patch.dict(os.environ, _ALLOCATOR[DEVICE]):
                self._trl = self._trl or Contender("trl")
                steps = self._trl.call(
                    "benchmarks.jobs.trl_steps:timed", job, settings, bool(case.image_side)
                )
        except Exception:
            self.close()
            raise
        if not _shares_process(case):
            self.close()
        side = _of_steps("TRL", steps, memory, started if is_new else None)
        return side._replace(details=f"{side.details}; {settings}")


def _evict(folder):
    """Drops its files from the system's cache."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _shares_process(case):
    """On a CPU, the memory that one job has freed would hide the next one's peak."""
    return not case.is_online and case.model != PRETRAINED


def _on_paceline(name, path):
    started = time.time()
    with PeakMemory() as memory:
        steps = paceline_steps.timed(path).steps
    return _of_steps(name, steps, memory, started, warm_up_steps(load_job(path)))


def _of_steps(name, steps, memory, started, warm_up=1):
    figures = means(steps, warm_up)
    seconds, tokens, _ = figures.pop("step"), figures.pop("tokens", None), figures.pop("ended")
    each = ", ".join(f"{step['step']:.2f}" for step in steps)
    details = f"steps of {each} s; " + ", ".join(f"{key} {value:.3g}" for key, value in figures.items())
    return Side(name, seconds, memory.gib, tokens, started and steps[0]["ended"] - started, details)


def _warm(name, work):
    cold = _whole(name, work)
    return _whole(name, work)._replace(details=f"{cold.seconds:.1f} s at first")


def _whole(name, work, device=DEVICE):
    with PeakMemory(device) as memory:
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    return Side(name, seconds, memory.gib)
