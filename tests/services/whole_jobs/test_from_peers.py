"""Data and reward files as verl's and TRL's users have them, trained on as they are."""

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.services.cli.main import app
from paceline.services.plan.plan import make_plan
from tests.services.jobs import records, run_job
from tests.tiny import TEMPLATE, make_tokenizer, save_model

JOB = """
model: {model}
data: {data}
reward: {reward}
steps: 20
prompts_per_step: 4
optimizer: {{lr: 3e-3}}
rollout: {{max_new_tokens: 6}}
device: cpu
output: run
"""
VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "letters" and extra_info["split"] in ("train", "test")
    share = sum(character in ground_truth["allowed"] for character in solution_str) / 6
    return {"score": share, "acc": share == 1, "pred": solution_str}
"""
TRL_REWARDS = """
def share(completions, allowed, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(character in own for character in text) / 6 for text, own in zip(texts, allowed)]

async def step_of_even_rows(prompts, completions, number, trainer_state, **kwargs):
    return [None if each % 2 else float(trainer_state.global_step) for each in number]
"""
DIGITS = "0123456789"
SPLITS = {"train": range(12), "test": range(100, 104)}


def asked(number):
    return [{"role": "user", "content": f"row {number}"}]


def verl_job(folder, model, reward=VERL_REWARD):
    for split, numbers in SPLITS.items():
        rows = [
            {
                "data_source": "letters",
                "prompt": asked(number),
                "ability": "writing",
                "reward_model": {"style": "rule", "ground_truth": {"allowed": DIGITS}},
                "extra_info": {"split": split, "index": number},
            }
            for number in numbers
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    (folder / "reward.py").write_text(reward)
    data = "{train: train.parquet, eval: test.parquet}"
    (folder / "job.yaml").write_text(JOB.format(model=model, data=data, reward="reward.py"))
    return folder / "job.yaml"


def assert_learned(run):
    before, after = (record["reward_mean"] for record in records(run, "evals"))
    assert before < 0.3 < 0.8 < after


def test_a_verl_parquet_trains_with_its_reward_file(warm_cluster, tiny, tmp_path):
    run_job(load_job(verl_job(tmp_path, tiny())))
    assert_learned(tmp_path / "run")
    assert records(tmp_path / "run", "metrics")[-1]["rewards"].keys() == {
        "compute_score",
        "compute_score/acc",
    }


def test_a_trl_dataset_trains_with_its_reward_functions(warm_cluster, tiny, tmp_path):
    splits = {
        split: datasets.Dataset.from_list(
            [{"prompt": asked(n), "allowed": DIGITS, "number": n} for n in numbers]
        )
        for split, numbers in SPLITS.items()
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "letters")
    (tmp_path / "rewards.py").write_text(TRL_REWARDS)
    reward = '["rewards.py:share", {name: "rewards.py:step_of_even_rows", weight: 0}]'
    job = JOB.format(model=tiny(), data="{train: letters, eval: letters}", reward=reward)
    (tmp_path / "job.yaml").write_text(job)
    run_job(load_job(tmp_path / "job.yaml"))
    assert_learned(tmp_path / "run")
    for sample in records(tmp_path / "run", "samples"):
        assert sample["rewards"]["step_of_even_rows"] == (None if sample["row"] % 2 else sample["step"] - 1)


def test_check_calls_the_reward_once(tiny, tmp_path):
    def check(*reward):
        arguments = ["check", str(verl_job(tmp_path, tiny(), *reward))]
        return " ".join(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.split())

    assert "trial call compute_score 0.333333, compute_score/acc 0, total 0.333333, for the" in check()
    with pytest.raises(BadInput, match=r"(?s)trial completion.*KeyError: 'wanted'.*Traceback"):
        check(VERL_REWARD.replace("allowed", "wanted"))


def test_a_template_that_prints_the_date_gives_the_same_prompts_on_any_day(tmp_path):
    model, tokenizer = save_model(tmp_path / "model"), make_tokenizer()
    tokenizer.chat_template = TEMPLATE + "{{ strftime_now('%d %b %Y') }}"
    tokenizer.save_pretrained(model)

    def prompt(*overrides):
        return tokenizer.decode(
            make_plan(load_job(verl_job(tmp_path, model), overrides)).train.prompts[0].ids
        )

    assert prompt().endswith("01 Jan 2026")
    assert prompt("data.chat_options.strftime_now=2027-03-04").endswith("04 Mar 2027")
    with pytest.raises(BadInput, match="takes a date such as"):
        prompt("data.chat_options.strftime_now=soon")


def test_chat_options_reach_the_template_and_idle_ones_are_refused(tmp_path):
    model, tokenizer = save_model(tmp_path / "model"), make_tokenizer()
    tokenizer.chat_template = TEMPLATE + "{% if enable_thinking is false %}(no){% endif %}"
    tokenizer.save_pretrained(model)
    job, unthinking = verl_job(tmp_path, model), "data.chat_options.enable_thinking=false"
    plans = (make_plan(load_job(job, overrides)) for overrides in ([], [unthinking]))
    assert [tokenizer.decode(plan.train.prompts[0].ids).endswith("(no)") for plan in plans] == [False, True]
    with pytest.raises(BadInput, match="does not read 'thinking'"):
        make_plan(load_job(job, ["data.chat_options.thinking=false"]))
    with pytest.raises(BadInput, match="no effect on prompts that are plain text"):
        make_plan(
            load_job(job, [unthinking, "data={train: 'builtin:ages/test'}", unthinking, "reward=numeric"])
        )
