"""Overrides of a model's config, and a reference that is refreshed."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline.protocol.errors import BadInput
from tests.services.faults import KILL, Blow, outcome, survive
from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.tiny import YARN_ROPE

pytestmark = pytest.mark.usefixtures("warm_cluster")
YARN = {"rope_scaling": YARN_ROPE}


def folder(tmp_path, name):
    (tmp_path / name).mkdir()
    return tmp_path / name


@pytest.mark.full
def test_overrides_give_the_run_of_a_model_that_has_them_in_its_config(tmp_path, tiny):
    """Both models have the same weights. Other tests hold the second against transformers."""
    settings = {"algorithm": {"kl_coef": 0.1, "reference_every": 2}, "steps": 3, "deterministic": True}
    settings["data"] = {"shuffle": False}
    overridden, native = folder(tmp_path, "overridden"), folder(tmp_path, "native")
    run_job(tiny_job(overridden, tiny("qwen3-tied"), model_overrides=YARN, **settings))
    run_job(tiny_job(native, tiny("qwen3-scaled"), **settings))
    assert outcome(overridden / "run") == outcome(native / "run")
    ids = torch.arange(5, 60)[None]
    exported, expected = (
        AutoModelForCausalLM.from_pretrained(each / "run/model")(ids).logits for each in (overridden, native)
    )
    assert torch.equal(exported, expected)

    assert [each["row"] for each in records(native / "run", "samples")[::4]] == list(range(6))
    first, second, third = (abs(step["kl"]) for step in records(native / "run", "metrics"))
    assert max(first, third) < 1e-8 < 1e-4 < second
    for changed, message in (
        ({}, "other model_overrides"),
        ({"model_overrides": YARN, "data": {}}, "shuffle"),
    ):
        with pytest.raises(BadInput, match=message):
            run_job(tiny_job(overridden, tiny("qwen3-tied"), **settings | {"steps": 4} | changed))


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.vllm_cpu
def test_vllm_takes_the_overrides_and_further_arguments(tmp_path, tiny):
    vllm = {"max_num_batched_tokens": 16, "max_num_seqs": 3, "enable_prefix_caching": False}
    run_job(tiny_job(tmp_path, tiny("qwen3-tied"), model_overrides=YARN, steps=2, rollout={"vllm": vllm}))
    assert all(step["logprob_gap"] < 1e-4 for step in records(tmp_path / "run", "metrics"))
    assert "enable_prefix_caching=False" in (tmp_path / "run/logs/rollout-0.log").read_text()


SHARDED = {"trainer": {"parallel": {"fsdp": 2}}, "reference": {"parallel": {"pipeline": 2}}}


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "victim"),
    [({}, "reference"), ({"lora": {"rank": 4}}, "trainer"), (SHARDED, "trainer")],
)
def test_a_refreshed_reference_outlasts_a_resume_and_a_lost_actor(tmp_path, tiny, settings, victim):
    def job(place, steps):
        algorithm, checkpoint = {"name": "dpo", "reference_every": 4}, {"every": 5, "keep": 1}
        return offline_job(
            place, tiny(), algorithm, steps=steps, checkpoint=checkpoint, deterministic=True, **settings
        )

    whole, broken = folder(tmp_path, "whole"), folder(tmp_path, "broken")
    run_job(job(whole, 10))
    # DPO's loss is ln 2 where the reference is the policy.
    steps = records(whole / "run", "metrics")
    assert [each["step"] for each in steps if abs(each["loss"] - math.log(2)) < 1e-5] == [1, 5, 9]

    run_job(job(broken, 5))
    assert survive(job(broken, 10), [Blow(5, "training", KILL, victim)])[victim] > 1
    found, expected = outcome(broken / "run"), outcome(whole / "run")
    assert (found["weights"], found["evals"][-1]) == (expected["weights"], expected["evals"][-1])
    assert not (broken / "run" / ".reference").exists()
