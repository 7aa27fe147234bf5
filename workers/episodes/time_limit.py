"""A user's functions, plain or async, are called with a time limit."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class OutOfTime(Exception):
    pass


class _Stop(BaseException):
    """This is raised within a thread that is out of time. `except Exception` lets it pass."""


class Caller:
    """One thread runs all its calls, since what they share may be bound to a thread, as in SQLite."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    async def call(self, function: Callable[[], Any]) -> Any:
        """Out of time, it is stopped at its next line of Python, or an async one at its next `await`."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._calls.put((function, future))
        # `asyncio.timeout` would wait for ever on a function that catches its cancellation.
        task = asyncio.create_task(_result(future))
        try:
            if (await asyncio.wait([task], timeout=self._seconds))[0]:
                return task.result()
        finally:
            task.cancel()
        if not future.done() and (thread := self._thread.ident):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Stop))
        raise OutOfTime(f"no result within {self._seconds:g} s")

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        with suppress(_Stop):  # It may come just after its call has ended.
            for function, future in iter(self._calls.get, None):
                try:
                    result = function()
                except BaseException as error:
                    future.set_exception(_as_plain(error))
                else:
                    future.set_result(result)


async def _result(future: Future[Any]) -> Any:
    try:
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result
    except BaseException as error:
        task = asyncio.current_task()
        if isinstance(error, Exception | GeneratorExit) or (task and task.cancelling()):
            raise
        raise _as_plain(error) from error


def _as_plain(error: BaseException) -> Exception:
    """A future takes no StopIteration, and SystemExit would end the actor."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(repr(error))
