"""The base of every role's actor."""

import os
import sys
from pathlib import Path


class LoggingActor:
    """Sends all that it and its child processes print to the run folder, which outlives the cluster."""

    def __init__(self, log: Path) -> None:
        if not log.parent.is_dir():
            raise OSError(
                f"this node cannot see {log.parent}: every node needs the run folder at the same path"
            )
        with log.open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
                os.dup2(file.fileno(), stream.fileno())
