"""The controller exchanges these messages with the actor that runs agents, tools and environments."""

import json
from typing import Any, Self

from pydantic import Field

from paceline.protocol.config.rollout import AgentSpec
from paceline.protocol.messages import Message, Row

Turn = dict[str, Any]  # as chat templates take it


class EnvironmentSetup(Message):
    tools: list[str] = Field(default_factory=list)
    environment: str | None = None
    agent: AgentSpec | None = Field(None, repr=False)
    program_digests: dict[str, str] = Field(default_factory=dict)  # of its command's files, at the start
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    secrets: list[str] = Field(default_factory=list, repr=False)  # among the options and arguments
    seconds: float  # for each call of a tool, the environment or the agent
    memory_gib: float = 4
    start_seconds: float = 1800  # for a process to load them

    @property
    def functions(self) -> list[str]:
        agent = self.agent.function if self.agent else None
        return list(filter(None, (*self.tools, self.environment, agent)))


class EpisodeStart(Message):
    episode: str
    row: Row
    seed: int  # the same within a group, so that its episodes can be compared


class AgentStart(EpisodeStart):
    base_url: str
    api_key: str = Field(repr=False)
    model: str


class AgentResult(Message):
    score: float | None = None  # None leaves it to the job's rewards.
    parts: dict[str, float] = Field(default_factory=dict)  # the other numbers that it returned
    error: str | None = None
    traceback: str | None = None
    is_at_fault: bool = True
    has_raised: bool = False  # or, as a program, exited with an error; a hang or a crash is neither
    changed_file: str | None = None  # of its program, since the job started


class ToolCall(Message):
    name: str = ""
    arguments: dict[str, Any] = Field(default_factory=dict)
    problem: str | None = None  # why it could not be read

    @classmethod
    def checked(cls, name: str, arguments: Any) -> Self:
        """Raise `ValueError` for what no record could hold: half a character, or very deep nesting."""
        call = cls(name=name, arguments=json.loads(arguments) if isinstance(arguments, str) else arguments)
        if not name:
            raise ValueError("the call names no tool")
        # Records nest a call a few levels deep.
        cls.model_validate_json(cls(arguments={"": [[[call.arguments]]]}, name=name).model_dump_json())
        return call

    def as_message(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Action(Message):
    episode: str
    text: str
    calls: list[ToolCall] = Field(default_factory=list)


class StepResult(Message):
    turns: list[Turn] = Field(default_factory=list)
    reward: float = 0.0
    is_over: bool = False
    failed_calls: int = 0
    seconds: float = 0.0  # that its calls ran, without their time in the queue
    attributes: dict[str, Any] | None = None  # at the end, the public ones of a class without `step`
    error: str | None = None  # of the environment
    traceback: str | None = None
    is_at_fault: bool = True  # for the error, unless it lies outside the episode
