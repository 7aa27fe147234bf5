"""The host memory of every process of a tiny job over 1,000 steps, with a checkpoint at every tenth."""

import tempfile
from pathlib import Path

import psutil

from benchmarks.measuring import print_setting, print_table
from paceline.services.cluster.connection import ray_cluster
from tests.services.jobs import live_actors, run_job, tiny_job
from tests.tiny import save_model

MEASURED_AT = (100, 400, 700, 1000)


def resident_mib():
    pids = {"controller": None} | {actor["ActorClassName"]: actor["Pid"] for actor in live_actors()}
    return {name: psutil.Process(pid).memory_info().rss / 2**20 for name, pid in pids.items()}


def main():
    print_setting("ray")
    seen = []
    settings = {"algorithm": {"kl_coef": 0.02}, "optimizer": {"lr": 1e-4}, "checkpoint": {"every": 10}}
    with tempfile.TemporaryDirectory() as scratch, ray_cluster(num_cpus=4, num_gpus=0):
        model = save_model(Path(scratch, "model"), "llama-tied")
        job = tiny_job(Path(scratch), model, steps=MEASURED_AT[-1], **settings)
        run_job(job, dict.fromkeys(MEASURED_AT, lambda _: seen.append(resident_mib())))
    rows = [(name, *(f"{each[name]:,.0f}" for each in seen)) for name in seen[0]]
    print_table(("Resident MiB at step", *MEASURED_AT), rows)


if __name__ == "__main__":
    main()
