"""Plain typed functions serve as tools."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call

from paceline.protocol.errors import BadInput
from paceline.workers.runtime.plugins import load_function


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]  # as chat templates take it
    function: Callable[..., Any]  # It checks and converts its arguments first.

    @classmethod
    def load(cls, reference: str) -> Self:
        function, name = load_function(reference), reference.rpartition(":")[2]
        if not inspect.isfunction(function):
            raise BadInput(f"rollout.tools: {name} is no function")
        for parameter in inspect.signature(function).parameters.values():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not is_named or parameter.annotation is parameter.empty:
                raise BadInput(
                    f"rollout.tools: each parameter of {name} needs a name and a type: {parameter}"
                )
        try:
            checked = validate_call(config={"coerce_numbers_to_str": True})(function)
            return cls(name, {"type": "function", "function": _described(function) | {"name": name}}, checked)
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0]
            raise BadInput(f"rollout.tools: the parameters of {name} must be JSON's types: {cause}") from None


def load_tools(references: Sequence[str]) -> dict[str, Tool]:
    tools = {tool.name: tool for tool in map(Tool.load, references)}
    if len(tools) < len(references):
        raise BadInput("rollout.tools: two tools have the same name")
    return tools


def as_observation(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def describe_arguments(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])


def _described(function: Any) -> dict[str, Any]:
    """Models know transformers' form of a schema, but that needs every argument in the docstring."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)["function"]
    except (DocstringParsingException, TypeHintParsingException):
        return {
            "description": inspect.getdoc(function) or "",
            "parameters": TypeAdapter(function).json_schema(),
        }
