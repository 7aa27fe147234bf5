"""Small jobs on one GPU, in bfloat16, with CUDA vLLM."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.memory import random_model
from protocol.job_file import load_job
from services.cluster import ray_cluster
from tests.services.faults import KILL, Blow, messages, survive
from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.services.pictures import data_uri
from tests.tiny import save_model
from tests.tiny_vision import picture

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def run_on_gpu(folder, model, **settings):
    with ray_cluster(num_cpus=4, num_gpus=1):
        status = run_job(
            tiny_job(folder, model, device="cuda", steps=6, algorithm={"kl_coef": 0.02}, **settings)
        )
    assert status.state == "succeeded"
    return records(folder / "run", "metrics")


def test_a_sampler_with_experts_sleeps_and_wakes_with_the_trained_weights(tmp_path, tiny):
    metrics = run_on_gpu(tmp_path, tiny("qwen3_moe"), trainer={"idle_offload": "all"})
    assert max(step["logprob_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]
    assert "fall asleep" in (tmp_path / "run/logs/rollout-0.log").read_text()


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
    assert "the sampler sleeps during training; the optimizer is offloaded" in layout["message"]
    assert all(step["updates"] and step["logprob_gap"] < 0.1 for step in records(tmp_path / "run", "metrics"))


def test_overlapped_sampling_over_nccl(tmp_path, tiny):
    metrics = run_on_gpu(tmp_path, tiny("llama"), rollout={"max_staleness": 1}, sync={"transport": "nccl"})
    assert {step["staleness"] for step in metrics} == {0, 1}
    assert max(step["probe_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]


def test_qwen3_5_samples_from_images_as_its_trainer_scores_them(tmp_path, tiny):
    def row(number):
        """With none, one or two images."""
        images = [data_uri(picture((number, n), 64 + 32 * n, 96)) for n in range(number % 3)]
        return json.dumps({"prompt": f"row {number}:", "images": images}) + "\n"

    (tmp_path / "pictures.jsonl").write_text("".join(map(row, range(12))))
    data = {"train": "pictures.jsonl", "eval": []}
    # Rows come again after the tower has changed, when features left in vLLM's cache would be stale.
    metrics = run_on_gpu(tmp_path, tiny("qwen3_5"), data=data, prompts_per_step=6)
    print("logprob_gap:", [step["logprob_gap"] for step in metrics])
    assert max(step["logprob_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]


def held_out(job):
    """Before and after."""
    with ray_cluster(num_cpus=4, num_gpus=1):
        assert run_job(job).state == "succeeded"
    first, *_, last = records(Path(job.output), "evals")
    return first, last


def circles_counted(model, drawn):
    """Greedy accuracy on the held-out pictures, by transformers alone."""
    processor = AutoProcessor.from_pretrained(model, size={"longest_edge": 512})
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16).cuda()
    rows = records(drawn, "test")

    def turn(row):
        image = {"type": "image", "path": str(drawn / row["images"][0])}
        text = {"type": "text", "text": row["prompt"].removeprefix("<image>")}
        return [{"role": "user", "content": [image, text]}]

    inputs = processor.apply_chat_template(
        list(map(turn, rows)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to("cuda", torch.bfloat16)
    ids = network.generate(**inputs, max_new_tokens=4, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    replies = processor.batch_decode(ids, skip_special_tokens=True)
    right = [reply.strip(" .") == str(row["answer"]) for reply, row in zip(replies, rows, strict=True)]
    return sum(right) / len(right)


def test_smolvlm_learns_to_count_circles(tmp_path):
    example = shutil.copytree(Path(__file__).parents[2] / "examples/shapes", tmp_path / "shapes")
    runpy.run_path(example / "draw.py", run_name="__main__")
    job = load_job(example / "job.yaml", [f"output={tmp_path / 'run'}"])
    before, after = (each["reward_mean"] for each in held_out(job))
    gaps = [step["logprob_gap"] for step in records(tmp_path / "run", "metrics")]
    print(
        f"held out: {before:.3f}, {after:.3f}; gap: mean {sum(gaps) / len(gaps):.4f}, worst {max(gaps):.4f}"
    )
    models = job.model, tmp_path / "run/model"
    base, trained = (circles_counted(model, example / "drawn") for model in models)
    print(f"by transformers: {base:.3f}, {trained:.3f}")
    assert after - before >= 0.15 <= trained - base
    assert sum(gaps) / len(gaps) < 0.05


def test_ppo_learns_with_lora_on_policy_and_critic(tmp_path, tiny):
    settings = {
        "algorithm": {"name": "ppo", "group_size": 8, "critic_warmup": 2, "kl_coef": 0.001},
        "critic": {"lora": {}, "optimizer": {"lr": 3e-3}},
    }
    before, after = held_out(
        tiny_job(tmp_path, tiny(), device="cuda", steps=30, prompts_per_step=4, lora={}, **settings)
    )
    assert before["reward_mean"] < 0.8 < after["reward_mean"]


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


def test_a_job_survives_the_loss_of_a_vllm_replica_linked_over_nccl(tmp_path, tiny):
    settings = {"rollout": {"max_staleness": 1}, "sync": {"transport": "nccl"}, "timeouts": {"call": 120}}
    with ray_cluster(num_cpus=4, num_gpus=1):
        survive(
            tiny_job(tmp_path, tiny("llama"), device="cuda", steps=6, **settings),
            [Blow(2, "sync", KILL, "rollout")],
        )
    assert len(messages(tmp_path / "run", "replica_lost")) == 1
    assert not messages(tmp_path / "run", "recovering")
    assert max(step["probe_gap"] for step in records(tmp_path / "run", "metrics")) < 0.05
