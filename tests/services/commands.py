"""The `paceline` command in this process, so that its jobs share the test's cluster."""

import signal
import sys

import pytest

from paceline.services.cli.main import main

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@pytest.fixture
def paceline(capsys, monkeypatch):
    """paceline("run", ...) gives the exit status, and all that was printed as one line."""

    def command(*arguments):
        handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as end:
            for name in ("stdout", "stderr", "excepthook"):
                patch.setattr(sys, name, getattr(sys, name))
            patch.setattr(sys, "argv", ["paceline", *map(str, arguments)])
            try:
                main()
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        return end.value.code, " ".join("".join(capsys.readouterr()).split())

    return command
