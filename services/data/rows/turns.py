"""Conversations and tool schemas, from the forms in files to the one that chat templates read."""

from contextlib import suppress
from typing import Any

from paceline.protocol.errors import BadInput, suggestion
from paceline.services.data.media.markers import as_marker, without_files
from paceline.services.data.readers.columns import get_column
from paceline.services.data.readers.records import Turns, plain_values
from paceline.services.data.readers.written_values import decoded

Tools = list[dict[str, Any]]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
OPTION_COLUMNS = ("chat_template_kwargs", "enable_thinking")  # as TRL and verl name them
# OpenAI, Axolotl, ms-swift, LLaMA-Factory and slime say by these whether a turn is trained.
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_weight", "step_loss_mask")
_SWITCH = {"true": True, "1": True, "false": False, "0": False}
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function", "function_response"), "tool"),
    "system": "system",
}


def is_plain_turn(turn: Any) -> bool:
    return (
        isinstance(turn, dict)
        and len(turn) == 2
        and isinstance(role := turn.get("role"), str)
        and role == role.strip().lower()
        and isinstance(turn.get("content"), str)
    )


def checked_turns(turns: Any, subject: str) -> Turns:
    def is_turn(turn: Any) -> bool:
        return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))

    if isinstance(turns, list) and turns and all(map(is_plain_turn, turns)):
        return turns
    if not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        raise BadInput(f"{subject} is text, or a list of {{role, content}} with text in both")
    # Parquet gives every turn every key; a template would take a null `tool_calls` for a real one.
    return [{key: value for key, value in plain_values(turn).items() if value is not None} for turn in turns]


def as_turns(prompt: str | Turns) -> Turns:
    """Text becomes the user's turn."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def reasoning_of(turn: dict[str, Any]) -> str:
    return next((turn[key] for key in REASONING_KEYS if isinstance(turn.get(key), str) and turn[key]), "")


def text_parts(turn: dict[str, Any]) -> list[str]:
    """A turn that shows images has a list of parts as its content."""
    content = turn["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content if "text" in part]


def is_trained(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and all(turn.get(key, 1) for key in _WEIGHT_KEYS)


def template_options(columns: dict[str, Any], where: str = "a row") -> dict[str, Any] | None:
    """Returns the variables that a row gives the chat template. Empty ones are a table's padding."""
    options, thinks = (get_column(columns, name, where) for name in OPTION_COLUMNS)
    if isinstance(options, str):
        options = decoded(options, f"{where}, column 'chat_template_kwargs'") if options.strip() else None
    if not isinstance(options, dict | None):
        raise BadInput(f"{where}: 'chat_template_kwargs' holds keys and values, not {options!r:.60}")
    given = {"enable_thinking": thinks} | plain_values(options or {})
    if (switch := given["enable_thinking"]) not in (None, ""):  # Templates test it with `is false`.
        given["enable_thinking"] = _SWITCH.get(str(switch).strip().lower(), switch)
    return {key: value for key, value in given.items() if value not in (None, "", [])} or None


def opened_by(system: Any, prompt: str | Turns) -> str | Turns:
    """A conversation without a system turn gets that of its row's `system` column."""
    has_system = isinstance(system, str) and system.strip()
    if not has_system or isinstance(prompt, str) or any(turn["role"] == "system" for turn in prompt):
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def standard_turns(value: Any, where: str, files: dict[str, list], tools: Any = None) -> Any:
    """What is no conversation is returned as it is. Images and videos that its parts name go to `files`."""
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    if not isinstance(value, list) or all(map(is_plain_turn, value)):
        return value
    return [
        _standard_turn(turn, f"{where}, turn {number}", files, tools) if isinstance(turn, dict) else turn
        for number, turn in enumerate(value, 1)
    ]


