"""Running a job on a cluster of its own, with one GPU."""

from pathlib import Path

from paceline.services.cluster.connection import ray_cluster
from tests.services.faults import messages
from tests.services.jobs import records, run_job, tiny_job


def run_on_gpu(folder, model, **settings):
    job = tiny_job(folder, model, device="cuda", steps=6, algorithm={"kl_coef": 0.02}, **settings)
    return records(_succeeded(job), "metrics")


def assert_decoded_in_bursts(folder):
    """A job whose bursts fail their start-up check would still succeed."""
    assert messages(folder / "run", "decoding") == ["vLLM decodes in bursts"]


def held_out(job):
    """Before and after."""
    first, *_, last = records(_succeeded(job), "evals")
    return first, last


def _succeeded(job):
    with ray_cluster(num_cpus=4, num_gpus=1):
        assert run_job(job).state == "succeeded"
    return Path(job.output)
