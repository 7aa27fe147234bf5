"""Every role's actor builds on these classes."""

import faulthandler
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import ray

from paceline.workers.actors.capped_log import cap_output
from paceline.workers.runtime.hardware import interface_of, oom_counter, oom_kills
from paceline.workers.runtime.importing import resume_collection
from paceline.workers.runtime.processes import STACK_SIGNAL, mark_as


class Variables(NamedTuple):
    """These come from the job's environment."""

    secrets: dict[str, str]
    defaults: dict[str, str]  # The node's own values win, as they may name its devices.


def _take_variables(variables: Variables) -> None:
    address = ray.util.get_node_ip_address()
    defaults = variables.defaults | {"VLLM_HOST_IP": address}
    # gloo would listen on the host name's address, which on Debian and Ubuntu is 127.0.1.1.
    if interface := interface_of(address):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ.update(variables.secrets)


def _report_unless_exiting(unraisable: Any) -> None:
    """Ray ends a finished actor by raising SystemExit, which may land in a finaliser. That is no failure."""
    if not issubclass(unraisable.exc_type, SystemExit):
        sys.__unraisablehook__(unraisable)


class LoggingActor:
    """It sends all that it and its child processes print to the run folder, which outlives the cluster."""

    def __init__(self, log: Path, variables: Variables | None = None) -> None:
        resume_collection()
        _take_variables(variables or Variables({}, {}))
        if not log.parent.is_dir():
            raise OSError(
                f"this node cannot see {log.parent}: every node needs the run folder at the same path"
            )
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
        sys.unraisablehook = _report_unless_exiting
        self._log, self._log_descriptor = log, os.dup(2)
        faulthandler.register(STACK_SIGNAL, self._log_descriptor)  # It works even while a call holds the GIL.
        mark_as(ray.get_runtime_context().get_actor_id())

    def count_oom_kills(self) -> tuple[str, Path, int]:
        """Returns its node, the kernel's counter there, and how many processes that has counted so far."""
        return ray.get_runtime_context().get_node_id(), (counter := oom_counter()), oom_kills(counter)


class UserCodeActor(LoggingActor):
    """It runs users' code, whose calls it queues and limits itself, and whose output it caps."""

    async def heartbeat(self) -> None:
        """While this answers, a late reply is no hang."""

    def _cap_output(self) -> None:
        faulthandler.enable(self._log_descriptor)  # A crash shows even in a full log.
        self._copier = cap_output(self._log)
