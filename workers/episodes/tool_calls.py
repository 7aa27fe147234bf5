"""The ways in which models write tool calls. Each reader splits a turn into its text and its calls."""

import json
import re
from collections.abc import Callable
from typing import Any

from protocol.episodes import ToolCall

Schemas = list[dict[str, Any]]
Reader = Callable[[str, Schemas], tuple[str, list[ToolCall]]]
OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def tagged_json(text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """<tool_call>{"name": ..., "arguments": {...}}</tool_call>, as in Qwen2.5, Qwen3 and SmolLM3."""
    return _between_tags(text, _from_json)


def tagged_functions(text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>, as in Qwen3.5."""

    def call(body: str) -> ToolCall:
        if not (name := re.match(r"\s*<function=([^<>]+)>", body)):
            return ToolCall(problem="it has no <function=NAME>")
        return _typed(name[1], _pairs(body, "<parameter=", ">", "</parameter>"), schemas)

    return _between_tags(text, call)


def tagged_keys(text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>, as in GLM-4.5."""

    def call(body: str) -> ToolCall:
        pairs = _pairs(body, "<arg_key>", "<arg_value>", "</arg_value>")
        named = {key.partition("</arg_key>")[0]: value for key, value in pairs.items()}
        return _typed(body.partition("<arg_key>")[0].strip(), named, schemas)

    return _between_tags(text, call)


def bare_json(text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
    """A turn that is nothing but {"name": ..., "parameters": {...}}, as in Llama 3."""
    body = text.strip().removeprefix("<|python_tag|>")
    return ("", [_from_json(body)]) if body.startswith("{") and '"name"' in body else (text, [])


READERS: tuple[Reader, ...] = (tagged_json, tagged_functions, tagged_keys, bare_json)


def _between_tags(text: str, call: Callable[[str], ToolCall]) -> tuple[str, list[ToolCall]]:
    outside, *opened = text.split(OPEN)
    calls = []
    for part in opened:
        body, closed, after = part.partition(_CLOSE)
        calls.append(call(body) if closed else ToolCall(problem=f"it lacks {_CLOSE}"))
        outside += after
    return outside, calls


def _from_json(body: str) -> ToolCall:
    try:
        call = json.loads(body, strict=False)
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return _checked(ToolCall(name=call["name"], arguments=arguments))
    except json.JSONDecodeError as error:
        return ToolCall(problem=f"it is not valid JSON: {error.msg}")
    except (AttributeError, KeyError, ValueError, RecursionError):
        return ToolCall(problem='it must be an object with a "name" and an object of "arguments"')


def _pairs(body: str, opening: str, middle: str, closing: str) -> dict[str, str]:
    parts = (part.partition(closing)[0].partition(middle) for part in body.split(opening)[1:])
    return {key.strip(): value.removeprefix("\n").removesuffix("\n") for key, _, value in parts}


def _typed(name: str, texts: dict[str, str], schemas: Schemas) -> ToolCall:
    """These forms quote nothing, so only the schema can tell the text 007 from a number."""
    known: dict = next((s["function"]["parameters"] for s in schemas if s["function"]["name"] == name), {})

    def value(key: str, text: str) -> Any:
        schema = known.get("properties", {}).get(key, {})
        if any("string" in option.get("type", "") for option in schema.get("anyOf", [schema])):
            return text
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text

    try:
        return _checked(ToolCall(name=name, arguments={key: value(key, text) for key, text in texts.items()}))
    except ValueError:
        return ToolCall(problem="its arguments cannot be read")


def _checked(call: ToolCall) -> ToolCall:
    """Raises `ValueError` for what no record could hold: half a character, or very deep nesting."""
    ToolCall.model_validate_json(
        call.model_copy(update={"arguments": {"": [[[call.arguments]]]}}).model_dump_json()
    )
    return call
