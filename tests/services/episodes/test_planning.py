"""What is settled or refused about a job's episodes before it starts."""

import pytest

from paceline.protocol.config.job_file import dump_job, with_paths
from paceline.protocol.config.secret_options import spelt_out_secrets
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.plan.episodes import check_episodes, environment_setup
from paceline.services.plan.rewards import check_rewards
from paceline.services.plan.user_code import read_code
from tests.services.jobs import tiny_job

CODE = """
def agent(base_url, level): ...

class Unrewarded:
    def reset(self): ...
    def look(self) -> str: ...

def reward(environments, **kwargs): ...
"""
ROWS = [("line 1", Row(prompt="?", columns={"level": 1})), ("line 2", Row(prompt="?"))]


@pytest.fixture
def job(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    return lambda rollout, **others: tiny_job(tmp_path, "a/model", rollout=rollout, **{"reward": []} | others)


def test_keys_that_cannot_work_together_are_refused(job):
    for rollout, message in (
        ({"agent": "mine.py:agent", "tools": "mine.py:agent"}, "runs its own loop"),
        ({"agent": "mine.py:agent", "call_seconds": 1}, "call_seconds has no effect"),
        ({"agent": {"command": ["true"]}, "options": {"a": 1}}, "no effect on a command"),
        ({"agent": {}}, "write it as file.py:function, or as"),
        ({"options": {"a": 1}}, "options has no effect"),
    ):
        with pytest.raises(ValueError, match=message):
            job(rollout, reward="exact")


def test_code_that_cannot_play_the_rows_or_earn_a_reward_is_refused(job):
    for rollout, message in (
        ({"agent": "mine.py:agent"}, "line 2: agent 'agent' needs 'level'"),
        ({"agent": "mine.py:agent", "options": {"levle": 1}}, "did you mean 'level'"),
        ({"agent": "mine.py:agent", "options": {"base_url": "x"}}, "so it is no option"),
        ({"environment": "mine.py:Unrewarded"}, "so the job needs a 'reward'"),
    ):
        with pytest.raises(BadInput, match=message):
            check_episodes(job(rollout), ROWS)
    with pytest.raises(BadInput, match="needs 'environments'"):
        check_rewards(job({}, reward="mine.py:reward"), ROWS)


def test_a_commands_paths_are_from_the_job_file_and_its_script_is_shipped(job, tmp_path):
    resolved = job({"agent": {"command": ["./venv/python", "./mine.py", "other.py", "--in=./a"]}})
    words = [f"{tmp_path}/venv/python", f"{tmp_path}/mine.py", "other.py", "--in=./a"]
    assert resolved.rollout.agent.command == words
    renamed = with_paths(resolved, source=str, code=lambda name: "shipped", model=str)
    assert renamed.rollout.agent.command == [words[0], "shipped", *words[2:]]
    assert list(read_code(resolved).digests()) == [words[1]]  # A resume compares these.


def test_secrets_among_the_options_reach_the_code_and_are_not_stored(job, monkeypatch):
    monkeypatch.setenv("ANYTHING", "mock-named-1")
    options = {"api_key": "mock-spelt-1", "other": "${env:ANYTHING}", "level": 2}
    given = job({"agent": "mine.py:agent", "options": options})
    assert "mock-" not in dump_job(given)
    assert spelt_out_secrets(given) == {"ROLLOUT_API_KEY": "mock-spelt-1"}
    setup = environment_setup(given)
    assert setup.options == {"api_key": "mock-spelt-1", "other": "mock-named-1", "level": "2"}
    assert sorted(setup.secrets) == ["mock-named-1", "mock-spelt-1"]
