"""A process of its own copies what users' code prints into a log, without secrets and up to a size.

A thread would need the interpreter, which that code may hold while it fills the pipe.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from paceline.protocol.redaction import known_secrets, redact

MAX_LOG_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**16


def cap_output(log: Path) -> subprocess.Popen[bytes]:
    """From now on, what this process and its children print passes through the process that is returned."""
    secrets = {f"PACELINE_{number}_SECRET": secret for number, secret in enumerate(known_secrets())}
    copier = subprocess.Popen(
        [sys.executable, "-P", __file__, log],
        stdin=subprocess.PIPE,
        env=os.environ | secrets | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the controller.
    )
    assert copier.stdin is not None
    with copier.stdin as pipe:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(pipe.fileno(), stream.fileno())
    return copier


def _copy(log: Path) -> None:
    """It reads on when the log or the disk is full, so that no writer waits or fails."""
    with open(0, "rb") as pipe, log.open("ab", buffering=0) as file:
        room = MAX_LOG_BYTES - log.stat().st_size  # Earlier actors of this run count too.
        for chunk in _whole_lines(pipe):
            if room <= 0:
                continue
            chunk = redact(chunk)[:room]
            if not (room := room - len(chunk)):
                chunk += f"\n[This log is full at {MAX_LOG_BYTES >> 20} MiB; the rest is dropped.]\n".encode()
            with suppress(OSError):
                file.write(chunk)


def _whole_lines(pipe: BufferedReader) -> Iterator[bytes]:
    """Whole lines keep a secret from being cut in half. Only a very long line comes in parts."""
    rest = b""
    while chunk := pipe.read1(_CHUNK_BYTES):
        lines, newline, rest = (rest + chunk).rpartition(b"\n")
        yield lines + newline
        if len(rest) >= _CHUNK_BYTES:
            yield rest
            rest = b""
    yield rest


if __name__ == "__main__":
    _copy(Path(sys.argv[1]))
