"""Agents on OpenAI's SDK train through the real gateway, controller, rollout engine and trainer."""

import json
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput, JobFailed
from paceline.services.cli.main import app
from paceline.services.controller.groups.trainers import PolicyAndCritic
from tests.services.faults import KILL, Blow, messages, survive, survivors
from tests.services.jobs import SAMPLERS, records, run_job, tiny_job, trainer_state
from tests.services.tool_user import lookup_job
from tests.tiny import make_model
from tests.workers import reference

AGENTS = Path(__file__).with_name("agents.py")
EXAMPLE = Path(__file__).parents[3] / "examples/notes/job.yaml"
PROGRAM = """
import json, os, sys
from urllib.request import Request, urlopen

assert sys.argv[2].endswith("secret-1")
options = {"max_tokens": 4, "response_format": {"type": "json_object"}}
body = json.dumps({"messages": json.load(sys.stdin)["messages"], **options}).encode()
key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
print(len(urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, key)).read()))
"""
pytestmark = pytest.mark.usefixtures("warm_cluster")


def agent_job(folder, model, name, rollout=None, **settings):
    own = {"agent": f"{AGENTS}:{name}", "options": {"folder": str(folder)}, "max_new_tokens": 120}
    return tiny_job(folder, model, rollout=own | (rollout or {}), **{"reward": []} | settings)


@pytest.mark.parametrize("engine", SAMPLERS)
def test_an_agent_that_compacts_and_retries_gets_the_gradient_of_each_call_alone(
    tmp_path, tool_user, engine, monkeypatch
):
    batches, train = [], PolicyAndCritic.train

    async def keep_and_train(self, step, batch, *arguments):
        batches.append(batch)
        return await train(self, step, batch, *arguments)

    monkeypatch.setattr(PolicyAndCritic, "train", keep_and_train)
    settings = {"steps": 1, "data": {"eval": []}, "optimizer": {"max_grad_norm": 1e9}}
    job = agent_job(
        tmp_path, tool_user, "compact_and_retry", {"engine": engine, "temperature": 2}, **settings
    )
    run_job(job)
    run, (batch,) = tmp_path / "run", batches
    episodes = [json.loads(file.read_text()) for file in tmp_path.glob("*.calls")]
    sampled = [token for *_, calls in episodes for _, ids in calls for token in ids]
    assert Counter(batch.tokens.ids[batch.tokens.loss_mask].tolist()) == Counter(sampled)
    (metrics,) = records(run, "metrics")
    assert metrics["logprob_gap"] < 1e-4
    assert (metrics["rewards"]["agent/calls"], metrics["truncated_share"]) == (6, 0)

    advantages = {(each["prompt"], each["reward"]): each["advantage"] for each in records(run, "samples")}
    model, losses = reference.load(tool_user), []
    for prompt, score, calls in episodes:
        for context, ids in calls:
            logits = model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1]
            logprobs = torch.distributions.Categorical(logits=logits / 2).log_prob(torch.tensor(ids))
            losses.append(-advantages[prompt, score] * logprobs.sum() / len(sampled))
    expected = reference.gradients(model, sum(losses))
    state = trainer_state(run / "checkpoints/step-000001")
    # After one step, Adam's first moment is the gradient times 1 - beta.
    actual = {name: state[f"exp_avg/{name}"] / (1 - job.optimizer.betas[0]) for name in expected}
    reference.assert_same_tensors(actual, expected)


def test_an_agent_that_hangs_crashes_floods_or_borrows_a_key_costs_only_its_episode(tmp_path, tool_user):
    causes = {
        "hangs": "within 15 s",
        "crashes": "signal 6",
        "floods": "flooded",
        "borrows": "Incorrect API key",
    }
    prompts = [*causes, *(f"behaves {number}" for number in range(4))]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    settings = {
        "data": {"train": "rows.jsonl", "eval": []},
        "algorithm": {"name": "ppo", "group_size": 1},
        "lora": {},
        "steps": 1,
        "prompts_per_step": 8,
    }
    left = []

    def look_for_processes(job_id):
        pids = [int(file.stem) for file in tmp_path.glob("*.pid")]
        assert len(pids) == 6
        left.extend(survivors([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]))

    job = agent_job(tmp_path, tool_user, "misbehave", {"episode_seconds": 15}, **settings)
    assert run_job(job, {1: look_for_processes}).state == "succeeded"
    errors = {each["prompt"]: each["error"] for each in records(tmp_path / "run", "samples")}
    assert {prompt for prompt, error in errors.items() if error} == causes.keys()
    assert all(cause in errors[prompt] for prompt, cause in causes.items()), errors
    assert records(tmp_path / "run", "metrics")[0]["updates"]
    assert not left


