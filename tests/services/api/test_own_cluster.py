"""The Ray cluster that a server starts when it is given none."""

import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from filelock import FileLock

from paceline.services.cluster.own_cluster import OwnCluster
from tests.services.api.servers import PACELINE, PATIENCE, make_home, running, serving, survivors, wait_until


def test_it_has_no_server_for_ray_client(server):
    assert running("dashboard/dashboard.py", server.descendants())
    assert not running("ray.util.client.server", server.descendants())


def test_one_that_cannot_be_joined_names_its_log(tmp_path):
    cluster = OwnCluster(tmp_path)
    cluster.address.parent.mkdir()
    with socket.socket() as deaf, FileLock(cluster.address.with_name("kept.lock")):
        deaf.bind(("127.0.0.1", 0))
        cluster.address.write_text(f"127.0.0.1:{deaf.getsockname()[1]}")
        command = [*PACELINE, "serve", "--port", "0", "--state", tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert f"Connection refused; this server's own cluster logs to {cluster.log}" in done.stderr


@pytest.mark.full
def test_it_survives_a_start_past_rays_limits_and_its_death_ends_the_server(tmp_path):
    earlier = set(psutil.Process().children(recursive=True))

    def stall_the_dashboard():
        def started():
            return set(psutil.Process().children(recursive=True)) - earlier

        dashboard, *_ = wait_until(lambda: running("dashboard/dashboard.py", started()))
        dashboard.suspend()
        time.sleep(65)
        dashboard.resume()

    with ThreadPoolExecutor() as pool:
        stall = pool.submit(stall_the_dashboard)
        with serving(make_home(tmp_path)) as server:
            assert stall.done()
            stall.result()
            assert server.ids() == []

            cluster, log = server.descendants(), OwnCluster(server.state).log
            [gcs] = running("gcs/gcs_server", cluster)
            gcs.kill()
            assert server.process.wait(PATIENCE) == 1
            assert f"the Ray cluster has died (see {log})" in server.log.read_text()
            assert "gcs_server" in log.read_text()
            wait_until(lambda: not survivors(cluster))
