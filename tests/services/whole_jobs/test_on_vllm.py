"""One job with every role: two trainer ranks, a reference, and real vLLM."""

import os
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file

from paceline.services.controller.groups.actor_options import vllm_environment
from tests.services.jobs import inbox, live_actors, records, run_job, tiny_job, trainer_state

pytestmark = [pytest.mark.usefixtures("warm_cluster"), pytest.mark.vllm, pytest.mark.vllm_cpu]


@pytest.fixture(scope="module")
def seen():
    """What the cluster held while the job ran."""
    return {}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny, seen):
    folder = tmp_path_factory.mktemp("vllm")
    job = tiny_job(
        folder,
        tiny("qwen3-tied"),
        algorithm={"kl_coef": 0.02},
        rollout={"engine": "vllm", "temperature": 0.8},
        trainer={"parallel": {"fsdp": 2}, "profile_step": 2},
        sync={"transport": "gloo", "bucket_mib": 0.05},
        checkpoint={"every": 1, "keep": 2},
    )

    def look(job_id):
        seen["actors"] = Counter(actor["ActorClassName"] for actor in live_actors())
        seen["status"] = ray.get(inbox(job_id).status.remote())

    assert run_job(job, {2: look}).state == "succeeded"
    return folder / "run"


def test_each_role_has_its_own_actors_and_the_inbox_serves_the_status(run, seen):
    roles = {"TrainerActor": 2, "ReferenceActor": 1, "RolloutActor": 1, "RewardActor": 1, "InboxActor": 1}
    assert seen["actors"] == roles
    status = seen["status"]
    assert (status.state, status.step, status.steps) == ("running", 1, 4)


def test_its_logprobs_follow_the_trainers_and_leave_the_base_models(run):
    metrics = records(run, "metrics")
    assert [step["step"] for step in metrics] == [1, 2, 3, 4]
    assert max(max(step["logprob_gap"], step["probe_gap"]) for step in metrics) < 1e-4
    assert metrics[0]["kl"] < 1e-8  # The reference is the base model, at the same temperature.
    assert min(step["kl"] for step in metrics[1:]) > 1e-2


def test_the_run_folder_holds_every_step_and_the_newest_checkpoints(run):
    assert Counter(sample["step"] for sample in records(run, "samples")) == {1: 8, 2: 8, 3: 8, 4: 8}
    assert [evaluation["step"] for evaluation in records(run, "evals")] == [0, 4]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
    assert len(list((run / "traces" / "step-2").iterdir())) == 2
    for step in records(run, "metrics"):
        assert min(step["grad_norm"], step["tokens_per_second"], step["peak_memory_gib"]) > 0
        assert set(step["phase_seconds"]) == {"sample", "score", "train", "sync", "eval"}


def test_the_export_holds_the_trained_weights(run, tiny):
    exported, state = (
        load_file(run / "model/model.safetensors"),
        trainer_state(run / "checkpoints/step-000004"),
    )
    for name, base in load_file(tiny("qwen3-tied") / "model.safetensors").items():
        assert torch.equal(exported[name], state[f"weight/{name}"])
        assert not torch.equal(exported[name], base)
    assert "Held-out reward at step 4" in (run / "model/README.md").read_text()


LOAD = """
import sys, torch, transformers
model, problems = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(problems.values()), problems
assert model.lm_head.weight is model.model.embed_tokens.weight
assert transformers.AutoTokenizer.from_pretrained(sys.argv[1]).chat_template

import vllm
ids = list(range(10, 30))
engine = vllm.LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=64,
                  kv_cache_memory_bytes=2**26, gpu_memory_utilization=0.01)
(output,) = engine.generate({"prompt_token_ids": ids}, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
served = [scores[token].logprob for token, scores in zip(ids[1:], output.prompt_logprobs[1:])]
logits = model(torch.tensor([ids])).logits[0]
torch.testing.assert_close(torch.tensor(served), logits.log_softmax(1)[range(19), ids[1:]], atol=1e-4, rtol=0)
"""


def test_a_new_process_loads_the_export_in_transformers_and_vllm_alike(run):
    environment = os.environ | vllm_environment("cpu", "float32")
    subprocess.run([sys.executable, "-c", LOAD, run / "model"], env=environment, check=True)


def test_nothing_of_the_job_is_left(run):
    assert not live_actors()
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
    children = set(psutil.Process().children(recursive=True))
    assert not children & {each for each in psutil.process_iter(["name"]) if "VLLM" in each.info["name"]}
