"""The Python API, as the manual shows it."""

import json
import runpy

import pytest

from paceline.protocol.errors import BadInput, JobFailed
from paceline.services.client import Client
from tests.manual import ROOT, blocks
from tests.services.api.servers import TOKEN, UNCHECKED_JOB, make_home, tiny_job


@pytest.mark.full
@pytest.mark.parametrize(("example", "last_line"), [(0, "succeeded"), (1, "[0.0, 0.0]")])
def test_the_manuals_examples_run(server, tiny, tmp_path, monkeypatch, capsys, example, last_line):
    monkeypatch.chdir(make_home(tmp_path))
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    (tmp_path / "job.yaml").write_text(json.dumps(tiny_job(tiny, steps=9)))
    code = blocks(ROOT / "docs/public.md", "python")[example].replace("http://127.0.0.1:8700", server.url)
    (tmp_path / "example.py").write_text(code)
    runpy.run_path("example.py")
    assert capsys.readouterr().out.splitlines()[-1] == last_line


def test_waiting_gives_a_finished_job_and_its_records(server, finished, monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    client = Client(server.url)
    assert client.wait(finished).step == 12
    assert [step.step for step in client.metrics(finished, after=10)] == [11, 12]
    assert [sample.step for sample in client.samples(finished, 7)] == [7] * 8


def test_the_server_comes_from_the_environment_and_a_dropped_output_is_named(
    held, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PACELINE_SERVER", held.url)
    (make_home(tmp_path) / "own.json").write_text(json.dumps(UNCHECKED_JOB))
    for overrides in ([], ["output=/mnt/runs/own"]):
        Client().cancel(Client().submit(tmp_path / "own.json", ["name=own", *overrides]).id)
        assert ("'output' is left out" in capsys.readouterr().err) == bool(overrides)


def test_jobs_come_in_pages_and_a_cancelled_one_is_no_success(held, tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.services.client.client._PAGE", 2)
    (make_home(tmp_path) / "paged.json").write_text(json.dumps(UNCHECKED_JOB))
    client = Client(held.url)
    ids = [client.submit(str(tmp_path / "paged.json")).id for _ in range(4)]
    listed = client.jobs(["queued"], "paged", limit=3)
    assert ([job.id for job in listed.jobs], listed.total) == (ids[:0:-1], 4)
    assert {client.cancel(job_id).state for job_id in ids} == {"cancelled"}
    with pytest.raises(JobFailed, match="cancelled"):
        client.wait(ids[0])
    with pytest.raises(BadInput, match="already ended"):
        client.pause(ids[0])
