"""The bodies that the gateway takes.

Keys that would change the sampling distribution, such as `temperature`, `top_p` and `response_format`, are
ignored with all unknown ones: an agent must run unchanged, and the trainer scores the job's distribution.
"""

from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from paceline.protocol.config.rollout import StopString
from paceline.protocol.config.spec import as_list
from paceline.protocol.episodes import ToolCall, Turn
from paceline.services.controller.rollout.gateway.errors import Refusal

MAX_MESSAGES = 10_000
Model = TypeVar("Model", bound=BaseModel)


class _Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave unset."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class _Function(_Body):
    name: str = Field(min_length=1, max_length=128)
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class _Tool(_Body):
    type: Literal["function"] = "function"
    function: _Function


class _StreamOptions(_Body):
    include_usage: bool = False


class _Sampling(_Body):
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = Field([], max_length=16)


class ChatRequest(_Sampling):
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)  # Only new ones are read.
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: str | dict[str, Any] = "auto"
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    logprobs: bool = False
    return_token_ids: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    response_format: Any = {"type": "text"}

    def unenforced_keys(self) -> set[str]:
        """An agent may rely on these to constrain the reply."""
        is_set = {
            "response_format": self.response_format != {"type": "text"},
            "tool_choice": self.tool_choice not in ("auto", "none"),
        }
        return {key for key in is_set if is_set[key]}


class _SamplingParams(_Sampling):
    stop_token_ids: list[int] = Field([], max_length=256)


class GenerateRequest(_Body):
    """This is vLLM's request for ids in and ids out."""

    token_ids: list[int] = Field(min_length=1)
    sampling_params: _SamplingParams = _SamplingParams()
    stream: Literal[False] = False
    features: None = None  # images, like the next
    content_parts: None = None


class _TextPart(_Body):
    type: Literal["text"]
    text: str


class _CalledFunction(_Body):
    name: str
    arguments: str | dict[str, Any] = {}


class _MadeCall(_Body):
    id: str = ""
    function: _CalledFunction

    def as_message(self) -> dict[str, Any]:
        """Templates take arguments as an object. Text that holds none stays text."""
        message = {"type": "function", "function": {"name": self.function.name, "arguments": ""}}
        if isinstance(self.function.arguments, str):
            message["function"] = self.function.model_dump()
        with suppress(ValueError, RecursionError):
            message = ToolCall.checked(self.function.name, self.function.arguments).as_message()
        return message | {"id": self.id}


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_TextPart], BeforeValidator(_as_parts)] = []
    reasoning_content: str = ""
    tool_calls: list[_MadeCall] = []
    tool_call_id: str = ""
    name: str = ""


def parsed(model: type[Model], value: Any, *where: str | int) -> Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, (*where, *first["loc"])))[:200]
        raise Refusal(400, f"{param or 'The body'}: {first['msg']}", "invalid_value", param or None) from None


def read_messages(messages: list[Any], known: list[Turn]) -> list[Turn]:
    """Return the messages as chat templates take them. `known` holds the first ones, read earlier."""
    turns = list(known)
    names: dict[str, str] = {}  # of the tools, by the ids of the latest calls
    for earlier in reversed(turns):
        if earlier["role"] != "tool":
            names = _names_of_calls(earlier)
            break
    for place in range(len(known), len(messages)):
        message = parsed(_Message, messages[place], "messages", place)
        role = "system" if message.role == "developer" else message.role
        turn: Turn = {"role": role, "content": "\n".join(part.text for part in message.content)}
        if role == "tool":
            name = names.get(message.tool_call_id, message.name)
            turn |= {"name": name, "tool_call_id": message.tool_call_id}
        if role == "assistant":
            if message.reasoning_content:
                turn["reasoning_content"] = message.reasoning_content
            if message.tool_calls:
                turn["tool_calls"] = [call.as_message() for call in message.tool_calls]
            names = _names_of_calls(turn)
        turns.append(turn)
    return turns


def _names_of_calls(turn: Turn) -> dict[str, str]:
    return {call["id"]: call["function"]["name"] for call in turn.get("tool_calls", ())}
