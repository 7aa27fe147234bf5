"""The syntaxes in which models write tool calls, as fields of transformers' response templates."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from paceline.protocol.episodes import ToolCall
from paceline.protocol.errors import BadInput
from paceline.services.data.readers.records import plain_values
from paceline.services.data.readers.written_values import decoded
from paceline.services.data.rows.turns import Tools

# The parser closes an open region where the text ends. With this after the text, such a region shows.
_END = "\0"
_JSON = {"allow_non_json": True}
_FUNCTION = {"function": {"name": "{name}", "arguments": "{content}"}}
_UNTYPED = {"type": ["null", "object", "array", "number", "boolean"]}
_JSON_WORDS = {"true": True, "false": False, "null": None}
_GEMMA_QUOTE = '<|"|>'


def _from_object(call: Any) -> list[ToolCall]:
    if isinstance(call, str):
        return [ToolCall(problem="it is not valid JSON")]
    if isinstance(call, dict) and "function" in call:
        call = call["function"]
    try:
        arguments: Any = next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})
        return [ToolCall.checked(call["name"].strip(), arguments)]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return [ToolCall(problem='it must be an object with a "name" and an object of "arguments"')]


def _from_python(text: str) -> list[ToolCall]:
    """transformers has no parser for calls in Python's syntax. Nothing is evaluated but literals."""

    class JsonWords(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(_JSON_WORDS[node.id])

    def call(node: Any) -> ToolCall:
        if node.args:
            raise ValueError("an argument has no name")
        arguments = {each.arg: ast.literal_eval(JsonWords().visit(each.value)) for each in node.keywords}
        return ToolCall.checked(node.func.id, arguments)

    try:
        lines: list[Any] = ast.parse(text).body
        calls = [call(node) for line in lines for node in getattr(line.value, "elts", [line.value])]
    except (AttributeError, KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        calls = []
    return calls or [ToolCall(problem="it must be written as name(argument=value), with literal values")]


def _with_json_nulls(text: str) -> str:
    """Some of Gemma 4's templates write null as Python does."""
    pieces = text.split(_GEMMA_QUOTE)
    pieces[::2] = [re.sub(r"(?<=[:,\[])None(?=[,}\]])", "null", piece) for piece in pieces[::2]]
    return _GEMMA_QUOTE.join(pieces)


@dataclass(frozen=True)
class CallSyntax:
    opening: str  # A pattern, like the next. A group called `name` holds the tool's.
    closing: str
    content: str = "json"
    content_args: dict[str, Any] = field(default_factory=lambda: _JSON)
    to_calls: Callable[[Any], list[ToolCall]] = _from_object
    prepare: Callable[[str], str] = str

    def split(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """Returns the text outside the calls, and the calls. Each that is malformed has its `problem`."""
        from transformers.utils.chat_parsing import parse_response

        # Where values are not quoted, only the schema can tell the text 007 from a number.
        typed = list(map(_with_types, tools)) if self.content == "xml-inline" else None
        marked = self.prepare(text.replace(_END, "")) + _END
        try:
            parsed = parse_response(marked, self._response_template, prefix="", tools=typed)
        except (RecursionError, ValueError):
            return "", [ToolCall(problem="its arguments cannot be read as an object")]
        outside = parsed.get("content", "")
        for call in parsed.get("tool_calls", ()) if typed else ():
            _read_python_containers(call["function"], tools)
        calls = [self.to_calls(each) for each in parsed.get("tool_calls", ())]
        if not outside.endswith(_END):
            calls[-1] = [ToolCall(problem="it is not closed")]
        return outside.removesuffix(_END), [call for each in calls for call in each]

    def start(self, text: str) -> int:
        """Returns where the first call begins, or else the length of the text."""
        found = re.search(self.opening, text, re.DOTALL)
        return found.start() if found else len(text)

    @cached_property
    def _response_template(self) -> Any:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        calls = {
            "open_pattern": self.opening,
            "close_pattern": self.closing,
            "content": self.content,
            "content_args": self.content_args,
            "repeats": True,
            "transform": _FUNCTION if "(?P<name>" in self.opening else None,
        }
        outside = {"content_args": {"strip": False}, "repeats": True, "join": ""}
        return load_response_template(
            {"start_anchor": _END, "fields": {"tool_calls": calls, "content": outside}}
        )


def _tagged(opening: str, closing: str, argument: str) -> CallSyntax:
    return CallSyntax(opening, closing, "xml-inline", {"tag_pattern": argument})


def _read_python_containers(call: dict[str, Any], tools: Tools) -> None:
    """Some templates write lists and objects as Python prints them, which the parser leaves as text."""
    schema: Any = next(
        (tool["function"]["parameters"] for tool in tools if tool["function"]["name"] == call["name"]), {}
    )
    for key, value in call["arguments"].items():
        if isinstance(value, str) and schema.get("properties", {}).get(key, {}).get("type") in (
            "object",
            "array",
        ):
            with suppress(BadInput):  # The tool then refuses the text.
                call["arguments"][key] = plain_values(decoded(value, key))


def _with_types(tool: dict[str, Any]) -> dict[str, Any]:
    """The parser leaves an argument as text if its schema names no type, as a `$ref` does not."""

    def typed(schema: dict[str, Any]) -> dict[str, Any]:
        if "anyOf" in schema:
            return schema | {"anyOf": list(map(typed, schema["anyOf"]))}
        return schema | _UNTYPED if schema.get("type", "any") == "any" else schema

    function = tool["function"]
    properties = {key: typed(each) for key, each in function["parameters"].get("properties", {}).items()}
    return {"name": function["name"], "parameters": {"properties": properties}}


_AT_END = f"(?={_END})"
SYNTAXES = {
    "hermes": CallSyntax("<tool_call>", "</tool_call>"),
    "qwen3_coder": _tagged(
        r"<tool_call>\s*(?:<function=)?(?P<name>[^<>\s\0]*)",
        "</tool_call>",
        r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    "glm": _tagged(
        r"<tool_call>\s*(?P<name>[^<\s\0]*)",
        "</tool_call>",
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "harmony": CallSyntax(
        r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]*).{0,80}?<\|message\|>",
        rf"<\|end\|>|{_AT_END}",
    ),
    "gemma4": CallSyntax(
        r"<\|tool_call>(?:call:)?(?P<name>[^{<\0]*)",
        r"<tool_call\|>",
        content_args=_JSON | {"unquoted_keys": True, "string_delims": [[_GEMMA_QUOTE, _GEMMA_QUOTE]]},
        prepare=_with_json_nulls,
    ),
    "olmo3": CallSyntax("<function_calls>", "</function_calls>", "text", {}, _from_python),
    "lfm2": CallSyntax(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "text", {}, _from_python),
    "mistral": CallSyntax(r"\[TOOL_CALLS\](?P<name>[^\[\0]*)(?:\[ARGS\])?", rf"(?=\[TOOL_CALLS\])|{_AT_END}"),
    "deepseek_v4": _tagged(
        r'(?:<.DSML. calls>\s*)?<.DSML. invoke name="(?P<name>[^"]*)">',
        r"</.DSML. invoke>(?:\s*</.DSML. calls>)?",
        r'<.DSML. parameter name="(?P<key>[^"]*)"[^>]*>(?P<value>.*?)</.DSML. parameter>',
    ),
    "muse": _tagged(
        r'(?: to=[^<\s]+<\|message\|><atem:function_calls>\s*)?<atem:invoke name="(?P<name>[^"]*)">',
        r"</atem:invoke>(?:\s*</atem:function_calls>)?",
        r'<atem:parameter name="(?P<key>[^"]*)">(?P<value>.*?)</atem:parameter>',
    ),
    "inkling": CallSyntax(r"[\w.-]{0,128}<\|content_invoke_tool_json\|>", r"<\|end_message\|>"),
    "llama3": CallSyntax(r'\A\s*(?:<\|python_tag\|>)?(?=\{.*"name")', _AT_END),
}
