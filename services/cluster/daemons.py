"""A job's private cluster starts only the daemons that the job needs, and they outlast its signals.

`ray.init` has no options for either, so parts of Ray are replaced while it runs.
"""

import signal
import subprocess
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

SETUP_WORKER = str(Path(__file__).with_name("setup_worker.py"))
# Nothing autoscales, opens Ray's dashboard or streams its logs. These take 3 s of CPU to start.
_UNUSED_DAEMONS = ("start_monitor", "start_api_server", "start_log_monitor")
# The raylet would wait for a dashboard agent, which only exports Ray's metrics and starts submitted jobs.
# It needs some process in that place, and ends with it. The ports are those of Ray's minimal install.
_NO_DASHBOARD_AGENT = (
    "--dashboard_agent_command=sh -c \"trap '' TERM; exec cat\"",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
)
# The raylet then holds each agent's standard input, and the agent ends when that closes.
_AGENTS_READ_A_PIPE = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}


class _Daemon(subprocess.Popen[bytes]):
    """It outlasts the signals that stop a job, which needs its cluster to save.

    A terminal signals the controller's whole process group, and systemd and Slurm send SIGTERM to every
    process. The kernel still ends the daemon when the controller dies.
    """

    def __init__(self, command: list[str], **options: Any) -> None:
        if Path(command[0]).name == "raylet":
            command = [*command, *_NO_DASHBOARD_AGENT]  # The last value of a flag counts.
            options["env"] |= _AGENTS_READ_A_PIPE
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # The child inherits it.
        options["start_new_session"] = True
        try:
            super().__init__(command, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def terminate(self) -> None:
        self.kill()


@contextmanager
def private_daemons() -> Iterator[None]:
    """Call `ray.init` within this block."""
    from ray._private import ray_constants, services, utils
    from ray._private.node import Node

    with ExitStack() as restoring:

        def replace(owner: object, name: str, value: object) -> None:
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        replace(services, "ConsolePopen", _Daemon)
        replace(ray_constants, "SETUP_WORKER_FILENAME", SETUP_WORKER)
        replace(utils, "get_dashboard_dependency_error", lambda: None)  # It imports them all to find out.
        for name in _UNUSED_DAEMONS:
            replace(Node, name, lambda node, **options: None)
        yield


@contextmanager
def ending_all_below(daemons: Collection[psutil.Process]) -> Iterator[None]:
    """Agents that are still starting do not notice their raylet's end, and would stay for a minute."""
    processes = list(daemons)
    for daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            processes += daemon.children(recursive=True)
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
