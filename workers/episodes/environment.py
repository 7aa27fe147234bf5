"""In a user's environment class, `reset` begins an episode.

Then either `step` answers each turn, or the public methods are tools, as in TRL's `environment_factory`.
"""

import inspect
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import JsonValue, TypeAdapter

from paceline.protocol.episodes import Turn
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.episodes.tools import Tool
from paceline.workers.rewards.signature import Signature
from paceline.workers.runtime.plugins import load_function

MAX_CHARACTERS = 2**20  # of one message, and of the attributes that rewards see
MAX_MESSAGES = 64  # of one observation
_NOT_TOOLS = ("reset", "get_reward", "close")
_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)


class EnvironmentClass:
    def __init__(self, reference: str, options: dict[str, Any]) -> None:
        self._factory, (self.file, _, self.name) = load_function(reference), reference.rpartition(":")
        title = f"rollout.environment: {self.name}"
        kind = self._factory.func if isinstance(self._factory, partial) else self._factory
        if not isinstance(kind, type) or not callable(getattr(kind, "reset", None)):
            raise BadInput(f"{title} must be a class with a method 'reset', or a functools.partial of one")
        signature = Signature.of(partial(self._factory), title)
        self.options = signature.typed(signature.accepted(options), title)
        if missing := signature.required - self.options.keys():
            raise BadInput(f"{title}() needs '{min(missing)}'; give it in rollout.options")
        self._reset = Signature.of(_bound(kind, "reset"), f"{title}.reset")
        self.has_step = _answers_turns(kind, title)
        self.has_get_reward = not self.has_step and hasattr(kind, "get_reward")
        self.tools = [] if self.has_step else _tools_of(kind)
        if not (self.has_step or self.tools or self.has_get_reward):
            raise BadInput(f"{title} must be a class with a method 'step', or with methods that are tools")

    def create(self) -> Any:
        return self._factory(**deepcopy(self.options))

    def arguments(self, row: Row, seed: int, where: str) -> dict[str, Any]:
        """Returns the arguments for `reset`. As in TRL, a class without `step` gets the row as written."""
        offered = row_fields(row, seed) | ({} if self.has_step else row.as_written)
        return arguments_for(self._reset, offered, f"{where}: {self.name}.reset")


def row_fields(row: Row, seed: int) -> dict[str, Any]:
    answer = {} if row.answer is None else {"answer": row.answer}
    return {"seed": seed} | row.columns | {"prompt": row.prompt} | answer


def arguments_for(signature: Signature, offered: dict[str, Any], title: str) -> dict[str, Any]:
    if missing := signature.required - offered.keys():
        raise BadInput(
            f"{title} needs '{min(missing)}', which this row lacks "
            f"(it offers: {', '.join(sorted(offered)):.300})"
        )
    return signature.accepted(offered)


def checked_start(result: Any) -> list[Turn]:
    return _messages(result, "reset", ("system", "user", "assistant")) if result else []


def checked_step(result: Any) -> tuple[list[Turn], float, bool]:
    match result:
        case (observation, reward, is_over) if hasattr(reward, "__float__"):
            # An assistant's message would pass for the model's own reply when the episode is scored.
            roles = ("system", "user", "tool")
            turns = [] if is_over and not observation else _messages(observation, "step", roles)
            return turns, float(reward), bool(is_over)
    raise TypeError(f"'step' must return (text, a reward, whether it is over), not {result!r:.80}")


def public_attributes(environment: object) -> dict[str, Any]:
    """Returns those that JSON can hold, since they travel to the rewards' processes."""
    attributes, room = {}, MAX_CHARACTERS
    for name in dir(environment):
        if not name.startswith("_"):
            with suppress(Exception):  # A property may raise anything.
                value = getattr(environment, name)
                value = _JSON.validate_python(value.tolist() if hasattr(value, "tolist") else value)
                if (size := len(_JSON.dump_json(value))) <= room:
                    attributes[name], room = value, room - size
    return attributes


def turn_of(role: str, text: str) -> Turn:
    return {"role": role, "content": text[:MAX_CHARACTERS].encode(errors="replace").decode()}


def _messages(observation: Any, method: str, roles: tuple[str, ...]) -> list[Turn]:
    if (text := _text_of(observation)) is not None:
        return [turn_of("user", text)]
    messages = [observation] if isinstance(observation, dict) else observation
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise TypeError(
            f"'{method}' must give text, or 1 to {MAX_MESSAGES} messages, not {observation!r:.80}"
        )
    turns = []
    for message in messages:
        text = _text_of(message.get("content")) if isinstance(message, dict) else None
        if text is None or message.get("role") not in roles:
            raise TypeError(
                f"a message from '{method}' needs text as 'content', and one of the roles "
                f"{', '.join(roles)}: {message!r:.80}"
            )
        turns.append(turn_of(message["role"], text))
    return turns


def _text_of(content: Any) -> str | None:
    """Content is text, or a list of parts that are all text."""
    if isinstance(content, list) and content:
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        return "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    return content if isinstance(content, str) else None


def _answers_turns(kind: type, title: str) -> bool:
    """A TRL class may have a tool that is called `step`. Such a one returns text."""
    if not callable(getattr(kind, "step", None)):
        return False
    signature = inspect.signature(_bound(kind, "step"))
    if signature.return_annotation in (str, "str"):
        return False
    try:
        signature.bind("action")
    except TypeError:
        raise BadInput(f"{title}.step takes one argument: the model's text") from None
    return True


def _tools_of(kind: type) -> list[Tool]:
    return [
        Tool(name, function, {}, takes_self=_takes_self(kind, name))
        for name, function in inspect.getmembers(kind, inspect.isfunction)
        if not name.startswith("_") and name not in _NOT_TOOLS
    ]


def _takes_self(kind: type, name: str) -> bool:
    return not isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod)


def _bound(kind: type, name: str) -> Any:
    """Returns something with the signature that the method has on an instance."""
    return partial(getattr(kind, name), None) if _takes_self(kind, name) else getattr(kind, name)
