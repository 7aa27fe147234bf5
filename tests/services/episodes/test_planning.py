"""What is settled or refused about a job's episodes before it starts."""

import os

import pytest

from paceline.protocol.config.job_file import dump_job, load_job, with_paths
from paceline.protocol.config.secret_options import spelt_out_secrets, without_secrets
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


def test_a_commands_program_is_all_that_its_scripts_reach(job, tmp_path, monkeypatch):
    reached = {
        "run.sh": '#!/bin/sh\n# unlike old.sh\npython "$HERE/play.py" >> out.log; node js/main.js',
        "play.py": '"""It talks to server.py."""\nimport json, yaml\ndef f():\n    from kit import a',
        "yaml.py": "subprocess.run(['python', 'child.py'])",
        "child.py": "",
        "kit/__init__.py": "",
        "kit/a.py": "from .b import c",
        "kit/b.py": "",
        "js/main.js": "require('./lib')",
        "js/lib/index.js": "",
        "app/__main__.py": "",
        "env.toml": "",
        "compiled": "\x7fELF",
    }
    others = ("old.sh", "server.py", "out.log", "kit/unused.py", "venv/pyvenv.cfg", "venv/bin/tool")
    for name, text in (reached | dict.fromkeys(others, "")).items():
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o700)
    monkeypatch.chdir(tmp_path)
    command = ["./venv/bin/tool", "sh run.sh", "-m", "app", "--env=env.toml", "./compiled", "./out.log"]
    digests = read_code(job({"agent": {"command": command}})).digests()
    assert {os.path.relpath(path) for path in digests} == reached.keys()


def test_secrets_among_a_commands_arguments_reach_it_and_are_not_stored(job, tmp_path, monkeypatch):
    def given(number):
        secrets = ["--api-key", f"mock-flag={number}", f"--password=mock-equals-{number}"]
        secrets += [f"DB_PASS=mock-{number}==", f"sk-mock-vendor-key-{number}", "--token", "${env:ANYTHING}"]
        return job(
            {"agent": {"command": ["true", *secrets, "--max-tokens", "40960000", "--no-password", "-v"]}}
        )

    monkeypatch.setenv("ANYTHING", "mock-named-1")
    (file := tmp_path / "stored.yaml").write_text(stored := dump_job(given(1)))
    assert "mock-" not in stored
    assert all(word in stored for word in ("--password=${env:", "40960000", "-v"))
    assert "mock-" not in dump_job(job({"agent": {"command": ["sh", "-c", "play --api-key mock-inner-1"]}}))
    assert without_secrets(given(1)) == without_secrets(given(2))  # A resume may take new keys.
    for name, secret in spelt_out_secrets(given(1)).items():
        monkeypatch.setenv(name, secret)
    setup = environment_setup(load_job(file, []))
    words = [word.replace("${env:ANYTHING}", "mock-named-1") for word in given(1).rollout.agent.command]
    assert setup.agent.command == words
    assert {"mock-flag=1", "mock-equals-1", "mock-named-1"} <= set(setup.secrets)
