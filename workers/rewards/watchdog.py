"""This script starts a process for users' code, watches its memory, and leaves nothing of it behind.

The chain of processes is pool, launcher, watchdog, worker, and whatever that starts. The watchdog runs no
user's code, so it can act when that code holds the interpreter. It kills its descendants when its standard
input closes, as it does when the pool dies. Ray kills an actor's direct children outright, hence the
launcher. Standard output gets the worker's last stack, then one line on how it ended.
"""

import ctypes
import faulthandler
import importlib
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil

_POLL_SECONDS = 0.1
_POLLS_PER_LISTING = 10  # Listing descendants reads every process of the machine.
_SHOW_STACK_AND_END = signal.SIGUSR2
_PR_SET_CHILD_SUBREAPER = 36


def main(channel: int, server: str, memory_gib: float, import_path: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A thread of Ray's may have passed on its own.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if watchdog := os.fork():
        os.close(channel)
        os.waitpid(watchdog, 0)
        return
    if sys.platform == "linux":  # Orphans come to this process, even those that left its session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    if not (worker := os.fork()):
        _become_worker(channel, server, import_path)
    os.close(channel)
    exit_reason = Watchdog(worker).watch(memory_gib)
    with suppress(BrokenPipeError):
        os.write(1, f"\n{exit_reason}".encode())


def _become_worker(channel: int, server: str, import_path: list[str]) -> None:
    """`server` is the module whose `serve` answers on the channel."""
    try:
        os.setpgid(0, 0)
        os.set_inheritable(channel, False)
        stack_output = os.dup(1)
        os.dup2(2, 1)  # What a reward prints belongs in the log.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        faulthandler.enable(stack_output, all_threads=False)
        faulthandler.register(_SHOW_STACK_AND_END, stack_output, all_threads=False, chain=True)
        sys.path[:], sys.argv[1:] = import_path, []
        serve = importlib.import_module(server).serve
        with suppress(EOFError, ConnectionError):
            serve(socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # A reward's threads must not delay this.


class Watchdog:
    def __init__(self, worker: int) -> None:
        self._worker, self._process = worker, psutil.Process()
        self._descendants: list[psutil.Process] = []
        self._exit_code: int | None = None

    def watch(self, memory_gib: float) -> str:
        """Returns how the worker ended, once all descendants are gone."""
        polls, is_too_large = 0, False
        while not (is_too_large or self._has_ended() or select.select([0], [], [], _POLL_SECONDS)[0]):
            if polls % _POLLS_PER_LISTING == 0:
                self._descendants = self._process.children(recursive=True)
            polls, is_too_large = polls + 1, self._uses_more_than(memory_gib * 2**30)
        self._kill_descendants(grace_seconds=0.2 if is_too_large else 2)
        if is_too_large:
            return f"used more than {memory_gib:g} GiB of memory (scoring.memory_gib)"
        if (code := self._exit_code or 0) < 0:
            return f"crashed with signal {-code} ({signal.strsignal(-code)})"
        return f"ended its process with exit status {code}"

    def _uses_more_than(self, limit: float) -> bool:
        """Resident sizes are cheap to read, but count a shared page once for each fork.

        Proportional ones are read twice: a fork that ends during a reading raises the shares of the others.
        """
        return all(self._total(size) > limit for size in (_resident, _proportional, _proportional))

    def _total(self, size: Callable[[psutil.Process], int]) -> int:
        total = 0
        for process in self._descendants:
            with suppress(psutil.Error):
                total += size(process)
        return total

    def _has_ended(self) -> bool:
        """Also reaps adopted orphans."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._worker:
                    self._exit_code = os.waitstatus_to_exitcode(ended[1])
        return self._exit_code is not None

    def _kill_descendants(self, grace_seconds: float) -> None:
        descendants = self._process.children(recursive=True)
        if not self._has_ended():
            os.kill(self._worker, _SHOW_STACK_AND_END)
        deadline = time.monotonic() + grace_seconds
        while not self._has_ended() and time.monotonic() < deadline:
            time.sleep(0.002)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._worker, signal.SIGKILL)
        deadline = time.monotonic() + 10  # One that is stuck in the kernel cannot be killed.
        while time.monotonic() < deadline:
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            self._has_ended()
            if not (descendants := self._process.children(recursive=True)):
                return
            time.sleep(0.002)


def _resident(process: psutil.Process) -> int:
    return process.memory_info().rss


def _proportional(process: psutil.Process) -> int:
    """Each page is divided among the processes that share it. Elsewhere than on Linux, only its own count."""
    try:
        sizes = process.memory_full_info()
    except psutil.AccessDenied:  # A sandbox may run its code as another user.
        return _resident(process)
    return sizes.pss if sys.platform == "linux" else sizes.uss


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
