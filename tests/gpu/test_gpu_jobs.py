"""Tiny jobs on one GPU, in bfloat16, with CUDA vLLM."""

from dataclasses import replace

import pytest

from services.cluster import ray_cluster
from services.controller import job as job_module
from services.controller.memory import plan_memory
from tests.services.jobs import records, run_job, tiny_job

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def run_on_gpu(folder, model, **settings):
    with ray_cluster(num_cpus=4, num_gpus=1):
        status = run_job(
            tiny_job(folder, model, device="cuda", steps=6, algorithm={"kl_coef": 0.02}, **settings)
        )
    assert status.state == "succeeded"
    return records(folder / "run", "metrics")


def test_a_sampler_that_sleeps_wakes_with_the_trained_weights(tmp_path, tiny, monkeypatch):
    def as_on_a_small_card(*arguments):
        return replace(plan_memory(*arguments), sleep=True, offload=True)

    monkeypatch.setattr(job_module, "plan_memory", as_on_a_small_card)
    metrics = run_on_gpu(tmp_path, tiny("qwen3-tied"))
    assert max(step["logprob_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]
    assert "fall asleep" in (tmp_path / "run/logs/rollout-0.log").read_text()


def test_overlapped_sampling_over_nccl(tmp_path, tiny):
    metrics = run_on_gpu(tmp_path, tiny("llama"), rollout={"max_staleness": 1}, sync={"transport": "nccl"})
    assert {step["staleness"] for step in metrics} == {0, 1}
    assert max(step["probe_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]
