"""Every algorithm teaches a tiny model through the real controller. Step 0 is the untrained control."""

import json
import random
import string

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.services.faults import KILL, Blow, survive
from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.tiny import save_model

pytestmark = pytest.mark.usefixtures("warm_cluster")
ONLINE = {
    "grpo": {"sampler_correction": "token"},
    "dr_grpo": {"kl_coef": 0.01, "kl_estimator": "k2"},
    "dapo": {"overlong_penalty": 0.05},
    "gspo": {},
    "cispo": {"clip_high": 0.2, "sampler_correction": "sequence"},
    "rloo": {"kl_coef": 0.002},
    "reinforce_pp": {"group_baseline": True},
    "ppo": {"critic_warmup": 2, "epochs": 2, "dual_clip": 3},
}


def some_in_full(names, *later):
    """Those differ from another here only in their loss, which has tests of its own."""
    return [pytest.param(name, marks=[pytest.mark.full] * (name in later)) for name in names]


def first_and_last(run, figure):
    first, *_, last = records(run, "evals")
    return [record[figure] if figure in record else record["metrics"][figure] for record in (first, last)]


def roles(run):
    return {log.name.partition("-")[0] for log in (run / "logs").iterdir()}


@pytest.mark.parametrize("name", some_in_full(ONLINE, "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp"))
def test_a_policy_gradient_raises_the_held_out_reward(tiny, tmp_path, name):
    settings = {"critic": {"optimizer": {"lr": 3e-3}}} if name == "ppo" else {}
    algorithm = {"name": name, "group_size": 8} | ONLINE[name]
    run_job(tiny_job(tmp_path, tiny(), algorithm=algorithm, steps=20, prompts_per_step=4, **settings))
    run = tmp_path / "run"
    before, after = first_and_last(run, "reward_mean")
    assert before < 0.8 < after
    steps = records(run, "metrics")
    assert max(step["logprob_gap"] or 0 for step in steps) < 1e-3
    assert any(step["clip_fraction"] for step in steps) == (name in ("dapo", "gspo", "cispo", "ppo"))
    if name in ("dapo", "gspo", "cispo"):
        assert steps[0]["updates"] == 4
    if name == "ppo":
        assert [step["skipped"] for step in steps[:3]] == ["critic_warmup", "critic_warmup", None]
        assert steps[-1]["value_loss"] < steps[0]["value_loss"] / 5
        assert steps[0]["value_mean"] < 0.5 < steps[-1]["value_mean"]


@pytest.mark.parametrize("name", some_in_full(["dpo", "simpo", "cpo", "orpo", "kto"], "cpo", "orpo"))
def test_a_preference_loss_learns_to_rank_held_out_answers(tiny, tmp_path, name):
    run_job(offline_job(tmp_path, tiny(), name))
    run = tmp_path / "run"
    before, after = first_and_last(run, "accuracy")
    assert before < 0.9 < after
    assert first_and_last(run, "reward_margin")[1] > 0
    assert roles(run) == ({"trainer", "reference"} if name in ("dpo", "kto") else {"trainer"})
    if name == "dpo":
        assert records(run, "metrics")[0]["loss"] == pytest.approx(0.6931, abs=1e-4)


def test_sft_learns_to_copy_from_held_out_prompts(tiny, tmp_path):
    draw = random.Random(0)
    for split, count in (("train", 400), ("test", 32)):
        words = ("".join(draw.choices(string.ascii_lowercase[:8], k=5)) for _ in range(count))
        turns = ([{"role": "user", "content": w}, {"role": "assistant", "content": w[-1]}] for w in words)
        (tmp_path / f"{split}-chats.jsonl").write_text(
            "".join(json.dumps({"messages": t}) + "\n" for t in turns)
        )
    data = {"train": "train-chats.jsonl", "eval": "test-chats.jsonl"}
    run_job(offline_job(tmp_path, tiny(), "sft", data=data, steps=50))
    before, after = first_and_last(tmp_path / "run", "loss")
    # Without reading the prompt, a letter of eight and a line end cost 1.04 a token at best.
    assert before > 3 and after < 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {"source": "dataset", "divergence": "forward_kl", "hard_weight": 0.01},
        {"source": "student", "divergence": "jsd", "top_k": 20, "group_size": 2},
    ],
    ids=["dataset", "student"],
)
def test_a_student_nears_a_wider_teacher_on_held_out_rows(tiny, tmp_path, settings):
    teacher = save_model(tmp_path / "teacher", "qwen3", seed=1, hidden_size=96, vocab_size=128)
    algorithm = {"name": "distill", "teacher": str(teacher)} | settings
    sampling = {"rollout": {"max_new_tokens": 6}} if settings["source"] == "student" else {}
    job, waiting, files = offline_job(tmp_path, tiny(), algorithm, **sampling), [], tmp_path / "run/.teacher"

    def count_files(job_id, step, assault):
        waiting.append(len(list(files.glob("*.safetensors"))))

    blows = [Blow(5, "training", KILL, "reference")]
    assert survive(job, blows, on_step=count_files)["trainer"] == 1
    assert max(waiting) <= 2 * job.prompts_per_step  # the next batch, and what the lost teacher had written
    assert not files.exists()
    before, after = first_and_last(tmp_path / "run", "divergence")
    assert after < 0.6 * before
    assert "reward" not in roles(tmp_path / "run")


def test_a_reward_model_learns_and_its_export_trains_a_policy(tiny, tmp_path):
    run_job(offline_job(tmp_path, tiny(), "reward_model", output="judge"))
    before, after = first_and_last(tmp_path / "judge", "accuracy")
    assert before < 0.9 < after

    reward = [{"name": "judge/model", "weight": 2}, {"name": "rewards.py:letters", "weight": 0}]
    run_job(
        tiny_job(tmp_path, tiny(), reward=reward, algorithm={"group_size": 8}, steps=25, prompts_per_step=4)
    )
    letters = [step["rewards"]["letters"] for step in records(tmp_path / "run", "metrics")]
    assert letters[0] < 0.4 and letters[-1] > 0.6

    judge, loading = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "judge/model", output_loading_info=True
    )
    assert not any(loading.values())
    samples, tokenizer = (
        records(tmp_path / "run", "samples")[:32],
        AutoTokenizer.from_pretrained(judge.name_or_path),
    )
    texts = [sample["prompt"] + sample["completion"] + tokenizer.eos_token for sample in samples]
    with torch.no_grad():
        expected = 2 * judge(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
    assert [sample["reward"] for sample in samples] == pytest.approx(expected.tolist(), abs=1e-3)


def test_under_top_p_the_trainer_and_the_reference_score_what_was_sampled(tiny, tmp_path):
    settings = {"rollout": {"top_p": 0.9}, "algorithm": {"kl_coef": 0.01}, "eval": {"samples": 2}, "steps": 3}
    run_job(tiny_job(tmp_path, tiny(), **settings))
    steps = records(tmp_path / "run", "metrics")
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert abs(steps[0]["kl"]) < 1e-6 < steps[-1]["kl"]
