"""Agents on OpenAI's SDK train through the real gateway, controller, rollout engine and trainer."""

import json
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from typer.testing import CliRunner

from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput
from paceline.services.cli.main import app
from paceline.services.controller.groups.trainers import PolicyAndCritic
from tests.services.faults import KILL, Blow, survive, survivors
from tests.services.jobs import SAMPLERS, records, run_job, tiny_job, trainer_state
from tests.services.tool_user import lookup_job
from tests.workers import reference

AGENTS = Path(__file__).with_name("agents.py")
EXAMPLE = Path(__file__).parents[3] / "examples/notes/job.yaml"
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
        "hangs": "within 8 s",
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

    job = agent_job(tmp_path, tool_user, "misbehave", {"episode_seconds": 8}, **settings)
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
