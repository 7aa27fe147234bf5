"""An actor's processes are examined and killed from outside, which works even when the actor hangs.

An actor marks itself with a number from its id, which all that it starts inherits, and which finds them even
after it has died. The mark is the soft limit on file locks, which Linux has ignored since 2.4.25. Unlike a
session, a variable or an open file, a child keeps it through `setsid`, `setproctitle` and any redirection.
"""

import hashlib
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

STACK_SIGNAL = signal.SIGUSR2
_DUMP_SECONDS = 5
_LEAVE_SECONDS = 10
_EXIT_SECONDS = 60
_FRAMES = 6
_DUMP_END = re.compile(r" in <module>\n|\n  \.\.\.\n")  # the main thread's oldest frame, or a cut
_IDLE = re.compile(r"/ray/|/lib/python[\d.]+/(?!site-packages|dist-packages)")


class ProcessReport(NamedTuple):
    state: Literal["running", "stopped", "gone", "unreachable"]
    stack: str = ""  # the innermost frames; the log has those of every thread


def mark_as(actor_id: str) -> None:
    """Under a hard limit, which is rare, the actor stays unmarked, and Ray alone ends it."""
    process = psutil.Process()
    if sys.platform == "linux" and process.rlimit(psutil.RLIMIT_LOCKS)[1] == psutil.RLIM_INFINITY:
        process.rlimit(psutil.RLIMIT_LOCKS, (_mark(actor_id), psutil.RLIM_INFINITY))


def examine(actors: list[tuple[int, str, Path]]) -> list[ProcessReport]:
    """Each is given by its process id, its actor id and its log."""
    return [_examine(*actor) for actor in actors]


def end(actors: list[tuple[int, str]]) -> None:
    """Each is given by its process id and its actor id. This returns once their memory is free.

    Ray has told them to exit. It prints an alarm for one that is killed before it has said so.
    """
    leaving = [each for pid, actor_id in actors for each in _marked_processes(actor_id) if each.pid == pid]
    _wait_while(
        lambda: any(_status(each) not in (None, psutil.STATUS_STOPPED) for each in leaving), _LEAVE_SECONDS
    )
    marked = [process for _, actor_id in actors for process in _marked_processes(actor_id)]
    for process in marked:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _wait_while(lambda: any(map(_status, marked)), _EXIT_SECONDS)


def _examine(pid: int, actor_id: str, log: Path) -> ProcessReport:
    marked = {process.pid: process for process in _marked_processes(actor_id)}
    if pid not in marked:  # It may still be importing, with no mark and no handler for the signal.
        with suppress(psutil.NoSuchProcess):
            if status := _status(psutil.Process(pid)):
                return ProcessReport("stopped" if status == psutil.STATUS_STOPPED else "running")
        return ProcessReport("gone")
    if psutil.STATUS_STOPPED in map(_status, marked.values()):
        return ProcessReport("stopped")
    return ProcessReport("running", _busiest_stack(_dump_stacks(marked[pid], log)))


def _dump_stacks(process: psutil.Process, log: Path) -> str:
    """They are written word by word, with the main thread last, and a busy machine may pause that."""
    size = log.stat().st_size

    def written() -> str:
        with log.open("rb") as file:
            file.seek(size)
            return file.read().decode(errors="replace")

    with suppress(psutil.NoSuchProcess):
        process.send_signal(STACK_SIGNAL)
    _wait_while(lambda: bool(_status(process)) and not _DUMP_END.search(written()), _DUMP_SECONDS)
    time.sleep(0.05)  # Another thread's stack may end alike.
    return written()


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def _busiest_stack(dump: str) -> str:
    """Idle threads are within Python's library or Ray. Of equal ones, the main thread comes last."""
    threads = [re.findall(r'File "(.*)", line (\d+) in (.*)', thread) for thread in dump.split("\n\n")]
    frames = max(reversed(threads), key=lambda own: sum(not _IDLE.search(file) for file, *_ in own))[:_FRAMES]
    return " < ".join(f"{name} ({Path(file).name}:{line})" for file, line, name in frames)


def _mark(actor_id: str) -> int:
    return int.from_bytes(hashlib.sha256(actor_id.encode()).digest()[:7])


def _marked_processes(actor_id: str) -> list[psutil.Process]:
    found, mark = [], _mark(actor_id)
    for process in psutil.process_iter() if sys.platform == "linux" else ():
        with suppress(psutil.Error):
            if process.rlimit(psutil.RLIMIT_LOCKS)[0] == mark:
                found.append(process)
    return found


def _status(process: psutil.Process) -> str | None:
    with suppress(psutil.NoSuchProcess):
        if (status := process.status()) != psutil.STATUS_ZOMBIE:
            return status
    return None
