import pytest

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import dump_job, load_job, resolve_paths
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Reward, Row
from paceline.services.plan.rewards import check_rewards, trial_call
from paceline.workers.rewards.scorer import summed

SOURCE = """
def compute_score(data_source, solution_str, ground_truth, extra_info, bonus=0):
    return {"score": float(solution_str == ground_truth) + bonus, "acc": 1}

def environment(completions, **kwargs):
    raise KeyError("no grader")
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)

    def job(reward, **settings):
        spec = JobSpec(model="m", data={"train": "rows.jsonl"}, reward=reward, **settings)
        return resolve_paths(spec, tmp_path)

    return job


def rows(*answers, **columns):
    return [
        (f"row {number}", Row(prompt="?", answer=answer, columns=columns))
        for number, answer in enumerate(answers, 1)
    ]


@pytest.mark.parametrize(
    ("reward", "given", "message"),
    [
        ("by_source", rows("4", data_source="taco"), "row 1: 'by_source' knows no data_source 'taco'"),
        ("by_source", rows("4"), "row 1: reward 'by_source' needs 'data_source'"),
        ("by_source", rows("four", data_source="openai/gsm8k"), "no answer holds a number"),
        ("choice", rows("0", "1"), "no answer holds a letter"),
        ("math", rows(" "), "no answer holds a mathematical expression"),
        ("mine.py", rows("4", None), "row 2: reward 'compute_score' needs 'ground_truth'"),
    ],
)
def test_rows_that_a_reward_cannot_score_are_refused(job, reward, given, message):
    with pytest.raises(BadInput, match=message):
        check_rewards(job(reward), given)


def test_some_unreadable_answers_get_a_warning(job):
    assert check_rewards(job(["choice", "exact", "length"]), rows("A", "3", "B")) == [
        "1 answers hold no letter of a choice and always score 0, first at row 2"
    ]


@pytest.mark.parametrize(
    ("reward", "settings", "message"),
    [
        ("numeric", {"scoring": {"concurrency": 2}}, "no reward is async"),
        ("org/model", {"scoring": {"seconds": 2}}, "has no reward function"),
        ("mine.py:environment", {"rollout": {"environment": "game.py:Game"}}, "another 'label'"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(job, reward, settings, message):
    with pytest.raises(BadInput, match=message):
        check_rewards(job(reward, **settings), rows("4"))


def test_a_trial_call_gives_every_part_or_the_cause_of_a_failure(job):
    ((_, row),) = rows("four")
    rewards = [{"name": "mine.py", "weight": 2, "options": {"bonus": 0.5}}, "numeric"]
    assert trial_call(job(rewards), row, "four", [1]) == [
        ("compute_score", "1.5"),
        ("compute_score/acc", "1"),
        ("numeric", "0"),
        ("total", "3 (no answer found in the completion)"),
    ]
    with pytest.raises(BadInput, match=r"(?s)reward 'environment' raised KeyError.*Traceback.*line 6"):
        trial_call(job("mine.py:environment"), row, "four", [1])


def test_a_stored_job_equals_the_one_given(job, tmp_path):
    options = {"a": 1e-5, "b": True, "c": None, "d": [1, {"e": "007"}], "f": "null"}
    given = job([{"name": "mine.py", "options": options}, {"name": "length", "options": {"free_tokens": 3}}])
    (tmp_path / "job.yaml").write_text(dump_job(given))
    assert load_job(tmp_path / "job.yaml").model_dump() == given.model_dump()


def test_a_sum_keeps_unparsed_and_the_traceback_of_its_error():
    unparsed = Reward(total=0, parts={"numeric": 0}, unparsed=True)
    failed = Reward(total=None, parts={"other": None}, error="it broke", traceback="here")
    for both in (summed(unparsed, failed), summed(failed, unparsed)):
        assert (both.total, both.unparsed, both.error, both.traceback) == (None, True, "it broke", "here")
