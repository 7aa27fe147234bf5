"""No secret leaves a job, whether its file names it or spells it out."""

import json
import os
import subprocess
from urllib.parse import quote

import pytest

from paceline.protocol import redaction
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.config.secret_options import spelt_out_secrets, with_secret_values, without_secrets
from paceline.protocol.errors import BadInput
from paceline.protocol.redaction import redact, remember_secret
from paceline.services.cli.terminal import redacted_output
from paceline.services.run.folder import RunFolder
from tests.services.api.servers import PACELINE, QUIET, UNCHECKED_JOB
from tests.services.jobs import records, tiny_job
from tests.warm_python import hook_variables

SPELT, NAMED, AMBIENT = "sk-spelt-0123456789", "named-under-any-name", "ambient-judge-key"
CARELESS = """
import os

def grade(completion, api_key, login):
    if os.path.getsize(os.environ["METRICS"]):  # after the first step
        raise ValueError(f"refused {api_key}, {login} and {os.environ['JUDGE_KEY']}")
    return {"score": len(set(completion)), api_key: 1}
"""


@pytest.fixture(autouse=True)
def _nothing_is_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


def job_with(options):
    return JobSpec.model_validate(UNCHECKED_JOB | {"reward": {"name": "/r.py:grade", "options": options}})


def test_a_failing_job_leaks_no_secret_to_files_trackers_the_terminal_or_its_report(
    tmp_path, tiny, warm_executable
):
    (tmp_path / "careless.py").write_text(CARELESS)
    reward = {"name": "careless.py:grade", "options": {"login": "${env:GRADER}"}}
    logging = {"wandb": True, "tensorboard": True}
    job = tiny_job(tmp_path, tiny(), steps=20, reward=[reward], logging=logging, data={"eval": []})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    variables = os.environ | QUIET | hook_variables(warm_executable) | {"GRADER": NAMED, "JUDGE_KEY": AMBIENT}
    variables["METRICS"] = str(RunFolder.of(job).metrics)

    def paceline(*arguments):
        return subprocess.run([*PACELINE, *arguments], cwd=tmp_path, env=variables, capture_output=True)

    done = paceline(
        "run",
        "job.yaml",
        f"reward={json.dumps(reward | {'options': reward['options'] | {'api_key': SPELT}})}",
    )
    masks = "refused {}, {} and {}".format(*("*" * len(secret) for secret in (SPELT, NAMED, AMBIENT)))
    assert (done.returncode, masks in done.stderr.decode()) == (1, True), done.stderr
    folder = RunFolder.of(job)
    assert masks in records(folder.path, "events")[-1]["message"]
    assert load_job(folder.job).reward[0].options == {
        "login": "${env:GRADER}",
        "api_key": "${env:REWARD_GRADE_API_KEY}",
    }
    assert paceline("report", "run").returncode == 0
    files = {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}
    assert any(
        b"REWARD_GRADE_API_KEY" in content for path, content in files.items() if path.suffix == ".wandb"
    )
    assert any("tfevents" in path.name for path in files)
    for secret in (SPELT, NAMED, AMBIENT):
        places = files | {"terminal": done.stdout + done.stderr}
        assert [place for place, content in places.items() if secret.encode() in content] == []
    again = paceline("run", "run/job.yaml")
    assert (again.returncode, b"REWARD_GRADE_API_KEY, which is not set" in again.stderr) == (2, True)


