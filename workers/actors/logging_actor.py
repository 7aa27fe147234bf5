"""The base of every role's actor."""

import faulthandler
import os
import sys
from pathlib import Path

from workers.importing import resume_collection
from workers.processes import STACK_SIGNAL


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
        faulthandler.register(STACK_SIGNAL, file=2)  # It works even while a call holds the GIL.
