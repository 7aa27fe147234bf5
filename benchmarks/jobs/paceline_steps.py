"""Paceline's commands, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import LOOPBACK, SCRATCH, kill_with_descendants, new_log
from paceline.protocol.config.job_file import load_job
from paceline.protocol.records import EvalRecord, SampleRecord, StepMetrics
from paceline.services.run.files import records_after
from paceline.services.run.folder import RunFolder


class Run(NamedTuple):
    steps: list[dict]
    evaluations: dict[int, float]  # the mean reward, by step
    calls: list[list[tuple[int, int]]]  # prompt and sampled tokens, of each episode in the last step


class _Command:
    def __init__(self, *arguments, module="paceline"):
        self._log = new_log(f"paceline-{arguments[0]}")
        with self._log.open("w") as file:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            self.process = subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=file, stderr=file)

    def failure(self):
        return RuntimeError(f"Paceline failed:\n{self._log.read_text()[-6000:]}")


def run_to_its_end(*arguments):
    command = _Command(*arguments)
    if command.process.wait():
        raise command.failure()


def timed(path):
    """Runs the job's steps, and ends it before its last save."""
    job = load_job(path)
    count, ahead = job.steps, max(1, job.rollout.max_staleness)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as parent:
        folder = RunFolder(Path(parent, "run"))
        # With steps to come, the last one that is timed also works ahead, as all others do.
        keys = f"steps={count + ahead}", f"output={folder.path}", "recovery.restarts=0"
        command = _Command("run", path, *keys, module="benchmarks.jobs.unsaved_run")
        try:
            steps = _await_steps(command, folder, count)
        finally:
            kill_with_descendants(command.process.pid)
            command.process.wait()
        evaluations = {each.step: each.reward_mean for each in records_after(folder.evals, EvalRecord, -1)}
        samples = (each for each in records_after(folder.samples, SampleRecord, 0) if each.step == count)
        calls = [[(call.prompt_tokens, call.sampled_tokens) for call in each.calls or ()] for each in samples]
    return Run(steps, evaluations, calls)


def _await_steps(command, folder, count):
    steps = []
    while len(steps) < count:
        time.sleep(0.1)
        has_exited = command.process.poll() is not None
        if folder.metrics.exists():
            steps += map(_figures, records_after(folder.metrics, StepMetrics, len(steps)))
        if has_exited and len(steps) < count:
            raise command.failure()
    return steps[:count]


def _figures(metrics):
    return metrics.phase_seconds | {
        "step": metrics.step_seconds,
        "ended": time.time(),
        "tokens": metrics.tokens_sampled,
        "tokens_computed": metrics.tokens_computed,
        "mfu": metrics.mfu,
        "trainer_gib": metrics.peak_memory_gib,
        "logprob_gap": metrics.logprob_gap,
    }
