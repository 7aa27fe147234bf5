"""Critics, refills and offline sources across a cancel and a resume, and LoRA on scalar heads."""

from collections import Counter

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification

from paceline.protocol.errors import BadInput
from tests.services.jobs import offline_job, records, run_job, send, tiny_job, trainer_state

pytestmark = pytest.mark.usefixtures("warm_cluster")


def straight_and_resumed(tmp_path, make_job):
    straight, resumed = make_job(output="straight"), make_job(output="resumed")
    run_job(straight)
    assert run_job(resumed, {2: send("cancel")}).step == 2
    run_job(resumed)
    return tmp_path / "straight", tmp_path / "resumed"


def assert_same_runs(runs, roles, keys):
    for name in ("samples", "evals"):
        assert records(runs[0], name) == records(runs[1], name)
    first, second = ([[step[key] for key in keys] for step in records(run, "metrics")] for run in runs)
    assert first == second
    for role in roles:
        states = (trainer_state(run / "checkpoints/step-000004", role) for run in runs)
        torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_critic_with_lora_is_checkpointed_with_the_policy(tiny, tmp_path):
    def job(output, **critic):
        algorithm = {"name": "ppo", "critic_warmup": 1}
        critic = {"model": str(tiny("qwen3")), "lora": {"rank": 2}, "optimizer": {"lr": 1e-2}} | critic
        return tiny_job(
            tmp_path, tiny(), algorithm=algorithm, critic=critic, deterministic=True, output=output
        )

    runs = straight_and_resumed(tmp_path, job)
    assert_same_runs(runs, ("trainer", "critic"), ("loss", "value_loss", "value_mean", "lr"))
    weights = [
        name for name in trainer_state(runs[0] / "checkpoints/step-000004", "critic") if "weight/" in name
    ]
    assert [name for name in weights if ".lora_" not in name] == ["weight/score.weight"]
    with pytest.raises(BadInput, match=r"another critic\.model or critic\.lora"):
        run_job(job("resumed", lora={"rank": 4}))
    with pytest.raises(BadInput, match="the algorithm ppo, which grpo cannot go on from"):
        run_job(tiny_job(tmp_path, tiny(), output="resumed", steps=6))


@pytest.mark.full
def test_an_offline_job_whose_reference_works_ahead_resumes_bit_for_bit(tiny, tmp_path):
    def job(output):
        return offline_job(tmp_path, tiny(), "kto", steps=4, deterministic=True, output=output)

    assert_same_runs(straight_and_resumed(tmp_path, job), ("trainer",), ("loss", "kl", "grad_norm"))


def test_refills_are_bounded_and_every_row_is_trained_or_recorded_as_filtered(tiny, tmp_path):
    (tmp_path / "sparse.py").write_text(
        "def reward(prompt, completion_ids):\n"
        "    return sum(completion_ids) / 100 if int(prompt[4:-1]) % 4 == 0 else 0\n"
    )
    algorithm = {"name": "dapo", "refill_tries": 2}
    settings = {"reward": "sparse.py:reward", "rollout": {"max_staleness": 1}, "steps": 8}
    job = tiny_job(tmp_path, tiny(), rows=64, algorithm=algorithm, **settings)
    run_job(job, {4: send("cancel")})
    run_job(job)
    steps = records(tmp_path / "run", "metrics")
    groups = [sample for sample in records(tmp_path / "run", "samples") if sample["index"] == 0]
    assert len({group["row"] for group in groups}) == len(groups) == sum(2 + 2 * s["refills"] for s in steps)
    trained = Counter(group["step"] for group in groups if not group["filtered"])
    assert all(group["row"] % 4 == 0 for group in groups if not group["filtered"])
    assert {step["refills"] for step in steps} > {2} and set(trained.values()) == {1, 2}
    for step in steps:
        assert step["refills"] == 2 or trained[step["step"]] == 2
        assert (
            (step["skipped"] == "no_tokens") == (step["no_signal_share"] == 1) == (not trained[step["step"]])
        )
        assert step["staleness"] <= 1


def test_a_reward_model_takes_lora_and_peft_loads_its_adapter(tiny, tmp_path):
    run_job(offline_job(tmp_path, tiny("qwen3"), "reward_model", lora={"rank": 4}))
    first, *_, last = records(tmp_path / "run", "evals")
    assert first["metrics"]["accuracy"] < 0.9 < last["metrics"]["accuracy"]
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    adapted = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "run/adapter", num_labels=1)
    ids = torch.tensor([[1, 20, 21, 22, 2]])
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


def test_dpo_under_lora_is_its_own_reference_and_takes_a_users_loss(tiny, tmp_path):
    (tmp_path / "own.py").write_text(
        "def squared(chosen_logprob, rejected_logprob,\n"
        "            chosen_reference_logprob, rejected_reference_logprob):\n"
        "    usual = chosen_reference_logprob - rejected_reference_logprob\n"
        "    return (chosen_logprob - rejected_logprob - usual - 3) ** 2\n"
    )
    run_job(offline_job(tmp_path, tiny(), {"name": "dpo", "loss": "own.py:squared"}, lora={}))
    first, *_, last = records(tmp_path / "run", "evals")
    assert first["loss"] == pytest.approx(9, abs=1e-3) and last["metrics"]["accuracy"] > 0.9
    assert [log.name for log in (tmp_path / "run/logs").iterdir()] == ["trainer-0.log"]
