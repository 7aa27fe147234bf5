"""Lists and dictionaries that a file holds as text: as JSON, or as Python prints them."""

import ast
import json
import re
import warnings
from typing import Any

from paceline.protocol.errors import BadInput
from paceline.services.data.readers.json_files import describe_syntax, parse_json
from paceline.services.data.readers.records import is_too_deep, too_deep

_TURN = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|tool_calls)["']\s*:""")
_MAX_PYTHON_CHARACTERS = 2**20  # Python's parser takes hundreds of bytes a character.


def looks_like_turns(value: Any) -> bool:
    return isinstance(value, str) and _TURN.match(value) is not None


def any_looks_like_turns(texts: list[str]) -> bool:
    return any(map(_TURN.match, texts))


def decoded(text: str, where: str) -> Any:
    try:
        return parse_json(text.strip(), where)
    except json.JSONDecodeError as error:
        refusal = BadInput(f"{where}: not valid JSON: {describe_syntax(error)}")
    if len(text) > _MAX_PYTHON_CHARACTERS:
        raise refusal
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())  # as pandas writes it to CSV
        json.dumps(value, ensure_ascii=False, sort_keys=True).encode()  # It holds only what JSON could.
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise refusal from None
    if is_too_deep(value):
        raise too_deep(where)
    return value
