"""Tools and environments through the real controller, and `paceline eval` on what it trains."""

import json

import pytest
from typer.testing import CliRunner

from paceline.protocol.config.job_file import dump_job
from paceline.protocol.errors import BadInput, JobFailed
from paceline.services.cli.main import app
from paceline.services.plan.plan import make_plan
from tests.services.jobs import SAMPLERS, live_actors, records, run_job
from tests.services.tool_user import lookup_job

pytestmark = pytest.mark.usefixtures("warm_cluster")


@pytest.fixture(scope="module")
def run(tmp_path_factory, tool_user):
    folder = tmp_path_factory.mktemp("lookup")
    job = lookup_job(folder, tool_user, steps=12, show_columns="vowel")
    (folder / "job.yaml").write_text(dump_job(job))
    run_job(job)
    return folder / "run"


def evaluation(run, *arguments):
    result = CliRunner().invoke(
        app, ["eval", str(run.parent / "job.yaml"), "--json", *map(str, arguments)], catch_exceptions=False
    )
    return {line.pop("slice"): line for line in map(json.loads, result.stdout.splitlines())}


def test_a_model_learns_to_use_its_tool_on_held_out_rows(run):
    before, after = (record["reward_mean"] for record in records(run, "evals"))
    assert before < 0.4 < 0.8 < after
    first, *_, last = steps = records(run, "metrics")
    assert first["tool_calls"] < 0.6 < 0.8 < last["tool_calls"]
    assert max(step["logprob_gap"] for step in steps) < 1e-4  # The trainer reads what the sampler did.


def test_the_records_hold_turns_and_count_sampled_tokens_only(run):
    samples = [sample for sample in records(run, "samples") if sample["step"] == 12]
    sample = next(each for each in samples if len(each["turns"]) == 3 and each["reward"])
    call, result, reply = sample["turns"]
    assert call["tool_calls"][0]["function"] == {"name": "find", "arguments": {"key": sample["prompt"]}}
    assert result["content"] == reply["content"] == sample["completion"] == sample["answer"]
    assert sample["columns"] == {"vowel": sample["prompt"] in "aeiou"}
    results = sum(turn["role"] == "tool" for each in samples for turn in each["turns"])
    in_rows = sum(each["tokens"] for each in samples)
    assert records(run, "metrics")[-1]["tokens_sampled"] <= in_rows - results * len("t:0/a:")


def test_eval_of_a_checkpoint_repeats_the_jobs_own_and_breaks_it_down(run):
    figures = evaluation(run, "--checkpoint", run / "checkpoints/step-000012", "--by", "vowel")
    assert {name: each["prompts"] for name, each in figures.items()} == {"false": 9, "true": 1, None: 10}
    assert figures[None]["accuracy"] == pytest.approx(records(run, "evals")[-1]["reward_mean"])


def test_eval_of_any_model_gives_pass_at_k_and_its_samples(run, tmp_path):
    (figures,) = evaluation(run, "--samples", 8, "--out", tmp_path / "out.jsonl").values()
    samples = records(tmp_path, "out")
    solved = {sample["row"] for sample in samples if sample["reward"]}
    assert figures["accuracy"] == pytest.approx(sum(sample["reward"] for sample in samples) / 80)
    assert figures["accuracy"] < 0.6 < figures["pass@8"] == pytest.approx(len(solved) / 10)
    assert not live_actors()


def test_eval_of_a_model_repeats_the_jobs_first_without_a_trainer(run):
    earlier = set(run.glob("logs/eval/*/*"))
    (figures,) = evaluation(run).values()
    assert figures["accuracy"] == pytest.approx(records(run, "evals")[0]["reward_mean"])
    started = {log.name for log in set(run.glob("logs/eval/*/*")) - earlier}
    assert started == {"rollout-0.log", "reward-0.log", "environment-0.log"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--by", "vowels"], "did you mean 'vowel'"),
        (["--right", "exakt"], "no reward is logged as 'exakt'"),
        (["--checkpoint", "."], "is no checkpoint"),
        (["--out", "."], "exists already"),
    ],
)
def test_eval_refuses_bad_input(run, arguments, message):
    with pytest.raises(BadInput, match=message):
        evaluation(run, *arguments)


@pytest.mark.parametrize("engine", SAMPLERS)
def test_tools_and_an_environment_are_played_for_ppo_with_a_reference(tmp_path, tool_user, engine):
    rollout = {"engine": engine, "environment": "world.py:Strict"}
    run_job(lookup_job(tmp_path, tool_user, rollout, algorithm={"name": "ppo", "kl_coef": 0.01}, steps=2))
    steps, samples = records(tmp_path / "run", "metrics"), records(tmp_path / "run", "samples")
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert {turn["role"] for sample in samples for turn in sample["turns"]} == {"assistant", "tool", "user"}
    assert all(sample["reward"] == sum(sample["rewards"].values()) for sample in samples)
    assert {name for sample in samples for name in sample["rewards"]} == {"numeric", "environment"}


def test_an_environment_that_always_raises_fails_the_job_with_its_traceback(tmp_path, tool_user):
    job = lookup_job(tmp_path, tool_user, {"tools": [], "environment": "broken.py:Broken"}, reward=[])
    (tmp_path / "broken.py").write_text("class Broken:\n def reset(self): 1 / 0\n def step(self, reply): ...")
    with pytest.raises(JobFailed, match=r"(?s)Broken.reset raised ZeroDivisionError.*Traceback"):
        run_job(job)


def test_settings_that_cannot_work_are_refused_before_the_start(tmp_path, tiny, tool_user):
    with pytest.raises(BadInput, match="does not show tools"):
        make_plan(lookup_job(tmp_path, tiny()))
    with pytest.raises(BadInput, match="no column 'level'"):
        make_plan(lookup_job(tmp_path, tool_user, show_columns="level"))
    with pytest.raises(ValueError, match="max_turns has no effect"):
        lookup_job(tmp_path, tool_user, {"tools": []})