@pytest.mark.full
def test_a_streaming_agent_with_tools_learns_ahead_of_the_trainer_and_through_a_lost_gateway(
    tmp_path, tool_user
):
    rollout = {"tools": [], "agent": f"{AGENTS}:look_up", "max_staleness": 1, "max_episodes": 16}
    job = lookup_job(tmp_path, tool_user, rollout | {"max_new_tokens": 80}, steps=14)
    actors = survive(job, [Blow(2, "sampling", KILL, "gateway")])
    assert (actors["gateway"], actors["trainer"], actors["environment"]) == (2, 1, 1)
    before, after = (record["reward_mean"] for record in records(tmp_path / "run", "evals"))
    assert before < 0.4 < 0.8 < after
    steps = records(tmp_path / "run", "metrics")
    assert (max(step["staleness"] for step in steps), sum(step["failed"] for step in steps)) == (1, 0)
    (file := tmp_path / "job.yaml").write_text(dump_job(job))
    result = CliRunner().invoke(app, ["eval", str(file), "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["accuracy"] == pytest.approx(before)


@pytest.mark.full
def test_a_teacher_scores_each_call_of_an_agent_in_its_own_context(tmp_path, tool_user):
    tokenizer = AutoTokenizer.from_pretrained(tool_user)
    make_model("llama", vocab_size=len(tokenizer)).save_pretrained(teacher := tmp_path / "teacher")
    tokenizer.save_pretrained(teacher)
    algorithm = {"name": "distill", "teacher": str(teacher), "source": "student", "divergence": "reverse_kl"}
    settings = {"algorithm": algorithm, "data": {"eval": []}}
    run_job(agent_job(tmp_path, tool_user, "compact_and_retry", steps=1, **settings))
    models, divergences = [reference.load(each) for each in (tool_user, teacher)], []
    for file in tmp_path.glob("*.calls"):
        for context, ids in json.loads(file.read_text())[2]:
            logits = (
                model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1] for model in models
            )
            student, taught = (each.log_softmax(-1) for each in logits)
            divergences += (student.exp() * (student - taught)).sum(-1).tolist()
    (metrics,) = records(tmp_path / "run", "metrics")
    assert metrics["loss"] == pytest.approx(sum(divergences) / len(divergences), rel=1e-3)
    assert metrics["logprob_gap"] < 1e-4 < metrics["grad_norm"]


@pytest.mark.full
def test_dynamic_sampling_replaces_an_agents_groups_and_a_reward_model_reads_them(tmp_path, tool_user):
    tokenizer = AutoTokenizer.from_pretrained(tool_user)
    judge = AutoModelForSequenceClassification.from_pretrained(tool_user, num_labels=1)
    judge.save_pretrained(tmp_path / "judge")
    tokenizer.save_pretrained(tmp_path / "judge")
    settings = {
        "algorithm": {"name": "dapo", "group_size": 4},
        "reward": [{"name": "./judge", "weight": 0}],
        "data": {"eval": [], "shuffle": False},
    }
    run_job(agent_job(tmp_path, tool_user, "varies_on_odd_rows", steps=1, **settings))
    samples, (metrics,) = records(tmp_path / "run", "samples"), records(tmp_path / "run", "metrics")
    assert {(each["row"], each["filtered"]) for each in samples} == {(row, row % 2 == 0) for row in range(4)}
    assert metrics["logprob_gap"] < 1e-4 < metrics["grad_norm"]
    for sample in samples:
        assert len(sample["turns"]) == 3
        turns = [{"role": "user", "content": sample["prompt"]}, *sample["turns"]]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt")["input_ids"]
        assert sample["rewards"]["reward_model"] == pytest.approx(judge(ids).logits.item(), abs=1e-3)


@pytest.mark.full
def test_a_job_saves_and_stops_when_its_agents_program_is_edited(tmp_path, tool_user):
    (script := tmp_path / "play.py").write_text(PROGRAM)
    rollout = {
        "agent": {"command": [sys.executable, "./play.py", "--api-key", "mock-secret-1"]},
        "options": {},
    }
    job = agent_job(tmp_path, tool_user, "", rollout, steps=3, data={"eval": []})
    with pytest.raises(JobFailed, match=r"play\.py has changed"):
        run_job(job, {1: lambda job_id: script.write_text(f"{PROGRAM}print(0)")})
    run = tmp_path / "run"
    assert [step["failed"] for step in records(run, "metrics")] == [0]
    assert (run / "checkpoints/step-000001").is_dir()
    assert not [file for file in run.rglob("*") if file.is_file() and b"mock-secret" in file.read_bytes()]
    assert sum("response_format" in message for message in messages(run, "plan")) == 1
    assert all(sample["completion"].startswith('{"') for sample in records(run, "samples"))
    with pytest.raises(BadInput, match="--apply-changes"):
        run_job(job)


def test_check_plays_an_episode_and_refuses_an_agent_that_cannot_start(tmp_path, tool_user):
    def check(**agent):
        (file := tmp_path / "job.yaml").write_text(
            dump_job(agent_job(tmp_path, tool_user, "compact_and_retry", agent))
        )
        return " ".join(CliRunner().invoke(app, ["check", str(file)], catch_exceptions=False).output.split())

    assert "turns 7, branches 3" in check(max_new_tokens=200)
    assert "never called the gateway" in check(agent={"command": ["echo", "1"]}, options={})
    with pytest.raises(BadInput, match="before its first reply"):
        check(agent={"command": ["false"]}, options={})


@pytest.mark.full
def test_smollm2_learns_to_keep_notes_through_the_example_agent(tmp_path):
    run_job(load_job(EXAMPLE, [f"output={tmp_path}", "device=cpu"]))
    first, *_, last = (record["rewards"]["agent/recalled"] for record in records(tmp_path, "evals"))
    assert first < 0.5 < 0.8 < last
