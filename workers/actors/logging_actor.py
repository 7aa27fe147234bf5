"""The base of every role's actor."""

import faulthandler
import os
import sys
from pathlib import Path
from typing import Any

from workers.importing import resume_collection
from workers.processes import STACK_SIGNAL


def _report_unless_exiting(unraisable: Any) -> None:
    """Ray ends a finished actor by raising SystemExit, which may land in a finaliser. That is no failure."""
    if not issubclass(unraisable.exc_type, SystemExit):
        sys.__unraisablehook__(unraisable)


class LoggingActor:
    """Sends all that it and its child processes print to the run folder, which outlives the cluster."""

    def __init__(self, log: Path) -> None:
        resume_collection()
        if not log.parent.is_dir():
            raise OSError(
                f"this node cannot see {log.parent}: every node needs the run folder at the same path"
            )
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
        sys.unraisablehook = _report_unless_exiting
        faulthandler.register(STACK_SIGNAL, file=2)  # It works even while a call holds the GIL.
