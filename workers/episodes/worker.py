"""This runs within an episode's process. It plays one episode at a time, and makes one call per request."""

import math
import os
import socket
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any, Literal

from paceline.protocol.episodes import (
    Action,
    AgentResult,
    AgentStart,
    EnvironmentSetup,
    EpisodeStart,
    StepResult,
    ToolCall,
)
from paceline.protocol.errors import suggestion
from paceline.protocol.redaction import redact
from paceline.workers.episodes.agents import CommandFailed
from paceline.workers.episodes.caller import Caller, OutOfTime
from paceline.workers.episodes.environment import checked_start, checked_step, public_attributes, turn_of
from paceline.workers.episodes.loading import EpisodeCode
from paceline.workers.episodes.tools import BadArguments, as_observation
from paceline.workers.rewards.conventions import outcome_of
from paceline.workers.rewards.function import printable
from paceline.workers.rewards.process import framed, read_message
from paceline.workers.runtime.plugins import describe_failure

Request = EpisodeStart | Action | ToolCall | Literal["score", "close"]
_PACKAGE = str(Path(__file__).parent)


class EpisodeWorker:
    """A failing tool is the model's to cope with. A failing environment or agent fails its episode."""

    def __init__(self, code: EpisodeCode, setup: EnvironmentSetup) -> None:
        self._code, self._caller = code, Caller(setup.seconds)
        self._environment: Any = None
        self._has_failed = False

    def serve(self, channel: socket.socket) -> None:
        channel.sendall(framed(os.getpid()))
        with channel.makefile("rb") as incoming:
            while True:
                self._caller.wait_for(channel)
                key, request = read_message(incoming)
                channel.sendall(framed((key, self._answer(request))))

    def _answer(self, request: Request) -> StepResult | AgentResult | bool:
        match request:
            case AgentStart():
                return self._play(request)
            case EpisodeStart():
                return self._begin(request)
            case Action():
                return self._step(request.text)
            case ToolCall():
                return self._use_tool(request)
            case "score":
                return self._score()
            case "close":
                return self._close()

    def _play(self, start: AgentStart) -> AgentResult:
        agent = self._code.agent
        assert agent is not None
        has_returned = False
        try:
            returned = self._caller.call(partial(agent.play, start))
            has_returned = True
            outcome = outcome_of(returned)
        except Exception as error:
            self._has_failed, trace = True, _trace(error)
            if isinstance(error, OutOfTime):
                problem, has_raised = f"gave {error} (rollout.episode_seconds)", False
            elif isinstance(error, CommandFailed):
                problem, trace, has_raised = str(error), printable(error.errors, 8000), error.has_raised
            else:
                problem, has_raised = f"raised {describe_failure(error, agent.file)}", not has_returned
            message = printable(f"the agent {problem}", 1000)
            return AgentResult(error=message, traceback=trace, has_raised=has_raised)
        if not math.isfinite(outcome.value or 0):
            return AgentResult(error=f"the agent gave the reward {outcome.value}", is_at_fault=False)
        return AgentResult(score=outcome.value, parts=dict(outcome.extras))

    def _begin(self, start: EpisodeStart) -> StepResult:
        kind = self._code.environment
        assert kind is not None

        def reset() -> Any:
            arguments = kind.arguments(start.row, start.seed, "a row")
            self._environment = kind.create()
            return self._environment.reset(**arguments)

        try:
            return StepResult(turns=checked_start(self._caller.call(reset)))
        except Exception as error:
            return self._failure("reset", error)

    def _step(self, text: str) -> StepResult:
        assert self._code.environment is not None
        if not self._code.environment.has_step:
            return StepResult(is_over=True)
        try:
            turns, reward, is_over = checked_step(self._caller.call(partial(self._environment.step, text)))
        except Exception as error:
            return self._failure("step", error)
        return _if_finite(StepResult(turns=turns, reward=reward, is_over=is_over))

    def _use_tool(self, call: ToolCall) -> StepResult:
        if call.name not in (tools := self._code.tools):
            return tool_failure(
                call, f"there is no tool '{call.name:.80}'; {suggestion(call.name[:80], tools)}"
            )
        try:
            result = self._caller.call(partial(tools[call.name].call, call.arguments, self._environment))
            return StepResult(turns=[turn_of("tool", as_observation(result)) | {"name": call.name}])
        except BadArguments as error:
            return tool_failure(call, f"bad arguments: {error}")
        except OutOfTime as error:
            return tool_failure(call, str(error), _trace(error))
        except Exception as error:
            return tool_failure(call, f"{type(error).__name__}: {error}", _trace(error))

    def _score(self) -> StepResult:
        """A class without `step` gives its reward at the end, or leaves it to rewards that read its state."""
        kind = self._code.environment
        assert kind is not None
        if kind.has_step or self._has_failed:
            return StepResult()
        try:
            reward = (
                float(self._caller.call(self._environment.get_reward) or 0) if kind.has_get_reward else 0.0
            )
            attributes = self._caller.call(partial(public_attributes, self._environment))
        except Exception as error:
            return self._failure("get_reward", error)
        return _if_finite(StepResult(reward=reward, attributes=attributes))

    def _close(self) -> bool:
        """Returns whether this process may play another episode."""
        environment, self._environment = self._environment, None
        if hasattr(environment, "close"):
            try:
                self._caller.call(environment.close)
            except Exception as error:  # Its reward is in already.
                failure = self._failure("close", error)
                print(f"{failure.error}\n{failure.traceback}", file=sys.stderr)
        is_clean = self._caller.end_episode()
        if self._code.agent and self._code.agent.has_key_in_process:
            return False  # A client that it keeps, such as the SDK's module-level one, holds the dead key.
        return is_clean and not (self._has_failed or self._caller.was_interrupted)

    def _failure(self, method: str, error: Exception) -> StepResult:
        kind = self._code.environment
        assert kind is not None
        self._has_failed = True
        if isinstance(error, OutOfTime):
            problem = f"gave {error} (rollout.call_seconds)"
        else:
            problem = f"raised {describe_failure(error, kind.file)}"
        message = printable(f"{kind.name}.{method} {problem}", 1000)
        return StepResult(is_over=True, error=message, traceback=_trace(error))


def tool_failure(call: ToolCall, problem: str, trace: str | None = None) -> StepResult:
    told = redact(f"Error: {problem}")  # The model would read a key in it, and might learn it.
    return StepResult(turns=[turn_of("tool", told) | {"name": call.name}], failed_calls=1, traceback=trace)


def _if_finite(result: StepResult) -> StepResult:
    """As from a reward function, NaN leaves the sample unscored."""
    if math.isfinite(result.reward):
        return result
    return StepResult(
        is_over=True, error=f"the environment gave the reward {result.reward}", is_at_fault=False
    )


def _trace(error: Exception) -> str:
    """Formats the traceback without this package's frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
    return printable("".join(report.format()), 8000)
