"""A command's terminal may close while a job runs, and no secret may reach it."""

import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, TextIO

from paceline.protocol.redaction import redact


def redact_streams() -> None:
    sys.stdout, sys.stderr = _DroppingStream(sys.stdout), _DroppingStream(sys.stderr)


def outlive_terminal() -> None:
    """A closed terminal, or a `tee` that Ctrl-C has ended, must not cut a last save or a clean-up short."""
    redact_streams()
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to go on.
        signal.signal(signal.SIGHUP, _interrupt_once)


@contextmanager
def redacted_output(*, with_stdout: bool = True) -> Iterator[None]:
    """Holds back what this process and its children print in the block, and then shows it without secrets."""
    with tempfile.TemporaryFile() as held:
        originals = {descriptor: os.dup(descriptor) for descriptor in ((1, 2) if with_stdout else (2,))}
        for descriptor in originals:
            os.dup2(held.fileno(), descriptor)
        try:
            yield
        finally:
            if with_stdout:
                sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            held.seek(0)
            sys.stderr.writelines(redact(line.decode(errors="replace")) for line in held)


def print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """This takes the place of `sys.excepthook`."""
    sys.stderr.write(redact("".join(traceback.format_exception(kind, error, trace))))


def _interrupt_once(*_: object) -> None:
    """The shell and the kernel each send a SIGHUP, and the second must not interrupt the clean-up."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt


class _DroppingStream:
    """Drops what cannot be written. The run folder has all of it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(redact(text))  # Users' code may print as it is loaded.
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()
