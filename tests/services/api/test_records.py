"""A finished run, read through the routes and the commands."""

import json
import struct

import pytest
from prometheus_client.parser import text_string_to_metric_families

from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import JobFailed
from paceline.services.client import Client, Unreachable
from paceline.services.client.connection import Connection
from paceline.services.run.folder import RunFolder
from tests.services.api.servers import TOKEN


@pytest.fixture
def folder(server, finished):
    return RunFolder(server.state / finished)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_job_ran_on_the_files_that_it_shipped(folder):
    assert {path.name for path in folder.shipped.glob("*.*")} == {"rows.jsonl", "curious.py", "scales.py"}
    assert load_job(folder.job).data.train == [str(folder.shipped / "rows.jsonl")]
    assert all(step["rewards"]["length"] > 0 for step in lines(folder.metrics.read_text()))


@pytest.mark.parametrize("kind", ["metrics", "evals", "events"])
def test_a_command_prints_the_folders_records(server, finished, folder, kind):
    assert lines(server.cli(kind, finished, "--json")) == lines(getattr(folder, kind).read_text())


def test_commands_show_the_job_to_a_person(server, finished):
    reward = server.get(f"{finished}/metrics")["metrics"][-1]["reward_mean"]
    assert f"reward {reward:.3f}" in server.cli("status", finished)
    assert [line.split()[:4] for line in server.cli("jobs", "--name", "SUM").splitlines()[2:]] == [
        [finished, "sums", "succeeded", "12/12"]
    ]
    assert [line.split()[0] for line in server.cli("checkpoints", finished).splitlines()[2:]] == ["10", "12"]
    assert server.cli("metrics", finished).count("held out: reward") == 3
    assert "</b> + 1 =" in server.cli("samples", finished)
    assert "no job has this id" in server.cli("status", "x?y", status=2)
    assert "did you mean 'trainer-0'?" in server.cli("logs", finished, "trainer", status=2)


def test_metrics_come_in_pages(server, finished):
    pages = [server.get(f"{finished}/metrics", after=after, limit=5) for after in (0, 5, 10)]
    assert [page["next"] for page in pages] == [5, 10, None]
    assert [step["step"] for page in pages for step in page["metrics"]] == list(range(1, 13))


def test_samples_come_by_step_and_group(server, finished, folder):
    stored = [sample for sample in lines(folder.samples.read_text()) if sample["step"] == 7]
    first, second = (server.get(f"{finished}/samples", step=7, offset=offset, limit=1) for offset in (0, 1))
    assert [[group["samples"] for group in page["groups"]] for page in (first, second)] == [
        [stored[:4]],
        [stored[4:]],
    ]
    assert (first["total"], first["next"], second["next"], second["last_step"]) == (2, 1, None, 12)
    assert server.get(f"{finished}/samples")["step"] == 12


def test_events_come_from_a_cursor_or_from_the_end(server, finished, folder):
    stored, first = lines(folder.events.read_text()), server.get(f"{finished}/events", limit=2)
    rest = server.get(f"{finished}/events", cursor=first["next"])
    assert (first["events"] + rest["events"], first["more"], rest["more"]) == (stored, True, False)
    assert server.get(f"{finished}/events", newest=True, limit=2)["events"] == stored[-2:]


def test_the_stream_goes_on_from_any_of_its_ids(server, finished):
    def stream(**headers):
        return server.client.get(f"/v1/jobs/{finished}/stream", headers=headers).text.split("\n\n")[:-1]

    whole = stream()
    assert sum(message.startswith("event: metrics") for message in whole) == 12
    assert '"state":"succeeded"' in whole[-1]
    for place in (0, 6, len(whole) - 2):
        assert stream(**{"Last-Event-ID": whole[place].rpartition("id: ")[2]}) == whole[place + 1 :]


def test_charts_hold_the_runs_values(server, finished, folder):
    charts = {chart["key"]: chart["series"] for chart in server.get(f"{finished}/charts")["charts"]}
    assert {"reward", "evaluation", "kl", "entropy", "logprob_gap", "length", "time"} <= set(charts)
    assert [series["name"] for series in charts["reward"]] == ["total"]
    assert {"rewards/exact", "rewards/length"} <= set(charts)
    stored = [[step["step"], step["reward_mean"]] for step in lines(folder.metrics.read_text())]
    assert [point[:2] for point in charts["reward"][0]["points"]] == stored