def _standard_turn(turn: dict[str, Any], where: str, files: dict[str, list], tools: Any) -> dict[str, Any]:
    turn = _without_nulls(turn) | {"tool_calls": turn.get("tool_calls") or turn.get("function_call")}
    turn.pop("function_call", None)  # It is OpenAI's older form of one call.
    if "role" not in turn and isinstance(turn.get("from"), str):
        turn = _from_sharegpt(turn, where)
    if isinstance(role := turn.get("role"), str):
        turn["role"] = role.strip().lower()
    if not all(isinstance(turn.get(key, ""), str) for key in REASONING_KEYS):
        raise BadInput(f"{where}: this turn's reasoning is not text")
    for key in _WEIGHT_KEYS:
        if turn.get(key, 1) not in (0, 1):
            raise BadInput(
                f"{where}: '{key}' is 0 or 1, to say whether the turn is trained, not {turn[key]!r:.40}"
            )
    if isinstance(calls := turn.pop("tool_calls", None), str) and calls.strip():
        calls = decoded(calls, where)
    if calls:  # Templates test for the key, so an empty list must go.
        listed = calls if isinstance(calls, list) else [calls]
        turn["tool_calls"] = [_standard_call(call, where, tools) for call in listed]
        turn.setdefault("content", "")
    if isinstance(parts := turn.get("content"), list):
        thoughts = [part for part in parts if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        if thoughts:
            turn["reasoning_content"] = "".join(_thought_of(part, where) for part in thoughts)
        texts: list = [
            isinstance(part, dict) and (as_marker(part, files) or _text_of(part))
            for part in parts
            if part not in thoughts
        ]
        if not all(isinstance(text, str) for text in texts):
            raise BadInput(f"{where}: a part of this turn's content is neither text, an image nor a video")
        turn["content"] = "".join(texts)
    if reasoning_of(turn) or turn.get("function_calls"):
        turn.setdefault("content", "")
    return without_files(turn, files)


def _text_of(part: dict[str, Any]) -> Any:
    """LLaMA-Factory's parts hold it under `value`."""
    return part.get("text", part.get("value") if part.get("type") == "text" else None)


def _thought_of(part: dict[str, Any], where: str) -> str:
    """Mistral's part for reasoning holds parts of its own."""
    thought = part.get(part["type"], part.get("text", part.get("value", "")))
    texts = [
        _text_of(each) if isinstance(each, dict) else each
        for each in (thought if isinstance(thought, list) else [thought])
    ]
    if not all(isinstance(text, str) for text in texts):
        raise BadInput(f"{where}: this turn's reasoning is not text")
    return "".join(texts)


def _from_sharegpt(turn: dict[str, Any], where: str) -> dict[str, Any]:
    if (speaker := turn["from"].lower()) not in _SHAREGPT_ROLES:
        raise BadInput(
            f"{where}: unknown speaker {turn['from']!r:.40}; {suggestion(speaker, _SHAREGPT_ROLES)}"
        )
    key = "tool_calls" if speaker == "function_call" else "content"
    kept = {name: turn[name] for name in (*_WEIGHT_KEYS, *REASONING_KEYS, "tool_calls") if name in turn}
    return kept | {"role": _SHAREGPT_ROLES[speaker], key: turn.get("value")}


def _standard_call(padded: Any, where: str, tools: Any) -> dict[str, Any]:
    call = _without_nulls(padded)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadInput(f"{where}: a tool call needs a function's 'name', and {call!r:.60} has none")
    # OpenAI's form has the arguments as JSON text, which a template would quote once more.
    if isinstance(arguments := function.get("arguments", {}), str):
        with suppress(BadInput):  # A model's malformed call may be what the row is to teach.
            arguments = decoded(arguments, where)
    elif isinstance(given := (padded.get("function") or padded).get("arguments"), dict):
        nullable = _nullable_arguments(function["name"], tools)
        arguments = {key: arguments.get(key) for key in given if key in arguments or key in nullable}
    function = function | {"arguments": arguments}
    return call | {"function": function} if "function" in call else {"type": "function", "function": function}


def _nullable_arguments(name: str, tools: Any) -> set[str]:
    """Names the tool's arguments whose null is a value, and no padding."""
    functions = [tool.get("function", tool) for tool in tools] if are_tools(tools) else []
    schema = next(
        (f.get("parameters") for f in functions if isinstance(f, dict) and f.get("name") == name), None
    )
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return {
        key
        for key, kind in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(kind, dict)
        and (kind.get("nullable") or "null" in str([kind.get("type"), kind.get("anyOf")]))
    }


def standard_tools(value: Any, where: str) -> Any:
    """A column of that name may hold something else, which is returned as it is."""
    tools = value
    if isinstance(value, str) and "".join(value[:40].split()).startswith("[{"):
        tools = decoded(value, where)
    return _without_nulls(tools) if are_tools(tools) else value


def are_tools(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(tool, dict) and ("function" in tool or "name" in tool) for tool in value)
    )


def _without_nulls(value: Any) -> Any:
    """Arrow gives each call the arguments of all others, as nulls, and they outlive an export to JSON."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
