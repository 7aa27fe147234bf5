"""Tools and environments run in a process that can be killed, so that one episode's crash costs no other.

All episodes share one process. If it dies or freezes, each call that was under way is tried alone, which
shows the one at fault. An environment that has lost its process is rebuilt by playing its episode again.
"""

import asyncio
import math
import socket
from contextlib import suppress
from dataclasses import dataclass, field

from paceline.protocol.episodes import Action, EnvironmentSetup, EpisodeStart, StepResult
from paceline.workers.episodes.environment_worker import MAX_CALLS, EnvironmentWorker, tool_results
from paceline.workers.rewards.process import (
    ProcessLost,
    UserProcess,
    framed,
    load_or_refuse,
    read_message,
    serve_together,
)

_AT_ONCE = 256
_ALONE_AT_ONCE = 8
_GRACE_SECONDS = 5  # for a process to report its own timeout
Request = EpisodeStart | Action | str  # An episode's name ends it.


@dataclass
class _Environment:
    history: list[tuple[EpisodeStart | Action, StepResult]] = field(default_factory=list)
    process: UserProcess | None = None  # that holds its instance


class IsolatedWorker:
    """It has the methods of `EnvironmentWorker`."""

    def __init__(self, setup: EnvironmentSetup) -> None:
        self._setup = setup
        self._environments: dict[str, _Environment] = {}  # by episode
        self._shared: UserProcess | None = None
        self._spare: list[UserProcess] = []
        self._starting = asyncio.Lock()
        self._slots, self._slots_alone = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_ALONE_AT_ONCE)

    async def start(self) -> None:
        await self._shared_process()

    async def close(self) -> None:
        await asyncio.gather(*(process.end() for process in (self._shared, *self._spare) if process))

    async def begin(self, start: EpisodeStart) -> StepResult:
        self._environments[start.episode] = environment = _Environment()
        return await self._play(start, environment)

    async def step(self, action: Action) -> StepResult:
        return await self._play(action, None if action.calls else self._environments[action.episode])

    async def end(self, episode: str) -> None:
        async with self._slots:
            await self._release(episode, self._environments.pop(episode))

    async def _play(self, request: EpisodeStart | Action, environment: _Environment | None) -> StepResult:
        async with self._slots:
            with suppress(ProcessLost):
                return await self._play_in(await self._shared_process(), request, environment)
        async with self._slots_alone:
            self._spare = [process for process in self._spare if process.is_usable]
            process = self._spare.pop() if self._spare else await self._new_process()
            try:
                step_result = await self._play_in(process, request, environment)
            except ProcessLost as lost:
                return self._failure(request, lost)
            if environment:  # Its next step goes back to the shared process.
                await self._release(request.episode, environment)
            self._spare.append(process)
            return step_result

    async def _play_in(
        self, process: UserProcess, request: EpisodeStart | Action, environment: _Environment | None
    ) -> StepResult:
        if environment is None:
            return await self._ask(process, request)
        if environment.process is not process:
            environment.process = process
            for earlier, step_result in environment.history:
                again = await self._ask(process, earlier)
                if again.model_copy(update={"seconds": step_result.seconds}) != step_result:
                    error = "the environment lost its process, and answered differently when it was rebuilt"
                    return StepResult(is_over=True, error=error, is_at_fault=False)
        environment.history.append((request, step_result := await self._ask(process, request)))
        return step_result

    async def _release(self, episode: str, environment: _Environment) -> None:
        process, environment.process = environment.process, None
        if process:
            with suppress(ProcessLost):
                await self._ask(process, episode)

    async def _ask(self, process: UserProcess, request: Request) -> StepResult:
        calls = 2 if isinstance(request, EpisodeStart) else 1  # The constructor comes before `reset`.
        if isinstance(request, Action) and request.calls:
            calls = min(len(request.calls), MAX_CALLS)
        return await process.call(request, calls * self._setup.seconds, _GRACE_SECONDS)

    def _failure(self, request: EpisodeStart | Action, lost: ProcessLost) -> StepResult:
        outcome, seconds = lost.outcome, self._setup.seconds
        problem = f"gave no result within {seconds:g} s" if outcome.timed_out else outcome.error
        if isinstance(request, Action) and request.calls:
            results = [(f"Error: a tool of this turn {problem}", True)] * len(
                calls := request.calls[:MAX_CALLS]
            )
            return tool_results(calls, results).model_copy(
                update={"seconds": seconds if outcome.timed_out else 0.0}
            )
        return StepResult(is_over=True, error=f"the environment {problem}", traceback=outcome.traceback)

    async def _shared_process(self) -> UserProcess:
        async with self._starting:
            if self._shared is None or not self._shared.is_usable:
                self._shared = await self._new_process()
            return self._shared

    async def _new_process(self) -> UserProcess:
        process = UserProcess(__name__, memory_gib=math.inf)
        await process.load(self._setup, "the tools and the environment", self._setup.start_seconds)
        return process


def serve(channel: socket.socket) -> None:
    """This runs within the process, until its owner hangs up."""
    with channel.makefile("rb") as incoming:
        setup: EnvironmentSetup = read_message(incoming)
    worker = load_or_refuse(channel, lambda: EnvironmentWorker(setup))
    channel.sendall(framed(None))

    async def answer(request: Request) -> StepResult:
        if isinstance(request, str):
            await worker.end(request)
            return StepResult()
        return await (worker.begin(request) if isinstance(request, EpisodeStart) else worker.step(request))

    asyncio.run(serve_together(channel, answer))
