"""Reaching Ray, and what is said when that fails."""

import json
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
import ray

from paceline.protocol.errors import BadInput
from paceline.services.cluster.connection import START_ATTEMPTS, ray_cluster, temporary_root
from paceline.services.cluster.ray_jobs import _Client
from tests.services.api import servers


@pytest.mark.parametrize(("scheme", "kind"), [("http", "dashboard"), ("ray", "port for Ray Client")])
def test_an_address_that_cannot_run_a_job_is_refused(monkeypatch, scheme, kind):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("it tried to join"))
    monkeypatch.setenv("RAY_ADDRESS", f"{scheme}://127.0.0.1:1")
    with pytest.raises(BadInput, match=f"that is its {kind}"), ray_cluster():
        pass


def test_rays_sockets_leave_a_temporary_folder_with_a_long_path(monkeypatch):
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", "/scratch/someone/job-1234567")
    assert (temporary_root(39), temporary_root(18)) == (tempfile.tempdir, "/tmp")
    monkeypatch.setenv("RAY_TMPDIR", "/chosen")
    assert temporary_root(18) == "/chosen"


@pytest.mark.full
@pytest.mark.parametrize("command", [("run", "job.json"), ("serve", "--port", "0")], ids=["run", "serve"])
def test_a_ray_that_starts_too_slowly_names_the_log_with_the_reason(tmp_path, tiny, command):
    (servers.make_home(tmp_path) / "job.json").write_text(json.dumps(servers.tiny_job(tiny)))
    process = psutil.Popen([*servers.PACELINE, *command], cwd=tmp_path, stderr=subprocess.PIPE, text=True)

    def agents():
        raylets = servers.running("raylet/raylet", process.children(recursive=True))
        found = [agent for raylet in raylets[:1] for agent in raylet.children()]
        return len(found) > 1 and found

    stalled = []
    try:
        for _ in range(START_ATTEMPTS):
            for agent in servers.wait_until(
                lambda: (found := agents()) and found[0] not in stalled and found
            ):
                stalled.append(agent)
                agent.suspend()
        said = process.communicate(timeout=servers.PATIENCE)[1]
    finally:
        for left in servers.survivors([*stalled, process]):
            left.kill()
    assert process.returncode == 1
    assert "error: Ray did not start in 3 attempts. A very busy machine" in said
    assert "Traceback" not in said
    log = tmp_path / said.split()[-1]
    assert "Timed out waiting for file" in (log / "raylet.err" if log.is_dir() else log).read_text()


def test_a_netrc_login_does_not_replace_the_clusters_token(tmp_path, monkeypatch):
    seen = set()

    class Dashboard(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.add(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"ray_version": "2.61.0"}')

    (tmp_path / "netrc").write_text("default login someone password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            _Client(headers={"Authorization": "Bearer ours"})
        finally:
            server.shutdown()
    assert seen == {"Bearer ours"}
