"""The signature of a user's function says which fields and options it takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from paceline.protocol.config.spec import guessed
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.redaction import redact


@dataclass(frozen=True)
class Signature:
    named: dict[str, inspect.Parameter]
    takes_anything: bool

    @classmethod
    def of(cls, function: Callable[..., Any], title: str) -> Self:
        """`title` names the function in errors."""
        if inspect.isclass(function):
            raise BadInput(f"{title} is a class; make an instance in the file, and name that")
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise BadInput(f"{title} has no signature to read; wrap it in a Python function") from None
        try:
            parameters = inspect.signature(function, eval_str=True).parameters.values()
        except Exception:  # An annotation names what only a type checker imports.
            parameters = signature.parameters.values()
        if any(p.kind == p.POSITIONAL_ONLY and p.default is p.empty for p in parameters):
            raise BadInput(f"{title} is called with named arguments; remove the / from its parameters")
        named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        return cls(named, any(p.kind == p.VAR_KEYWORD for p in parameters))

    @property
    def required(self) -> set[str]:
        return {name for name, parameter in self.named.items() if parameter.default is parameter.empty}

    def accepts(self, name: str) -> bool:
        return self.takes_anything or name in self.named

    def accepted(self, offered: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.accepts(name)}

    def typed(self, options: dict[str, Any], title: str) -> dict[str, Any]:
        """Options arrive as text. Each takes its parameter's type, or else the one that it looks like."""
        result = {}
        for key, text in options.items():
            if not self.accepts(key):
                raise BadInput(f"{title} takes no option '{key}'; {suggestion(key, self.named)}")
            try:
                result[key] = _typed(text, self.named.get(key))
            except ValidationError as error:
                problem = error.errors()[0]["msg"].lower()
                raise BadInput(f"{title}, option '{key}': {problem}, not {redact(text)!r:.80}") from None
        return result


def _typed(text: Any, parameter: inspect.Parameter | None) -> Any:
    if parameter is None or text is None:
        return guessed(text)
    kind = parameter.annotation
    if kind in (parameter.empty, Any) or isinstance(kind, str):
        return text if isinstance(parameter.default, str) else guessed(text)
    try:
        adapter = TypeAdapter(kind)
        adapter.rebuild()
    except (PydanticUserError, NameError):
        return guessed(text)
    try:  # First, so that a bare `dict` or `list` holds numbers.
        return adapter.validate_python(guessed(text))
    except ValidationError:
        return adapter.validate_python(text)
