"""Each episode in flight has a process of its own, so that its hang or crash costs no other.

A call that runs out of time is interrupted, which keeps the episode's state. If that does not stop it, its
process is killed. A process plays another episode only if the last ended cleanly and left nothing running.
"""

import asyncio
import math
import resource
import sys
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from paceline.protocol.episodes import (
    Action,
    AgentResult,
    AgentStart,
    EnvironmentSetup,
    EpisodeStart,
    StepResult,
    ToolCall,
    Turn,
)
from paceline.protocol.errors import BadInput
from paceline.workers.episodes.caller import INTERRUPT
from paceline.workers.episodes.program_files import digest_now, program_digests
from paceline.workers.episodes.worker import Request, tool_failure
from paceline.workers.rewards.calls import Outcome
from paceline.workers.rewards.function import printable
from paceline.workers.rewards.process import ProcessLost, UserProcess

MAX_CALLS = 16  # in one turn
_GRACE_SECONDS = 5  # for an interrupted call to clean up
_IDLE_LOOKS = 3  # One may fall into a moment's wait for a pipe or the disk.
_STARTS_AT_ONCE = 16  # Each waits in the fork server's socket, whose buffer is small.
_SERVER = "paceline.workers.episodes.fork_server"
_WHAT = "the agent, tools or environment"
Result = TypeVar("Result")


class _Fork(NamedTuple):
    process: UserProcess
    handle: psutil.Process


@dataclass
class _Episode:
    fork: _Fork | None = None  # from its first call on
    work: asyncio.Task[Any] | None = None
    extension: float = 0.0  # seconds that its call has yet to be given
    ending: asyncio.Future[None] = field(default_factory=asyncio.Future)


