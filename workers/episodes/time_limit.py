"""Calling a user's function, plain or async, for a limited time."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class OutOfTime(Exception):
    pass


class _Stop(BaseException):
    """Raised within a thread that is out of time. `except Exception` lets it pass."""


async def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """In a thread of its own, which is stopped at its next line of Python if the time runs out."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            # A future takes no StopIteration.
            future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
        except BaseException as error:
            future.set_exception(RuntimeError(repr(error)))

    future.set_running_or_notify_cancel()
    thread = threading.Thread(target=run, daemon=True)
    try:
        async with asyncio.timeout(seconds) as limit:
            thread.start()
            result = await asyncio.wrap_future(future)
            return await result if inspect.isawaitable(result) else result
    except TimeoutError:
        if not limit.expired():  # The function's own.
            raise
        if not future.done() and thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Stop))
        raise OutOfTime(f"no result within {seconds:g} s") from None
