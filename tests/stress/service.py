"""How fast a real `paceline serve` answers with 1,000 stored jobs, one of which has 100,000 steps."""

import random
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_setting, print_table
from paceline.protocol.records import StepMetrics
from paceline.services.run.files import append_records
from tests.services.api.servers import TOKEN, UNCHECKED_JOB, serving
from tests.services.records import metrics

JOBS, STEPS, REQUESTS = 1000, 100_000, 1000


def long_run():
    draw = random.Random(0)
    numbers = [name for name, field in StepMetrics.model_fields.items() if "float" in str(field.annotation)]
    for step in range(1, STEPS + 1):
        phases = {name: draw.random() for name in ("sample", "score", "train", "sync", "eval")}
        yield metrics(
            step, **{name: draw.random() for name in numbers} | {"phase_seconds": phases, "rewards": {}}
        )


def milliseconds(server, path):
    started = time.perf_counter()
    server.client.get(path).raise_for_status()
    return 1000 * (time.perf_counter() - started)


def row(name, times):
    return name, len(times), *(f"{figure:,.1f}" for figure in np.percentile(times, (50, 99)))


def main():
    print_setting("fastapi", "ray")
    with tempfile.TemporaryDirectory() as home, serving(Path(home), TOKEN, ["--max-jobs", "0"]) as server:
        ids = [server.submit(UNCHECKED_JOB) for _ in range(JOBS)]
        for job_id in ids:
            server.command(job_id, "cancel")
        append_records(server.state / ids[0] / "metrics.jsonl", long_run())
        long, draw = f"/v1/jobs/{ids[0]}", random.Random(0)

        first, beside = [], []
        reader = threading.Thread(target=lambda: first.append(milliseconds(server, f"{long}/charts")))
        reader.start()
        while reader.is_alive():
            beside.append(milliseconds(server, long))
        paths = {
            "Status of any job": lambda: f"/v1/jobs/{draw.choice(ids)}",
            "Status of the long one": lambda: long,
            "A page of 100 jobs": lambda: "/v1/jobs",
            "100 of its steps, from anywhere": lambda: (
                f"{long}/metrics?limit=100&after={draw.randrange(STEPS)}"
            ),
            "Its charts, after the first time": lambda: f"{long}/charts",
        }
        rows = [
            row(name, [milliseconds(server, path()) for _ in range(REQUESTS)]) for name, path in paths.items()
        ]
    rows += [row("Its charts, the first time", first), row("Its status meanwhile", beside)]
    print_table(("Request", "Times", "Median, ms", "99th percentile"), rows)


if __name__ == "__main__":
    main()
