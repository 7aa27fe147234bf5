"""Hiding secrets in all that leaves the process. Paceline prints none, but users' code and its errors may."""

import json
import os
import re
from functools import cache
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from paceline.protocol.credentials import SHORTEST_SECRET, embedded_secrets, secrets_in_variable

Value = TypeVar("Value")
_remembered: set[str] = set()


def remember_secret(value: str | None) -> None:
    """From now on, `redact` hides it in this process."""
    if value:
        _remembered.add(value)


def known_secrets() -> set[str]:
    """Returns the secrets that were remembered, and those in the environment."""
    found = set(_remembered)
    for name, value in os.environ.items():
        found.update(secrets_in_variable(name, value))
    return {value.strip() for value in found if len(value.strip()) >= SHORTEST_SECRET}


def redact(value: Value) -> Value:
    """Puts asterisks in place of each known secret in text, bytes, or nested lists, dicts and records.

    Lengths stay the same, so offsets into a log hold. Redact a text before you shorten it.
    """
    spellings = _spellings_to_hide()

    def hidden(part: Any) -> Any:
        if isinstance(part, str):
            for spelling in spellings:
                part = part.replace(spelling, "*" * len(spelling))
        elif isinstance(part, bytes):
            for encoded in map(os.fsencode, spellings):
                part = part.replace(encoded, b"*" * len(encoded))
        elif isinstance(part, list):
            part = list(map(hidden, part))
        elif isinstance(part, dict):
            part = {hidden(key): hidden(item) for key, item in part.items()}
        elif isinstance(part, BaseModel):
            part = part.model_copy(update={key: hidden(item) for key, item in part})
        return part

    return hidden(value) if spellings else value


def longest_secret_bytes() -> int:
    """A secret may reach this far past the end of a part of a file."""
    return max((len(os.fsencode(spelling)) for spelling in _spellings_to_hide()), default=0)


def _spellings_to_hide() -> list[str]:
    """The longest come first, as one secret may hold another."""
    return sorted({each for value in known_secrets() for each in _spellings(value)}, key=len, reverse=True)


@cache
def _spellings(secret: str) -> set[str]:
    """An error may quote it as Python, JSON or a URL would, or give only the part after `Bearer`."""
    parts = {secret, re.sub(r"(?i)^(bearer|basic) +", "", secret), *embedded_secrets(secret)}
    parts |= set(map(str.strip, secret.splitlines()))  # Logs are redacted line by line, and a PEM has many.
    return {
        spelling
        for part in parts
        if len(part) >= SHORTEST_SECRET
        for spelling in (part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(os.fsencode(part), safe=""))
    }