def test_the_report_of_an_older_run_hides_what_its_folder_holds_in_clear(tmp_path):
    folder = RunFolder(tmp_path)
    folder.create("1")
    folder.job.write_text(job_with({"api_key": SPELT}).model_dump_json())
    folder.status.write_text(
        json.dumps({"id": "1", "name": "job", "state": "failed", "error": f"{SPELT}!{AMBIENT}"})
    )
    subprocess.run([*PACELINE, "report", tmp_path], env=os.environ | {"JUDGE_KEY": AMBIENT}, check=True)
    assert f"{'*' * len(SPELT)}!{'*' * len(AMBIENT)}" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "variable"),
    [
        ({"apiKey": SPELT}, "APIKEY"),
        ({"password": "hunter2"}, "PASSWORD"),
        ({"token": "hf_abcdEFGHijklMNOP"}, "TOKEN"),
        ({"judge_key": SPELT}, "JUDGE_KEY"),
        ({"headers": {"Authorization": f"Bearer {SPELT}"}}, "HEADERS_AUTHORIZATION"),
        ({"api_keys": [SPELT]}, "API_KEYS_0"),
        ({"database": "postgres://me:hunter2@db/scores"}, "DATABASE"),
        ({"api_keys": {"openai": "made-up-by-hand"}}, "API_KEYS_OPENAI"),
        ({"credentials": {"openai": "made-up-by-hand"}}, "CREDENTIALS_OPENAI"),
        ({"api_key_judge": "made-up-by-hand"}, "API_KEY_JUDGE"),
        ({"openai": SPELT}, "OPENAI"),
        ({"auth": "Bearer made-up-by-hand"}, "AUTH"),
        ({"headers": ["Authorization: Bearer made-up-1"]}, "HEADERS_0"),
        ({"url": "https://judge/v1?key=Ab3dE9fGh1JkLmN0"}, "URL"),
        ({"config": '{"api_key": "made-up-1"}'}, "CONFIG"),
        ({"dsn": "host=db password=Hunter2Hunter2"}, "DSN"),
        ({"judge_token": "Ab3$dE9!fGh1#JkL"}, "JUDGE_TOKEN"),
        ({"grader_key": "550e8400-e29b-41d4-a716-446655440000"}, "GRADER_KEY"),
        ({"db_pass": "hunter2"}, "DB_PASS"),
        ({"passphrase": "two words"}, "PASSPHRASE"),
        ({"metric_key": "rouge-l-fmeasure", "score_key": "eval/exact_match", "key": "top5_accuracy"}, None),
        ({"answer_key": "ABCDABCDBCAD", "keys": ["GroundTruthAnswer"], "stop_token": "END_OF_ANSWER"}, None),
        ({"api_key_env": "OPENAI_API_KEY", "first_pass": "lenient", "rubric": "Basic arithmetic only"}, None),
        ({"answer_key": "ground_truth_answer", "stop_token": "<|endoftext|>", "api_key": "EMPTY"}, None),
        ({"max_tokens": 100, "key": "/data/answers.json", "template": "${answer}", "nothing": None}, None),
    ],
)
def test_a_stored_job_names_each_secret_and_still_means_the_same(options, variable, tmp_path, monkeypatch):
    job = job_with(options)
    secrets = spelt_out_secrets(job)
    assert list(secrets) == ([f"REWARD_GRADE_{variable}"] if variable else [])
    (tmp_path / "job.yaml").write_text(text := dump_job(job))
    assert not [secret for secret in secrets.values() if secret in text]
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    stored = load_job(tmp_path / "job.yaml")
    assert with_secret_values(stored.reward[0]).options == job.reward[0].options
    assert without_secrets(stored).reward == without_secrets(job).reward


def test_moving_a_key_to_a_variable_is_no_change_and_an_unset_one_is_named():
    spelt = job_with({"api_key": SPELT, "headers": {"Authorization": f"Bearer {SPELT}"}})
    named = job_with({"api_key": "${env:NOT_SET}", "headers": {"Authorization": "Bearer ${env:NOT_SET}"}})
    assert without_secrets(spelt) == without_secrets(named)
    with pytest.raises(BadInput, match="variable NOT_SET, which is not set"):
        with_secret_values(named.reward[0])


@pytest.mark.parametrize(
    ("key", "old", "new", "is_change"),
    [
        ("openai", SPELT, "sk-another-0123456789", False),
        ("db", "postgres://me:old@db/easy", "postgres://me:new@db/easy", False),
        ("db", "postgres://me:old@db/easy", "postgres://me:old@db/hard", True),
        ("answer_key", "1A2B3C4D5A6B", "1A2B3C4D5A6C", True),
        ("mode", "easy", "hard", True),
    ],
)
def test_a_resume_sees_a_new_setting_but_no_new_key(key, old, new, is_change, monkeypatch):
    def compared(text):
        monkeypatch.setenv("CHOSEN", text)
        return [without_secrets(job_with({key: given})).reward for given in (text, "${env:CHOSEN}")]

    (spelt, named), (new_spelt, new_named) = compared(old), compared(new)
    assert (spelt != new_spelt) == is_change
    if key != "answer_key":  # A variable that holds random text is taken for a key.
        assert (named != new_named) == is_change
    assert old not in str(named)


@pytest.mark.parametrize(
    "name", ["OPENAI_API_KEY_2", "JUDGE_KEYS", "API_KEY_JUDGE", "HF_TOKEN_READ", "DB_PASS"]
)
def test_variables_are_known_by_any_word_of_their_name(name, monkeypatch):
    monkeypatch.setenv(name, "Ab3dE9fGh1JkLmN0,Zy8xW7vUt6SrQp5O")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "/state/token")
    assert redact("Zy8xW7vUt6SrQp5O in /state/token") == "*" * 16 + " in /state/token"


def test_each_line_of_a_key_is_hidden_in_what_a_child_process_prints(monkeypatch, capfd):
    monkeypatch.setenv("GCP_PRIVATE_KEY", "first-line-of-it\nsecond-line-of-it")
    with redacted_output():
        subprocess.run(["sh", "-c", 'echo "key: $GCP_PRIVATE_KEY"'], check=True)
    assert capfd.readouterr() == ("", f"key: {'*' * 16}\n{'*' * 17}\n")


def test_a_secret_is_hidden_however_it_is_quoted(monkeypatch):
    remember_secret(secret := 'pass/"wörd"\\1')
    monkeypatch.setenv("DATABASE_URL", "postgres://me:long-password@db")
    monkeypatch.setenv("SHORT_KEY", "1")
    for spelling in (
        secret,
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
        quote(secret, safe=""),
        "long-password",
    ):
        assert redact({"text": [f"1 {spelling}"]}) == {"text": [f"1 {'*' * len(spelling)}"]}
        assert redact(spelling.encode()) == b"*" * len(spelling.encode())
