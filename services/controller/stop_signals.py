"""The first Ctrl-C, SIGHUP or SIGTERM saves the last finished step, and a second leaves at once."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_NAMES = {signal.SIGINT: "Ctrl-C", signal.SIGHUP: "SIGHUP", signal.SIGTERM: "SIGTERM"}
_ECHO_SECONDS = 0.1  # Wrappers such as `timeout` signal their child and then its group: that is one request.


class StopSignals:
    def __init__(self) -> None:
        self.first: signal.Signals | None = None
        self.is_repeated = False
        self._first_at = 0.0

    @property
    def name(self) -> str:
        assert self.first, "no signal has come"
        return _NAMES[self.first]

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Only the main thread can catch signals. One that is ignored, as under nohup, stays so."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _NAMES:
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def pass_on(self) -> None:
        """Raise the signal again after the save, so that Ctrl-C also ends a script that runs several jobs."""
        if self.first in (signal.SIGINT, signal.SIGHUP):
            signal.raise_signal(self.first)

    def _note(self, number: int, _: object) -> None:
        if self.first is None:
            self.first, self._first_at = signal.Signals(number), time.monotonic()
        # A closing terminal sends several SIGHUPs, and none of them is anybody's impatience.
        elif number != signal.SIGHUP and time.monotonic() - self._first_at > _ECHO_SECONDS:
            if self.is_repeated:
                raise KeyboardInterrupt  # Even the clean-up hangs.
            self.is_repeated = True