class EpisodePool:
    def __init__(self, setup: EnvironmentSetup) -> None:
        self._setup = setup
        self._episodes: dict[str, _Episode] = {}
        self._server: UserProcess | None = None
        self._idle: list[_Fork] = []
        command = setup.agent.command if setup.agent else None
        # This node may have other files of the program than the one on which the job was planned.
        planned = {file: digest for file, digest in setup.program_digests.items() if Path(file).exists()}
        self._program_digests = program_digests(command or []) | planned
        self._starting_server, self._starts = asyncio.Lock(), asyncio.Semaphore(_STARTS_AT_ONCE)

    async def start(self) -> None:
        """Raises `BadInput` if the code cannot be loaded."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # Each episode takes two descriptors, and the usual soft limit is 1,024.
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._idle.append(await self._new_fork())

    async def close(self) -> None:
        await asyncio.gather(*map(self.end, list(self._episodes)))
        await asyncio.gather(*(fork.process.end() for fork in self._idle))
        if self._server:
            await self._server.end()

    async def play(self, start: AgentStart) -> AgentResult:
        if changed := self._changed_file():
            return AgentResult(changed_file=changed)
        self._episodes[start.episode] = episode = _Episode()
        try:
            result = await _as_work_of(episode, self._call(episode, start))
        except ProcessLost as lost:
            result = AgentResult(**_failure("the agent", lost))
        # A program may load a file at any time.
        return result.model_copy(update={"changed_file": self._changed_file()})

    async def extend(self, name: str, seconds: float) -> None:
        """Gives an agent back the time that it has waited for the model."""
        if episode := self._episodes.get(name):
            episode.extension += seconds

    async def begin(self, start: EpisodeStart) -> StepResult:
        self._episodes[start.episode] = episode = _Episode()
        if not self._setup.environment:
            return StepResult()
        return await _as_work_of(episode, self._call_environment(episode, start))

    async def step(self, action: Action) -> StepResult:
        episode, started = self._episodes[action.episode], time.monotonic()
        work = (
            self._use_tools(episode, action.calls)
            if action.calls
            else self._call_environment(episode, action)
        )
        result = await _as_work_of(episode, work)
        return result.model_copy(update={"seconds": time.monotonic() - started})

    async def end(self, name: str) -> StepResult:
        """Stops whatever the episode still runs. When this returns, none of its processes is left."""
        if (episode := self._episodes.pop(name, None)) is None:
            return StepResult()
        episode.ending.set_result(None)
        if episode.work:
            await asyncio.wait([episode.work])
        if (fork := episode.fork) is None:
            return StepResult()
        closing = _Episode(fork)
        result = await self._call_environment(closing, "score") if self._setup.environment else StepResult()
        with suppress(ProcessLost):
            if closing.fork and await self._call(closing, "close"):
                self._idle.append(fork)
                return result
        await fork.process.end()
        return result

    def _changed_file(self) -> str | None:
        digests = self._program_digests
        return next((file for file in digests if digest_now(Path(file)) != digests[file]), None)

    async def _use_tools(self, episode: _Episode, calls: list[ToolCall]) -> StepResult:
        """They run in order, as one may build on another."""
        if len(calls) > MAX_CALLS:
            excess = ToolCall(problem=f"a turn may hold {MAX_CALLS} calls, and the others were not run")
            calls = [*calls[:MAX_CALLS], excess]
        turns, failed = list[Turn](), 0
        for call in calls:
            result = await self._use_tool(episode, call)
            if episode.ending.done():
                break
            turns, failed = turns + result.turns, failed + result.failed_calls
            if result.failed_calls:
                told = printable(result.turns[0]["content"], 1000)
                print(f"tool {call.name!r:.80} failed: {told!r}\n{result.traceback or ''}", file=sys.stderr)
            if result.is_over:
                return result.model_copy(update={"turns": turns, "failed_calls": failed})
        return StepResult(turns=turns, failed_calls=failed)

    async def _use_tool(self, episode: _Episode, call: ToolCall) -> StepResult:
        if call.problem:
            return tool_failure(call, f"the tool call is malformed: {call.problem}")
        try:
            return await self._call(episode, call)
        except ProcessLost as lost:
            failure = _failure(f"the tool '{call.name:.80}'", lost)
        result = tool_failure(call, failure["error"], failure["traceback"])
        # The environment's state was in that process.
        return result.model_copy(update=failure | {"is_over": True}) if self._setup.environment else result

    async def _call_environment(self, episode: _Episode, request: Request) -> StepResult:
        try:
            return await self._call(episode, request)
        except ProcessLost as lost:
            return StepResult(is_over=True, **_failure("the environment", lost))

    async def _call(self, episode: _Episode, request: Request) -> Any:
        """Raises `ProcessLost`, after which the episode has no process."""
        seconds = self._setup.seconds
        fork = episode.fork = episode.fork or await self._idle_fork()
        reply = asyncio.create_task(fork.process.call(request, math.inf))
        calls = 2 if type(request) is EpisodeStart else 1  # The constructor comes before `reset`.
        allowed = calls * seconds
        while allowed:
            await _wait_until_due([reply, episode.ending], fork.handle, allowed)
            allowed, episode.extension = episode.extension, 0.0
        deadline = time.monotonic() + _GRACE_SECONDS
        while not reply.done() and time.monotonic() < deadline:
            with suppress(psutil.Error):
                fork.handle.send_signal(INTERRUPT)
            await asyncio.wait([reply], timeout=0.1)
        try:
            if reply.cancel():
                outcome = await fork.process.end()
                raise ProcessLost(outcome._replace(error=f"gave no result within {seconds:g} s"))
            return reply.result()
        except ProcessLost:
            episode.fork = None
            raise

    async def _idle_fork(self) -> _Fork:
        while self._idle:
            if (fork := self._idle.pop()).process.is_usable:
                return fork
        try:
            return await self._new_fork()
        except (BadInput, OSError, psutil.Error) as error:
            raise ProcessLost(Outcome(error=f"got no process: {error}", is_at_fault=False)) from error

    async def _new_fork(self) -> _Fork:
        async with self._starts:
            async with self._starting_server:
                if self._server is None or not self._server.is_usable:
                    self._server = UserProcess.spawn(_SERVER, memory_gib=math.inf)
                    await self._server.load(self._setup, _WHAT, self._setup.start_seconds)
            process = self._server.fork()
            return _Fork(process, psutil.Process(await process.load(None, _WHAT, self._setup.start_seconds)))


async def _as_work_of(episode: _Episode, work: Coroutine[Any, Any, Result]) -> Result:
    """The work outlives a caller that is cancelled, so that `end` finds its process in a known state."""
    episode.work = task = asyncio.create_task(work)
    return await asyncio.shield(task)


async def _wait_until_due(ends: list[asyncio.Future[Any]], process: psutil.Process, seconds: float) -> None:
    """A call is not to blame for sharing the CPUs. While it can run, it goes on until it has had its time."""
    with suppress(psutil.Error):
        due, timeout, idle_looks = _cpu_seconds(process) + seconds, seconds, 0
        while not (await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))[0]:
            is_running, tree = process.status() == psutil.STATUS_RUNNING, [process]
            if not is_running:
                tree += await asyncio.to_thread(process.children, recursive=True)
            left = due
            for each in tree:
                with suppress(psutil.NoSuchProcess):
                    left -= _cpu_seconds(each)
                    is_running |= each.status() == psutil.STATUS_RUNNING
            idle_looks = 0 if is_running else idle_looks + 1
            if left <= 0 or idle_looks == _IDLE_LOOKS:
                return
            timeout = min(max(left, 0.1), 1) if is_running else 0.05


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def _failure(subject: str, lost: ProcessLost) -> dict[str, Any]:
    outcome = lost.outcome
    error = printable(f"{subject} {outcome.error}", 1000)
    return {"error": error, "traceback": outcome.traceback, "is_at_fault": outcome.is_at_fault}
