"""A Hub dataset whose main branch moves, on a stand-in for the Hub."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pytest

from paceline.protocol.config.job_file import load_job
from tests.services.commands import paceline as paceline

FIRST, SECOND = "a" * 40, "b" * 40


def files_at(commit):
    rows = (json.dumps({"prompt": f"row {number}:", "completion": commit[:3]}) + "\n" for number in range(8))
    return {"README.md": b"# Rows\n", "train.jsonl": "".join(rows).encode()}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        found = re.fullmatch(r"(?:/api)?/datasets/acme/rows(?:/(\w+)/(\w+)(?:/(.+))?)?", path)
        kind, revision, name = found.groups() if found else ("absent", None, None)
        commit = self.server.main if revision in (None, "main") else revision
        files, body = files_at(commit), None
        entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": commit} for each in files]
        if kind in (None, "revision"):
            body = json.dumps({"id": "acme/rows", "sha": commit}).encode()
        elif kind == "tree" and not name:
            body = json.dumps(entries).encode()
        elif kind == "paths":
            body = b"[]"
        elif kind == "resolve":
            body = files.get(name)
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body := body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_): ...


@pytest.fixture
def hub(tmp_path, monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"a test looked up {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, url = FIRST, f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
        }
        config = {
            "HF_ENDPOINT": url,
            "HF_DATASETS_CACHE": tmp_path / "cache",
            "DOWNLOADED_DATASETS_PATH": tmp_path / "cache/downloads",
            **dict.fromkeys(("HF_HUB_OFFLINE", "USE_PARQUET_EXPORT", "HF_UPDATE_DOWNLOAD_COUNTS"), False),
        }
        for module, values in ((huggingface_hub.constants, constants), (datasets.config, config)):
            for name, value in values.items():
                monkeypatch.setattr(module, name, value)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.usefixtures("warm_cluster")
def test_a_run_keeps_the_commit_that_it_started_with(paceline, hub, tmp_path, tiny, monkeypatch):
    (job := tmp_path / "job.yaml").write_text(
        f"model: {tiny()}\ndata: {{train: acme/rows}}\nalgorithm: sft\nsteps: 1\ndevice: cpu\noutput: run"
    )
    assert paceline("run", job)[0] == 0
    assert load_job(tmp_path / "run/job.yaml").data.train[0].revision == FIRST
    hub.main = SECOND
    status, said = paceline("check", job, "steps=2")
    assert (status, "resumes after step 1" in said) == (0, True)
    newer = f"data.train={{path: acme/rows, revision: {SECOND}}}"
    assert "other rows in data.train" in paceline("check", job, "steps=2", newer)[1]

    for module in (huggingface_hub.constants, datasets.config):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    assert f"the cache gives commit {SECOND}, not {FIRST}" in paceline("check", job, "steps=2")[1]
