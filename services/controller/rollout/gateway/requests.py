"""The bodies that the gateway takes.

Keys that would change the sampling distribution, such as `temperature` and `top_p`, are ignored with all
unknown ones: an agent must run unchanged, and the trainer scores the job's distribution.
"""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, LiteralString, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from paceline.protocol.config.rollout import StopString
from paceline.protocol.config.spec import as_list
from paceline.protocol.episodes import ToolCall, Turn
from paceline.services.controller.rollout.gateway.errors import Refusal

MAX_MESSAGES = 10_000
# OpenAI's and vLLM's other ways to constrain a reply
_IGNORED_CONSTRAINTS = (
    *("logit_bias", "allowed_token_ids", "bad_words", "structured_outputs"),
    *("guided_json", "guided_choice", "guided_regex", "guided_grammar"),
)
Model = TypeVar("Model", bound=BaseModel)
_ONLY_TEXT: LiteralString = "The gateway takes only text, and no images, audio or files."


def _unsupported(problem: LiteralString) -> BeforeValidator:
    def refuse(given: Any) -> None:
        if given:
            raise PydanticCustomError("unsupported", problem)

    return BeforeValidator(refuse)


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


class _AllowedTools(_Body):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ToolSubset(_Body):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _JsonSchema(_Body):
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")


class _ResponseFormat(_Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema = Field(default_factory=_JsonSchema)

    @property
    def is_object(self) -> bool:
        return self.type != "text" and self.json_schema.definition.get("type", "object") == "object"

    @property
    def instruction(self) -> str:
        """As with OpenAI, the model is shown the schema. For `json_object`, the agent's prompt asks."""
        if not (schema := self.json_schema.definition):
            return ""
        return (
            f"\n\nAnswer only with JSON that follows this schema:\n{json.dumps(schema, ensure_ascii=False)}"
        )


class _StreamOptions(_Body):
    include_usage: bool = False


class _Sampling(_Body):
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = Field([], max_length=16)


class ChatRequest(_Sampling):
    model_config = ConfigDict(extra="allow")

    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)  # Only new ones are read.
    tools: list[_Tool] = Field([], max_length=128)
    tool_choice: Literal["auto", "none", "required"] | _Tool | _ToolSubset = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    logprobs: bool = False
    return_token_ids: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    response_format: _ResponseFormat = Field(default_factory=_ResponseFormat)
    functions: Annotated[None, _unsupported("This older form is not supported. Use 'tools'.")] = None

    def forced_tools(self) -> list[str]:
        """The reply must call one of these, if there are any."""
        match self.tool_choice:
            case "required":
                chosen = self.tools
            case _Tool():
                chosen = [self.tool_choice]
            case _ToolSubset(allowed_tools=allowed) if allowed.mode == "required":
                chosen = allowed.tools
            case _:
                return []
        names = list({tool.function.name for tool in chosen} & {tool.function.name for tool in self.tools})
        if not names:
            raise Refusal(400, "tool_choice needs its tool among 'tools'.", "invalid_value", "tool_choice")
        return names

    def warnings(self) -> set[str]:
        """Say where the agent asks for more than it gets."""
        others = self.model_extra or {}
        found = {f"the agent's {key} is ignored" for key in _IGNORED_CONSTRAINTS if others.get(key)}
        if self.response_format.type != "text":
            found.add("the agent's response_format guides the model, but a reply may still break it")
        if self.tool_choice not in ("auto", "none"):
            found.add("the agent's tool_choice is not enforced beyond the opening of a call")
        return found


class _SamplingParams(_Sampling):
    stop_token_ids: list[int] = Field([], max_length=256)


class GenerateRequest(_Body):
    """This is vLLM's request for ids in and ids out."""

    token_ids: list[int] = Field(min_length=1)
    sampling_params: _SamplingParams = _SamplingParams()
    stream: Literal[False] = False
    features: Annotated[None, _unsupported(_ONLY_TEXT)] = None
    content_parts: Annotated[None, _unsupported(_ONLY_TEXT)] = None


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
    parts = content if isinstance(content, list) else []
    if any(isinstance(part, dict) and part.get("type", "text") != "text" for part in parts):
        raise PydanticCustomError("unsupported", _ONLY_TEXT)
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
