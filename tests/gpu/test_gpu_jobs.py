"""Small jobs on one GPU, in bfloat16, with CUDA vLLM."""

import pytest
import torch

from benchmarks.memory import random_model
from paceline.protocol.config.job_file import load_job
from paceline.services.cluster.connection import ray_cluster
from tests.gpu.jobs import assert_decoded_in_bursts, held_out, run_on_gpu
from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.services.tool_user import lookup_job, save_tool_user
from tests.services.whole_jobs.test_agents import EXAMPLE
from tests.tiny import save_flipping, save_model

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def test_a_sampler_with_experts_sleeps_and_wakes_with_the_trained_weights(tmp_path, tiny):
    metrics = run_on_gpu(tmp_path, tiny("qwen3_moe"), trainer={"idle_offload": "all"})
    assert max(step["logprob_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]
    assert "fall asleep" in (tmp_path / "run/logs/rollout-0.log").read_text()


@pytest.mark.parametrize("vllm", [{}, {"async_scheduling": True}], ids=["bursts", "ordinary"])
def test_replay_brings_a_flipping_routers_gap_down_to_a_dense_models(tmp_path, tiny, vllm):
    def gap(name, model, **rollout):
        (folder := tmp_path / name).mkdir()
        metrics = run_on_gpu(folder, model, rollout={"max_new_tokens": 32, "vllm": vllm} | rollout)
        (decoding,) = (event for event in records(folder / "run", "events") if event["kind"] == "decoding")
        assert ("in bursts" in decoding["message"]) == (not vllm)
        return metrics[0]["logprob_gap"]  # Training moves the routers apart.

    flipping = save_flipping(tmp_path / "model")
    replayed, dense = gap("replayed", flipping), gap("dense", tiny("qwen3"))
    assert replayed < 1.5 * dense < gap("own", flipping, routing_replay=False) / 2


def test_on_a_card_that_is_really_full_roles_take_turns_by_themselves(tmp_path):
    """It needs the card to itself."""
    model = random_model("0.6B")
    torch.cuda.empty_cache()
    _ballast = torch.empty(torch.cuda.mem_get_info()[0] - 18 * 2**30, dtype=torch.uint8, device="cuda")
    (tmp_path / "parity.py").write_text("def parity(completion_ids):\n    return sum(completion_ids) % 2\n")
    settings = {"rollout": {"max_new_tokens": 256}, "prompts_per_step": 32, "optimizer": {"lr": 1e-6}}
    job = tiny_job(tmp_path, model, rows=64, device="cuda", steps=2, reward="parity.py:parity", **settings)
    with ray_cluster(num_cpus=4, num_gpus=1):
        assert run_job(job).state == "succeeded"
    (layout,) = (event for event in records(tmp_path / "run", "events") if event["kind"] == "layout")
    assert "the rollout engine sleeps during training; the optimizer is offloaded" in layout["message"]
    assert all(step["updates"] and step["logprob_gap"] < 0.1 for step in records(tmp_path / "run", "metrics"))


def test_overlapped_sampling_over_nccl(tmp_path, tiny):
    metrics = run_on_gpu(tmp_path, tiny("llama"), rollout={"max_staleness": 1}, sync={"transport": "nccl"})
    assert {step["staleness"] for step in metrics} == {0, 1}
    assert max(step["probe_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]
    assert_decoded_in_bursts(tmp_path)


def test_ppo_learns_with_lora_on_policy_and_critic(tmp_path, tiny):
    settings = {
        "algorithm": {"name": "ppo", "group_size": 8, "critic_warmup": 2, "kl_coef": 0.001},
        "critic": {"lora": {}, "optimizer": {"lr": 3e-3}},
    }
    before, after = held_out(
        tiny_job(tmp_path, tiny(), device="cuda", steps=30, prompts_per_step=4, lora={}, **settings)
    )
    assert before["reward_mean"] < 0.8 < after["reward_mean"]
    assert_decoded_in_bursts(tmp_path)


def test_a_student_learns_from_its_own_samples(tmp_path, tiny):
    teacher = save_model(tmp_path / "teacher", "qwen3", seed=1, hidden_size=128, vocab_size=128)
    algorithm = {"name": "distill", "teacher": str(teacher), "source": "student"}
    job = offline_job(tmp_path, tiny(), algorithm, device="cuda", rollout={"max_new_tokens": 6})
    before, after = held_out(job)
    assert after["loss"] < 0.6 * before["loss"]


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
def test_pairs_are_learnt(tmp_path, tiny, name):
    before, after = held_out(offline_job(tmp_path, tiny(), name, device="cuda"))
    assert before["metrics"]["accuracy"] < 0.9 < after["metrics"]["accuracy"]


def test_a_model_learns_to_use_its_tool(tmp_path):
    job = lookup_job(tmp_path, save_tool_user(tmp_path / "model"), device="cuda", steps=20)
    before, after = held_out(job)
    assert before["reward_mean"] < 0.4 < 0.8 < after["reward_mean"]
    assert max(step["logprob_gap"] for step in records(tmp_path / "run", "metrics")) < 0.05
    assert_decoded_in_bursts(tmp_path)


def test_a_reward_model_trains_a_policy(tmp_path, tiny):
    held_out(offline_job(tmp_path, tiny(), "reward_model", device="cuda", output="judge"))
    reward = [{"name": "judge/model"}, {"name": "rewards.py:letters", "weight": 0}]
    settings = {"reward": reward, "algorithm": {"group_size": 8}, "steps": 25, "prompts_per_step": 4}
    held_out(tiny_job(tmp_path, tiny(), device="cuda", **settings))
    letters = [step["rewards"]["letters"] for step in records(tmp_path / "run", "metrics")]
    assert letters[0] < 0.4 < 0.6 < letters[-1]


def test_smollm2_learns_to_keep_notes_through_the_example_agent(tmp_path):
    before, after = held_out(load_job(EXAMPLE, [f"output={tmp_path}", "device=cuda", "rollout.engine=vllm"]))
    assert before["rewards"]["agent/recalled"] < 0.5 < 0.8 < after["rewards"]["agent/recalled"]
