"""Reaching Ray, and what is said when that fails."""

import json
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import ray

from protocol.errors import BadInput
from services.api.ray_jobs import _Client
from services.cluster import ray_cluster, temporary_root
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
def test_a_ray_that_starts_too_slowly_says_so_and_leaves_nothing(tmp_path, tiny):
    (servers.make_home(tmp_path) / "job.json").write_text(json.dumps(servers.tiny_job(tiny)))
    job = psutil.Popen(
        [*servers.PACELINE, "run", "job.json"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    )

    def agents():  # The raylet's command holds theirs.
        raylets = servers.running("raylet/raylet", job.children())
        return [agent for raylet in raylets for agent in raylet.children()]

    for agent in (stalled := servers.wait_until(agents)):
        agent.suspend()
    started = job.children(recursive=True)
    try:
        said = job.communicate(timeout=servers.PATIENCE)[1]
        assert job.returncode == 1
        assert "error: Ray did not start. It gives its agents 15 seconds" in said
        assert "Traceback" not in said
        assert "Timed out waiting for file" in Path(said.split()[-1], "raylet.err").read_text()
    finally:
        for agent in servers.survivors(stalled):
            agent.resume()
    servers.wait_until(lambda: not servers.survivors(started))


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
