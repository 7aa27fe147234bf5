"""An episode's process calls a user's functions, plain or async, in a way that its owner can interrupt."""

import asyncio
import inspect
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

INTERRUPT = signal.SIGUSR1  # Users' code may need SIGALRM for timeouts of its own.
_CANCEL_SECONDS = 1  # for cancelled tasks to clean up
_JOIN_SECONDS = 0.1  # for threads that are ending


class OutOfTime(Exception):
    pass


class _Interrupted(KeyboardInterrupt):
    """`except Exception` lets it pass, and so does an event loop."""


class Caller:
    """All calls share the main thread and one event loop, since what they keep may be bound to both."""

    def __init__(self, seconds: float) -> None:
        self.was_interrupted = False
        self._seconds, self._is_interruptible, self._is_late = seconds, False, False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._executor = ThreadPoolExecutor()  # the loop's default one
        self._loaded_threads = set(threading.enumerate())

    def call(self, function: Callable[[], Any]) -> Any:
        """An interrupted call raises `OutOfTime`, and the processes that it started are killed."""
        earlier, self._is_late = descendants(), False
        signal.signal(INTERRUPT, self._interrupt)
        failure = None
        try:
            try:
                self._is_interruptible = True
                result = function()
                result = self._awaited(result) if inspect.isawaitable(result) else result
            finally:
                self._is_interruptible = False
        except BaseException as error:
            failure = error
        if self._is_late:
            for process in descendants() - earlier:
                with suppress(psutil.Error):
                    process.kill()
            late = OutOfTime(f"no result within {self._seconds:g} s")
            raise late.with_traceback(failure.__traceback__ if failure else None)
        if failure is None:
            return result
        if isinstance(failure, Exception):
            raise failure
        raise RuntimeError(repr(failure)).with_traceback(failure.__traceback__)  # such as SystemExit

    def wait_for(self, channel: socket.socket) -> None:
        """Between calls, the event loop serves what they left on it, such as a websocket's pings."""
        if self._loop:
            self._loop.add_reader(channel, self._loop.stop)
            self._loop.run_forever()
            self._loop.remove_reader(channel)

    def end_episode(self) -> bool:
        """Cancels the tasks that calls have left. Returns whether they left no task, thread or process.

        A task counts though it ends, since a global such as a cached connection may depend on it.
        """
        if self._loop and (tasks := asyncio.all_tasks(self._loop)):
            for task in tasks:
                task.cancel()
            with suppress(Exception):
                self.call(lambda: asyncio.wait(tasks, timeout=_CANCEL_SECONDS))
            return False
        self._executor.shutdown(wait=False)  # Its idle threads end, so only busy ones count.
        self._executor = ThreadPoolExecutor()
        deadline = time.monotonic() + _JOIN_SECONDS
        while set(threading.enumerate()) - self._loaded_threads:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return not descendants()

    def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        self._loop = self._loop or asyncio.new_event_loop()
        self._loop.set_default_executor(self._executor)
        task = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        except _Interrupted:
            if not task.cancel():
                raise
        return self._loop.run_until_complete(task)  # Its `finally` blocks run, and its error shows its place.

    def _interrupt(self, *_: object) -> None:
        """The owner repeats the signal until it is answered. Only the first counts, so clean-up can run."""
        if self._is_interruptible:
            self._is_interruptible, self._is_late, self.was_interrupted = False, True, True
            raise _Interrupted


def descendants() -> set[psutil.Process]:
    try:  # This is a thousand times quicker than the listing.
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    return set(psutil.Process().children(recursive=True))
