"""A job's steps, without its last save: `python -m benchmarks.paceline_steps JOB [KEY=VALUE ...]`."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.measuring import report
from paceline.protocol.config.job_file import load_job
from paceline.services.controller.job import run_plan
from paceline.services.plan.plan import make_plan
from paceline.services.run.logger import Observer


class Clock(Observer):
    def __init__(self, steps):
        self.steps, self.evaluations, self._wanted = [], {}, steps
        self._calls = {}

    def on_event(self, event):
        print(event.message)

    def on_eval(self, record):
        self.evaluations[record.step] = record.reward_mean

    def on_samples(self, samples):
        if samples[0].calls is not None:
            lengths = [[(call.prompt_tokens, call.sampled_tokens) for call in each.calls] for each in samples]
            self._calls = {"calls": lengths}

    def on_metrics(self, metrics):
        self.steps.append(
            metrics.phase_seconds
            | {
                "step": metrics.step_seconds,
                "tokens": metrics.tokens_sampled,
                "trainer": metrics.trainer_seconds,
            }
            | {"mfu": metrics.mfu, "peak": metrics.peak_memory_gib, "gap": metrics.logprob_gap}
            | self._calls
        )
        if len(self.steps) == self._wanted:
            raise KeyboardInterrupt


def timed(path, *settings):
    with tempfile.TemporaryDirectory() as output, suppress(KeyboardInterrupt):
        job = load_job(Path(path), [*settings, f"output={output}"])
        clock = Clock(job.steps)
        run_plan(make_plan(job), clock)
    return clock


if __name__ == "__main__":
    report(timed(*sys.argv[1:]).steps)
