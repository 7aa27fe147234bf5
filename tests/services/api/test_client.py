"""The Python API, as the manual shows it."""

import json
import runpy

import pytest

from paceline.protocol.errors import BadInput, JobFailed
from paceline.services.client import Client
from tests.manual import ROOT, blocks
from tests.services.api.servers import TOKEN, UNCHECKED_JOB, make_home, tiny_job


@pytest.mark.full
@pytest.mark.parametrize(("example", "last_line"), [(1, "succeeded"), (2, "[0.0, 0.0]")])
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


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    return Client(server.url)


def test_a_sweeps_jobs_are_found_by_name_or_the_start_of_an_id(held, tmp_path):
    (tmp_path / "grid.json").write_text(json.dumps(UNCHECKED_JOB))
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1+1=", "answer": 2}')
    command = "submit", "grid.json", "--sweep", "seed=0,1", "--key", "grid"
    lines = held.cli(*command, cwd=tmp_path).splitlines()
    (first, name), (second, _) = map(str.split, lines)
    client = Client(held.url)
    assert [job.id for job in client.sweep(tmp_path / "grid.json", ["seed=0,1"], key="grid")] == [
        first,
        second,
    ]
    assert (name, client.status(name).id, client.status(second[:9]).id) == ("grid_seed-0", first, second)
    twin = client.submit(tmp_path / "grid.json", [f"name={name}"])
    with pytest.raises(BadInput, match=rf"fits several jobs: {twin.id} \({name}, queued\), {first} "):
        client.cancel(name)
    assert [client.cancel(each).state for each in (first, second, twin.id)] == ["cancelled"] * 3


def test_the_cluster_exports_a_checkpoint_and_serves_held_out_samples(client, server, finished, tmp_path):
    assert client.export(finished, tmp_path / "last") == 12
    for path in (server.state / finished / "model").iterdir():
        assert (tmp_path / "last" / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(BadInput, match="no checkpoint of step 5; it has kept 10, 12"):
        client.export(finished, tmp_path / "pruned", step=5)
    samples, record = list(client.samples(finished, 0, held_out=True)), next(client.evals(finished))
    assert sum(sample.reward for sample in samples) / record.prompts == pytest.approx(record.reward_mean)


@pytest.mark.full
def test_a_fork_goes_on_with_its_parents_files_and_a_new_reward(
    client, server, finished, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new.py").write_text("def short(completion):\n    return -len(completion)\n")
    overrides = ["reward=new.py:short", "seed=7", "logging=null", "name=offshoot"]
    fork = client.fork(finished, overrides, step=10, extras=["new.py"])
    assert (fork.name, fork.step, fork.parent.id) == ("offshoot", 10, finished)
    client.wait(fork.name)
    steps = list(client.metrics(fork.id))
    assert steps[:10] == list(client.metrics(finished))[:10]
    assert [list(step.rewards) for step in steps[10:]] == [["short"], ["short"]]
    assert finished not in (server.state / fork.id / "job.yaml").read_text()
    with pytest.raises(BadInput, match="trained without LoRA"):
        client.export(fork.id, tmp_path / "adapter", adapter=True)
