import json

import pytest

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.services.jobs import plan_job
from paceline.services.plan.plan import make_plan
from tests.tiny import save_model

ROWS = [{"prompt": f"{n}+{n}=", "answer": 2 * n} for n in range(10)]


@pytest.fixture
def plan(tiny, tmp_path):
    def plan(*overrides, train=ROWS, held_out=()):
        for name, rows in (("train", train), ("eval", held_out)):
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "job.yaml").write_text(
            f"model: {tiny()}\ndata: {{train: train.jsonl}}\nreward: numeric\n"
            "prompts_per_step: 4\nrollout: {max_new_tokens: 4}"
        )
        overrides += ("data.eval=eval.jsonl",) if held_out else ()
        return make_plan(load_job(tmp_path / "job.yaml", overrides))

    return plan


def test_steps_default_to_one_whole_pass(plan):
    made = plan()
    assert (made.steps, made.warnings, made.longest_prompt) == (3, [], 5)
    assert plan("steps=7").steps == 7


def test_top_p_alone_says_that_it_keeps_at_most_1024_tokens_and_more_are_refused(plan, tmp_path):
    large = f"model={save_model(tmp_path / 'large', vocab_size=1025)}"
    assert "among the 1,024 likeliest" in plan(large, "rollout.top_p=0.9").warnings[-1]
    for settings in ([large, "rollout.top_k=1024"], []):
        assert not any("top_p" in each for each in plan("rollout.top_p=0.9", *settings).warnings)
    with pytest.raises(BadInput, match="top_k"):
        plan(large, "rollout.top_k=1025")


def test_routing_replay_can_only_be_off_without_experts(plan):
    assert not plan("rollout.routing_replay=false").warnings
    with pytest.raises(BadInput, match="no experts"):
        plan("rollout.routing_replay=true")


def test_epochs_give_the_steps(plan):
    assert [plan(f"data.epochs={epochs}").steps for epochs in (0.5, 2, 3)] == [2, 5, 8]
    with pytest.raises(BadInput, match=r"steps or data\.epochs"):
        plan("data.epochs=2", "steps=7")


def test_a_job_built_in_python_finds_its_files_from_the_working_folder(plan, tiny, tmp_path, monkeypatch):
    plan()
    monkeypatch.chdir(tmp_path)
    job = plan_job(
        JobSpec(
            model=str(tiny()), data={"train": "train.jsonl"}, reward="numeric", rollout={"max_new_tokens": 4}
        )
    ).job
    assert job.output == str(tmp_path / "runs/job")
    assert load_job("job.yaml", base=".").output == job.output


def test_so_does_one_with_an_output_while_a_loaded_one_keeps_its_hub_id(plan, tiny, tmp_path, monkeypatch):
    loaded = plan().job
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").symlink_to(tiny())
    settings = {"data": {"train": "train.jsonl"}, "reward": "numeric", "rollout": {"max_new_tokens": 4}}
    job = plan_job(JobSpec(model="own", output="out", **settings)).job
    assert [job.model, job.output, *job.data.train] == [
        str(tmp_path / n) for n in ("own", "out", "train.jsonl")
    ]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(BadInput, match="'own' is no folder, and the Hugging Face Hub says"):
        plan_job(loaded.model_copy(update={"model": "own"}))
    with pytest.raises(BadInput, match="cannot read the job file"):
        plan_job("absent.yaml")


def test_fewer_rows_than_one_step_needs_wrap_around_and_say_so(plan):
    made = plan(train=ROWS[:3])
    assert made.steps == 1
    assert made.warnings == [
        "data.train has 3 rows, fewer than prompts_per_step: 4; each step wraps around and repeats rows"
    ]


def test_held_out_rows_are_taken_from_the_top_and_leaks_are_counted(plan):
    made = plan("eval.prompts=3", train=ROWS[2:9], held_out=ROWS)
    assert [prompt.row.answer for prompt in made.held_out.prompts] == ["0", "2", "18"]
    assert made.warnings == ["left out 7 of the 10 rows of data.eval, as data.train has them too"]


def test_dropped_rows_are_counted(plan):
    made = plan(
        "data.overlong=drop",
        train=[*ROWS, {"prompt": "x" * 507, "answer": 1}, {"prompt": "x" * 508, "answer": 1}],
    )
    assert made.longest_prompt == 508
    assert made.warnings == ["dropped 1 rows of data.train with prompts over 508 tokens"]


def test_answers_without_a_number_warn_and_are_refused_if_all_are_so(plan):
    words = {"prompt": "a", "answer": "Paris"}
    (warning,) = plan(train=[*ROWS, words]).warnings
    assert "1 answers hold no number" in warning
    assert warning.endswith("train.jsonl, line 11")
    with pytest.raises(BadInput, match="no answer holds a number"):
        plan(train=[words])
    assert plan("reward=exact", train=[words] * 4).warnings == []


def test_a_held_out_row_that_lacks_what_the_reward_needs_is_named(plan):
    with pytest.raises(
        BadInput, match=r"eval.jsonl, line 2: reward 'numeric' needs 'answer'.*offers: .*solution"
    ):
        plan(held_out=[ROWS[0], {"prompt": "a", "solution": 1}])


def test_data_is_checked_before_the_model_is_opened(plan):
    with pytest.raises(BadInput, match="has no rows"):
        plan("model=./absent", train=[])


def test_a_budget_that_just_holds_the_longest_sample_also_holds_the_probe(plan):
    made = plan("trainer.token_budget=8")
    assert 2 <= len(made.probe_ids) <= made.longest_trained == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("rollout.max_new_tokens=512", "exceed the model's context of 512"),
        ("data.max_prompt_tokens=509", "exceed the model's context of 512"),
        ("data.max_prompt_tokens=4", "line 1: the prompt has 5 tokens"),
        ("trainer.token_budget=7", "trainer.token_budget: 7 cannot hold the longest sample"),
        ("algorithm.kl_coef=1 reference.token_budget=7", "reference.token_budget: 7"),
        ("rollout.tensor=3", "does not divide the model's 4 heads"),
        ("optimizer.warmup_steps=4", "exceeds the job's 3 steps"),
        ("model=./absent", "does not exist"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(plan, overrides, message):
    with pytest.raises(BadInput, match=message):
        plan(*overrides.split())
