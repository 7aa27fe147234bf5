"""A job that sleeps, offloads, and is cancelled and run again, beside one that simply runs through."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from paceline.services.controller import job as job_module
from paceline.services.plan.memory.budget import plan_memory
from tests.services.jobs import records, run_job, send, tiny_job, trainer_state
from tests.warm_python import warm_python, warm_ray

SETTINGS = {
    "algorithm": {"kl_coef": 0.02},
    "optimizer": {"schedule": "cosine", "warmup_steps": 1},
    "deterministic": True,
    "rows": 5,  # so that the resume falls inside an epoch, and a later step reaches into the next
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny, warm_executable):
    folders = [tmp_path_factory.mktemp(name) for name in ("straight", "resumed")]
    straight, resumed = (tiny_job(folder, tiny(), **SETTINGS) for folder in folders)

    offloads_weights = iter([False, True])  # Only without that do the trainer and the engine start together.

    def taking_turns_if_resumed(plan, *arguments):
        memory = plan_memory(plan, *arguments)
        if plan.job != resumed:
            return memory
        return replace(memory, sleep=True, offload=True, offload_weights=next(offloads_weights))

    with pytest.MonkeyPatch.context() as patch, warm_python() as of_another_hash_seed:
        patch.setattr(job_module, "plan_memory", taking_turns_if_resumed)
        # Two jobs that start at once must not collide.
        with warm_ray(warm_executable), ThreadPoolExecutor() as threads:
            first = threads.submit(run_job, straight)
            stopped = run_job(resumed, {2: send("cancel")})
            assert (first.result().state, stopped.state, stopped.step) == ("succeeded", "cancelled", 2)
        with warm_ray(of_another_hash_seed):
            assert run_job(resumed).state == "succeeded"
    return [folder / "run" for folder in folders]


def test_four_steps_equal_two_and_two(runs):
    straight, resumed = runs
    for name in ("samples", "evals"):
        assert records(resumed, name) == records(straight, name)
    for key in ("step", "lr", "loss", "grad_norm", "kl"):
        assert [m[key] for m in records(resumed, "metrics")] == [m[key] for m in records(straight, "metrics")]
    states = (trainer_state(run / "checkpoints/step-000004") for run in runs)
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_the_sampler_resumes_from_the_checkpoint_and_the_reference_from_the_base(runs):
    third = records(runs[1], "metrics")[2]
    assert third["logprob_gap"] < 1e-4 < 1e-2 < third["kl"]


@pytest.mark.usefixtures("warm_cluster")
def test_a_finished_job_is_left_as_it_is(runs, tiny):
    before = records(runs[0], "metrics")
    assert run_job(tiny_job(runs[0].parent, tiny(), **SETTINGS)).state == "succeeded"
    assert records(runs[0], "metrics") == before
