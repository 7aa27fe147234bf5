"""A watchdog starts processes for users' code, watches their memory, and leaves nothing of them behind.

It makes no call to that code, so it can act when the code holds the interpreter. Each worker has a status
socket to its owner. When that closes, as it does when the owner dies, the worker is killed with all that it
started. The owner then reads from it the worker's last stack, and one line on how it ended.

As a script, this file starts one worker. The chain of processes is then owner, launcher, watchdog and worker.
Ray kills an actor's direct children outright, hence the launcher.
"""

import ctypes
import faulthandler
import importlib
import json
import math
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NoReturn

import psutil

_POLL_SECONDS = 0.1
_POLL_SECONDS_PER_WORKER = 0.002  # With many workers, this bounds the watchdog's share of a core.
_LISTING_SECONDS = 1  # Listing descendants reads every process of the machine.
_SHOW_STACK_AND_END = signal.SIGUSR2
_PR_SET_CHILD_SUBREAPER = 36
Serve = Callable[[socket.socket], None]


def main(channel: int, status_socket: int, server: str, memory_gib: float, import_path: list[str]) -> None:
    """`server` is the module whose `serve` answers on the channel."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # A thread of Ray's may have passed on its own.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if launched := os.fork():
        os.close(channel)
        os.waitpid(launched, 0)
        return
    os.dup2(2, 1)  # What users' code prints belongs in the log.
    sys.path[:], sys.argv[1:] = import_path, []
    watchdog = Watchdog(memory_gib, "scoring.memory_gib")
    watchdog.start(lambda own: importlib.import_module(server).serve(own), channel, status_socket)
    watchdog.watch()


def adopt_orphans() -> None:
    """From now on, orphans among this process's descendants come to it, even those that left its session."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


class Watchdog:
    def __init__(self, memory_gib: float, key: str, inherited_bytes: int = 0) -> None:
        """`key` names the limit in the job file. The memory that a worker inherits comes on top of it."""
        adopt_orphans()
        self._limit = memory_gib * 2**30 + inherited_bytes
        self._too_large = f"used more than {memory_gib:g} GiB of memory ({key})"
        self._process = psutil.Process()
        self._spared = {child.pid for child in self._process.children()}
        self._status_sockets: dict[int, int] = {}  # by worker, as are these:
        self._exit_codes: dict[int, int] = {}
        self._trees: dict[int, list[psutil.Process]] = {}
        self._listed_at = self._measured_at = -math.inf

    def start(self, serve: Serve, channel: int, status_socket: int) -> None:
        if not (worker := os.fork()):
            for other in self._status_sockets.values():
                os.close(other)
            _become_worker(serve, channel, status_socket)
        os.close(channel)
        self._status_sockets[worker] = status_socket

    def watch(self, requests: int | None = None) -> None:
        """Returns when `requests` can be read. Without that, it returns when no worker is left."""
        while self._status_sockets or requests is not None:
            seconds = max(_POLL_SECONDS, _POLL_SECONDS_PER_WORKER * len(self._status_sockets))
            readable = _readable([*self._status_sockets.values(), *([requests] if requests else [])], seconds)
            self._reap()
            cut = {
                worker for worker, status_socket in self._status_sockets.items() if status_socket in readable
            }
            if ending := cut | self._exit_codes.keys():
                self._end(ending, grace_seconds=2)
            is_due = self._limit < math.inf and time.monotonic() - self._measured_at >= seconds
            if is_due and (too_large := self._too_large_workers()):
                self._end(too_large, grace_seconds=0.2, reason=self._too_large)
            if requests in readable:
                return

    def _too_large_workers(self) -> list[int]:
        """Resident sizes are cheap to read, but count a shared page once for each fork.

        Proportional ones are read twice: a fork that ends during a reading raises the shares of the others.
        """
        self._measured_at = time.monotonic()
        if self._measured_at - self._listed_at >= _LISTING_SECONDS:
            self._listed_at, self._trees = self._measured_at, self._descendants()
        # Several workers each adopt their own orphans, so those that come here are a lone worker's.
        orphans = (
            _without(self._trees, {*self._status_sockets, *self._spared})
            if len(self._status_sockets) == 1
            else []
        )
        sizes = (_resident, _proportional, _proportional)
        return [
            worker
            for worker in self._status_sockets
            if all(_total(size, self._trees.get(worker, []) + orphans) > self._limit for size in sizes)
        ]

    def _descendants(self) -> dict[int, list[psutil.Process]]:
        """Returns each child with its descendants, by the child's id."""
        trees, roots = dict[int, list[psutil.Process]](), dict[int, int]()
        for process in self._process.children(recursive=True):  # Parents come before their children.
            with suppress(psutil.Error):
                roots[process.pid] = root = roots.get(process.ppid(), process.pid)
                trees.setdefault(root, []).append(process)
        return trees

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._status_sockets:
                    self._exit_codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])

    def _end(self, workers: Collection[int], grace_seconds: float, reason: str | None = None) -> None:
        others = self._spared | (self._status_sockets.keys() - workers)
        doomed = _without(self._descendants(), others)
        for worker in set(workers) - self._exit_codes.keys():
            os.kill(worker, _SHOW_STACK_AND_END)
        deadline = time.monotonic() + grace_seconds
        while set(workers) - self._exit_codes.keys() and time.monotonic() < deadline:
            time.sleep(0.002)
            self._reap()
        for worker in workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker, signal.SIGKILL)
        deadline = time.monotonic() + 10  # One that is stuck in the kernel cannot be killed.
        while time.monotonic() < deadline:
            for process in doomed:
                with suppress(psutil.Error):
                    process.kill()
            self._reap()
            if not (doomed := _without(self._descendants(), others)):
                break
            time.sleep(0.002)
        for worker in workers:
            status_socket, code = self._status_sockets.pop(worker), self._exit_codes.pop(worker, 0)
            with suppress(ConnectionError):
                os.write(status_socket, f"\n{reason or describe_exit(code)}".encode())
            os.close(status_socket)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"crashed with signal {-code} ({signal.strsignal(-code)})"
    return f"ended its process with exit status {code}"


def _become_worker(serve: Serve, channel: int, status_socket: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        os.set_inheritable(channel, False)
        os.set_inheritable(status_socket, False)
        faulthandler.enable(status_socket, all_threads=False)
        faulthandler.register(_SHOW_STACK_AND_END, status_socket, all_threads=False, chain=True)
        with suppress(EOFError, ConnectionError):
            serve(socket.socket(fileno=channel))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # The threads of users' code must not delay this.


def _readable(descriptors: list[int], seconds: float) -> set[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(1000 * seconds)}


def _without(trees: dict[int, list[psutil.Process]], roots: set[int]) -> list[psutil.Process]:
    return [process for root, tree in trees.items() if root not in roots for process in tree]


def _total(size: Callable[[psutil.Process], int], processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += size(process)
    return total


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