def test_no_token_is_stored_or_served_even_if_a_reward_prints_one(server, finished, folder):
    ray_token = (server.state / ".ray" / "token").read_text()
    start = folder.controller_log.read_bytes().index(ray_token.encode())
    for offset in (0, start + 9):
        assert ray_token[-8:] not in server.get(f"{finished}/logs/controller", offset=offset)["text"]
    assert f"I found {'*' * 64} \\x1b[31m" in server.cli("logs", finished)
    files = [path for path in server.home.rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_no_log_name_or_link_reaches_outside_the_run(server, finished, folder):
    (folder.logs / "linked.log").symlink_to(server.log)
    for name in ("linked", "..%2f..%2f..%2fserver", "%2e%2e", "%00", "a" * 5000):
        assert server.client.get(f"/v1/jobs/{finished}/logs/{name}").status_code == 404
    assert "linked" not in [log["name"] for log in server.get(f"{finished}/logs")["logs"]]


def test_the_export_is_downloaded_whole_and_replaces_nothing(server, finished, folder, tmp_path):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    (folder.model / "more").mkdir()
    (folder.model / "more" / "a name?.jinja").write_text("nested")
    record = json.loads(folder.export_record.read_text())
    record["file_sizes"]["model/more/a name?.jinja"] = len("nested")
    folder.export_record.write_text(json.dumps(record))
    exported = contents(folder.model)
    (folder.model / "notes.txt").write_text("not part of the export")
    server.cli("download", finished, target := tmp_path / "models" / "sums")
    assert contents(target) == exported
    assert (target / "model.safetensors").is_file()
    assert "exists; name a new folder" in server.cli("download", finished, target, status=2)
    assert "only under LoRA" in server.cli("download", finished, target.with_name("a"), "--adapter", status=2)
    assert list(target.parent.iterdir()) == [target]


def test_a_download_goes_on_after_a_cut_and_never_mixes_two_exports(
    server, finished, folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("PACELINE_TOKEN", TOKEN)
    download, weights, held = Connection.download, folder.model / "model.safetensors", []

    def cut_once(connection, path, target):
        if target.name == weights.name:
            held.append(target.exists() and target.stat().st_size)
            if len(held) == 1:
                target.write_bytes(weights.read_bytes()[:1000])
                raise Unreachable("cut")
        download(connection, path, target)

    monkeypatch.setattr(Connection, "download", cut_once)
    Client(server.url).download(finished, tmp_path / "whole")
    assert held == [0, 1000]
    assert (tmp_path / "whole" / weights.name).read_bytes() == weights.read_bytes()

    monkeypatch.setattr(Connection, "download", lambda *given: (download(*given), weights.touch()))
    with pytest.raises(JobFailed, match="exported another model meanwhile"):
        Client(server.url).download(finished, tmp_path / "mixed")
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]


def test_no_name_or_link_reaches_outside_the_export(held, stocked):
    run, route = RunFolder(held.state / stocked), f"/v1/jobs/{stocked}/exports"
    run.model.mkdir()
    (run.model / "config.json").write_text("{}")
    (run.model / "linked").symlink_to(held.log)
    (run.model / "up").symlink_to(run.path)
    run.adapter.symlink_to(run.logs)
    assert held.client.get(f"{route}/model/config.json").text == "{}"
    assert held.client.get(f"{route}/model").status_code == 409  # The job has not succeeded.
    for name in ("model/linked", "model/up/run.json", "model/..%2frun.json", "model/%2fetc", "adapter"):
        assert held.client.get(f"{route}/{name}").status_code == 404


def test_prometheus_reads_the_counts_without_a_token(server, finished):
    text = server.client.get("/metrics", headers={"Authorization": ""}).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    counts = {sample.labels["state"]: sample.value for sample in samples if sample.name == "paceline_jobs"}
    assert counts["succeeded"] == len(server.ids(state="succeeded")) > 0
    assert {"route": "get_job", "code": "200"} in [sample.labels for sample in samples]


def test_tensorboard_has_the_metrics(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(folder.tensorboard)).Reload()
    stored = {step["step"]: step["reward_mean"] for step in lines(folder.metrics.read_text())}
    assert {event.step: event.value for event in board.Scalars("reward_mean")} == pytest.approx(stored)
    assert [event.step for event in board.Scalars("eval/reward_mean")] == [0, 4, 8, 12]


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    content, place, record = path.read_bytes(), 7, b""
    while place < len(content):
        if (left := -place % 2**15) < 7:
            place += left
        size, kind = struct.unpack_from("<4xHB", content, place)
        record, place = record + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            yield record
            record = b""


def test_wandb_has_the_metrics(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.path.glob("wandb/offline-run-*/*.wandb")
    records = list(map(Record.FromString, wandb_records(path)))
    assert {(each.run.entity, each.run.project) for each in records if each.HasField("run")} == {
        ("team", "sums")
    }
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in each.history.item} for each in records
    ]
    stored = {step["step"]: step["reward_mean"] for step in lines(folder.metrics.read_text())}
    assert {row["step"]: row["reward_mean"] for row in rows if "reward_mean" in row} == stored
