"""The environment worker answers a model's turns with the job's tools, and one environment per episode."""

import math
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from pydantic import ValidationError

from paceline.protocol.episodes import Action, EnvironmentSetup, EpisodeStart, StepResult, ToolCall, Turn
from paceline.protocol.errors import suggestion
from paceline.protocol.redaction import redact
from paceline.workers.episodes.environment import EnvironmentClass, checked_start, checked_step
from paceline.workers.episodes.time_limit import Caller, OutOfTime
from paceline.workers.episodes.tools import as_observation, describe_arguments, load_tools
from paceline.workers.rewards.function import printable
from paceline.workers.runtime.plugins import describe_failure

MAX_CALLS = 16  # in one turn
MAX_CHARACTERS = 2**20  # of one observation


class EnvironmentWorker:
    """A failing tool is the model's to cope with. A failing environment fails its episode."""

    def __init__(self, setup: EnvironmentSetup) -> None:
        self._tools, self._seconds = load_tools(setup.tools), setup.seconds
        self._class = EnvironmentClass.load(setup.environment) if setup.environment else None
        self._environments: dict[str, Any] = {}  # by episode, like the next
        self._callers: dict[str, Caller] = {}

    async def begin(self, start: EpisodeStart) -> StepResult:
        assert self._class is not None
        self._callers[start.episode] = caller = Caller(self._seconds)
        try:
            arguments = self._class.arguments(start.row, start.seed, "a row")
            self._environments[start.episode] = environment = await self._call(self._class.kind, caller)
            first = checked_start(await self._call(partial(environment.reset, **arguments), caller))
        except Exception as error:
            return self._failure("reset", error)
        return StepResult(turns=[_turn("user", first)] if first else [])

    async def step(self, action: Action) -> StepResult:
        started = time.monotonic()
        step_result = await self._step(action)
        return step_result.model_copy(update={"seconds": time.monotonic() - started})

    async def _step(self, action: Action) -> StepResult:
        if action.calls:
            calls = action.calls[:MAX_CALLS]
            if len(action.calls) > MAX_CALLS:
                calls.append(
                    ToolCall(problem=f"a turn may hold {MAX_CALLS} calls, and the others were not run")
                )
            results = [await self._use_tool(call) for call in calls]  # In order: one may build on another.
            return tool_results(calls, results)
        try:
            step = partial(self._environments[action.episode].step, action.text)
            observation, reward, is_over = checked_step(await self._call(step, self._callers[action.episode]))
        except Exception as error:
            return self._failure("step", error)
        if not math.isfinite(reward):  # As from a reward, it leaves the sample unscored.
            return StepResult(
                is_over=True, error=f"the environment gave the reward {reward}", is_at_fault=False
            )
        return StepResult(
            turns=[_turn("user", observation)] if observation or not is_over else [],
            reward=reward,
            is_over=is_over,
        )

    async def end(self, episode: str) -> None:
        with closing(self._callers.pop(episode)) as caller, suppress(Exception):  # Its reward is in already.
            if close := getattr(self._environments.pop(episode, None), "close", None):
                await self._call(close, caller)

    async def _use_tool(self, call: ToolCall) -> tuple[str, bool]:
        """Return what the model is told, and whether the call failed."""
        if call.problem:
            problem = f"the tool call is malformed: {call.problem}"
        elif call.name not in self._tools:
            problem = f"there is no tool '{call.name:.80}'; {suggestion(call.name[:80], self._tools)}"
        else:
            try:
                return as_observation(
                    await self._call(partial(self._tools[call.name].function, **call.arguments))
                ), False
            except ValidationError as error:
                problem = f"bad arguments: {describe_arguments(error)}"
            except OutOfTime as error:
                problem = str(error)
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
        return redact(f"Error: {problem}"), True  # The model would read a key in it, and might learn it.

    async def _call(self, function: Callable[[], Any], caller: Caller | None = None) -> Any:
        if caller:
            return await caller.call(function)
        with closing(Caller(self._seconds)) as own:
            return await own.call(function)

    def _failure(self, method: str, error: Exception) -> StepResult:
        assert self._class is not None
        message = f"{self._class.kind.__name__}.{method} raised {describe_failure(error, self._class.file)}"
        trace = "".join(traceback.format_exception(error))
        return StepResult(is_over=True, error=printable(message, 1000), traceback=printable(trace, 8000))


def tool_results(calls: list[ToolCall], results: list[tuple[str, bool]]) -> StepResult:
    """Each result is what the model is told, and whether its call failed."""
    turns = [
        _turn("tool", text) | {"name": call.name} for call, (text, _) in zip(calls, results, strict=True)
    ]
    return StepResult(turns=turns, failed_calls=sum(has_failed for _, has_failed in results))


def _turn(role: str, text: str) -> Turn:
    return {"role": role, "content": text[:MAX_CHARACTERS].encode(errors="replace").decode()}
