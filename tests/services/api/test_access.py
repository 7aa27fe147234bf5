"""The token that a server makes, and the secrets that a submitted job holds."""

import json
import stat
import subprocess

import httpx
import pytest

from paceline.protocol.errors import BadInput
from paceline.services.client import Client
from tests.services.api.servers import PACELINE, TOKEN, UNCHECKED_JOB, tiny_job

KEY = "sk-spelt-out-'0123456789"
LEAKING = f"""
def grade(completion, api_key):
    assert api_key[::-1] == {KEY[::-1]!r}
    print("my key is", api_key, flush=True)
    raise ValueError(f"the grader refuses {{api_key}}")
"""


def test_by_default_only_the_servers_user_gets_in(private, tmp_path, monkeypatch):
    assert httpx.post(f"{private.url}/v1/jobs", json=UNCHECKED_JOB, trust_env=False).status_code == 401
    [file] = (private.home / "user" / "paceline").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert private.link == f"{private.url}/#token={file.read_text()}"
    job_id = private.submit(UNCHECKED_JOB)
    assert job_id in private.cli("jobs")

    monkeypatch.delenv("PACELINE_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(private.home / "user"))
    assert Client(f"localhost:{private.port}").status(job_id).state == "queued"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # as for any other user
    with pytest.raises(BadInput, match="needs its token"):
        Client(private.url).status(job_id)


def test_a_client_takes_up_the_new_token_after_a_restart_and_none_outlives_its_server(private, monkeypatch):
    monkeypatch.delenv("PACELINE_TOKEN", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(private.home / "user"))
    client, link = Client(private.url), private.link
    before = client.jobs().total
    private.process.terminate()
    private.process.wait()
    assert not list((private.home / "user" / "paceline").iterdir())
    private.start()
    assert (client.jobs().total, private.link != link) == (before, True)


def test_no_token_and_a_token_are_refused_together(tmp_path, monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    command = [*PACELINE, "serve", "--no-token", "--port", "0"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "drop one of the two" in done.stderr) == (2, True)


def test_a_submitted_key_reaches_the_reward_but_no_reply_or_job_file(server, tiny):
    (server.home / "leaking.py").write_text(LEAKING)
    job_id = server.submit(tiny_job(tiny, reward={"name": "leaking.py:grade", "options": {"api_key": KEY}}))
    job = server.reach(job_id, "failed")
    assert f"the grader refuses {'*' * len(KEY)}" in job["error"]
    logs = [
        server.get(f"{job_id}/logs/{log['name']}")["text"] for log in server.get(f"{job_id}/logs")["logs"]
    ]
    assert any("my key is ***" in text for text in logs)
    replies = [
        server.client.get(f"/v1/jobs/{job_id}/{part}").text for part in ("events", "samples", "stream")
    ]
    stored = (server.state / job_id / "job.yaml").read_text()
    assert "api_key: ${env:REWARD_GRADE_API_KEY}" in stored
    assert not [text for text in (*logs, *replies, json.dumps(job), stored) if "0123456789" in text]
    assert stat.S_IMODE((server.state / ".secrets" / f"{job_id}.sh").stat().st_mode) == 0o600
