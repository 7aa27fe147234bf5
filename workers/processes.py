"""Looking into and ending an actor's processes from beside them, which works when the actor itself does not.

An actor's children inherit its log as their standard error, so that finds them even after it has died.
"""

import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

STACK_SIGNAL = signal.SIGUSR2
_DUMP_SECONDS = 2
_EXIT_SECONDS = 60
_FRAMES = 6


class Finding(NamedTuple):
    state: Literal["running", "stopped", "gone", "unreachable"]
    stack: str = ""  # the innermost frames; the log has those of every thread


def examine(actors: list[tuple[int, Path]]) -> list[Finding]:
    return [_examine(pid, log) for pid, log in actors]


def end(logs: list[Path]) -> None:
    """Returns once their memory is free."""
    family = [process for log in logs for process in _writers(log)]
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(_status(process) for process in family) and time.monotonic() < deadline:
        time.sleep(0.05)


def _examine(pid: int, log: Path) -> Finding:
    family = {process.pid: process for process in _writers(log)}
    if pid not in family:
        return Finding("gone")
    if psutil.STATUS_STOPPED in map(_status, family.values()):
        return Finding("stopped")
    size, deadline = log.stat().st_size, time.monotonic() + _DUMP_SECONDS
    with suppress(psutil.NoSuchProcess):
        family[pid].send_signal(STACK_SIGNAL)
    while log.stat().st_size == size and time.monotonic() < deadline:
        time.sleep(0.02)
    time.sleep(0.05)
    with log.open("rb") as file:
        file.seek(size)
        return Finding("running", _busiest_stack(file.read().decode(errors="replace")))


def _busiest_stack(dump: str) -> str:
    """Idle threads have short stacks. Of equal ones, the main thread's comes last."""
    threads = [re.findall(r'File "(.*)", line (\d+) in (.*)', thread) for thread in dump.split("\n\n")]
    frames = max(reversed(threads), key=len)[:_FRAMES]
    return " < ".join(f"{name} ({Path(file).name}:{line})" for file, line, name in frames)


def _writers(log: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if Path(f"/proc/{process.pid}/fd/2").samefile(log):
                found.append(process)
    return found


def _status(process: psutil.Process) -> str | None:
    with suppress(psutil.NoSuchProcess):
        if (status := process.status()) != psutil.STATUS_ZOMBIE:
            return status
    return None
