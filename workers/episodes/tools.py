"""Typed functions serve as tools, and so do the methods of an environment in TRL's style."""

import inspect
import json
from collections.abc import Callable
from copy import deepcopy
from functools import wraps
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError, validate_call

from paceline.protocol.errors import BadInput
from paceline.workers.rewards.signature import Signature


class BadArguments(Exception):
    pass


class Tool:
    def __init__(
        self, name: str, function: Any, options: dict[str, Any], *, takes_self: bool = False
    ) -> None:
        """The parameters that `options` name are filled from them, and the model does not see them."""
        self.name, self._function, self._takes_self = name, function, takes_self
        title = f"tool '{name}'"
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise BadInput(f"{title} is no function")
        parameters = list(inspect.signature(function).parameters.values())
        own = [parameters.pop(0).name] if takes_self and parameters else []
        for parameter in parameters:
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if not is_named or parameter.annotation is parameter.empty:
                raise BadInput(f"each parameter of {title} needs a name and a type: {parameter}")
        try:
            self._validated = _validator_of(function)
        except (PydanticUserError, NameError) as error:
            raise _not_json(name, error) from None
        signature = Signature.of(function, title)
        self.options = signature.typed(signature.accepted(options), title)
        self._hidden = {*own, *self.options}

    def call(self, arguments: dict[str, Any], environment: object) -> Any:
        """Raises `BadArguments` for arguments that do not fit their types."""
        own = [environment] if self._takes_self else []
        try:
            positional, named = self._validated(*own, **arguments | deepcopy(self.options))
        except ValidationError as error:
            raise BadArguments(_describe_arguments(error)) from None
        return self._function(*positional, **named)

    def schema(self) -> dict[str, Any]:
        """Returns it as chat templates take it."""
        try:
            described = _described(self._function)
        except (PydanticUserError, NameError) as error:
            raise _not_json(self.name, error) from None
        parameters = described["parameters"]
        for name in self._hidden:
            parameters["properties"].pop(name, None)
            if name in parameters.get("required", ()):
                parameters["required"].remove(name)
        return {"type": "function", "function": described | {"name": self.name}}


def as_observation(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)


def _validator_of(function: Any) -> Callable[..., Any]:
    """It only converts the arguments, since a tool's body may raise `ValidationError` too."""

    @wraps(function)
    def arguments(*positional: Any, **named: Any) -> Any:
        return positional, named

    return validate_call(config={"coerce_numbers_to_str": True})(arguments)


def _describe_arguments(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])


def _not_json(name: str, error: Exception) -> BadInput:
    return BadInput(f"the parameters of tool '{name}' must be JSON's types: {str(error).splitlines()[0]}")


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
