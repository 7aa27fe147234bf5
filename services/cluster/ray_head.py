"""A server's own cluster runs `ray start --head` on free ports, with time limits that suit a busy machine.

`ray.init` will not do. It has no setting for the port of the agent that starts jobs, so two clusters collide.
"""

import os
import sys
from pathlib import Path

import psutil

from paceline.services.cluster.connection import OBJECT_STORE_BYTES, make_private_home, private_environment
from paceline.services.cluster.daemons import SETUP_WORKER

START_SECONDS = 300
START_LIMITS = {  # Ray's own are 30 to 60 seconds.
    "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(START_SECONDS),
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(START_SECONDS),
}
_FREE_PORTS = ("port", "dashboard-port", "dashboard-agent-listen-port", "min-worker-port", "max-worker-port")


def start_head(home: Path) -> psutil.Popen:
    make_private_home(home)
    options = [
        *(f"--{port}=0" for port in _FREE_PORTS),
        f"--temp-dir={home}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        "--include-dashboard=true",  # It starts the jobs.
        "--include-log-monitor=false",
        "--no-monitor",
    ]
    return psutil.Popen(
        [sys.executable, "-P", "-m", __name__, "start", "--head", "--block", *options],
        env=START_LIMITS | os.environ | private_environment() | {"HOME": str(home)},
        cwd=home,
    )


def run_ray_command() -> None:
    """Run `ray` without the server for Ray Client, which no job uses and no flag turns off.

    That server ends the whole head if its port is taken, or if the rest takes 30 seconds to start.
    """
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray.scripts.scripts import main

    Node.start_ray_client_server = lambda node: None
    ray_constants.SETUP_WORKER_FILENAME = SETUP_WORKER
    main()


if __name__ == "__main__":
    run_ray_command()
