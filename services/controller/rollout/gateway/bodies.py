"""An agent resends its history in every body, and what repeats the previous body is not parsed again.

Only the parser judges the bytes. A mark that no body can hold is put in place of the items on the other side
of a cut, and where it turns up shows whether the cut lies between two items of the history.
"""

import secrets
from contextlib import suppress
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from pydantic_core import from_json

_MARK = secrets.token_hex(16)
_CLOSING = f',"{_MARK}"]}}'.encode()


class _Head(NamedTuple):
    """This is the start of a body, up to the end of an item in its history."""

    length: int
    checksum: int
    members: dict[str, Any]


_NO_HEAD = _Head(0, 0, {})


class BodyReader:
    """It reads one episode's bodies. Its results share their items, so they must not be changed."""

    def __init__(self, key: str) -> None:
        """`key` names the array that holds the history."""
        self._key, self._opening = key, f'{{"{key}":["{_MARK}"'.encode()
        self._previous, self._head = b"", _NO_HEAD

    def read(self, body: bytes) -> tuple[Any, int]:
        """Return the value and the checksum of the whole body, or raise the parser's `ValueError`."""
        # A longer history differs from the previous one first where that one's array ended.
        cut, self._previous = _shared_length(self._previous, body), body
        if cut < self._head.length:
            self._head = _NO_HEAD
        with suppress(ValueError):
            self._extend_head(body[self._head.length : cut])
        if self._head.length:
            with suppress(ValueError):
                rest = body[self._head.length :]
                return self._after_head(rest), crc32(rest, self._head.checksum)
        self._head = _NO_HEAD
        return _parse(body), crc32(body)  # An error must give its place in the whole body.

    def _extend_head(self, part: bytes) -> None:
        members = self._after_head(part + _CLOSING)
        if isinstance(items := members.get(self._key), list) and items[-1:] == [_MARK]:
            items.pop()
            self._head = _Head(self._head.length + len(part), crc32(part, self._head.checksum), members)

    def _after_head(self, rest: bytes) -> dict[str, Any]:
        if not self._head.length:
            return _parse(rest)
        members = _parse(self._opening + rest)
        # Without the mark, the key came a second time, and its last value counts.
        if isinstance(items := members[self._key], list) and items[:1] == [_MARK]:
            items[:1] = self._head.members[self._key]
        return self._head.members | members


def _parse(text: bytes) -> Any:
    """The parser refuses deep nesting, and half a character."""
    return from_json(text, allow_inf_nan=False)


def _shared_length(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, length) != np.frombuffer(second, np.uint8, length)
    return int(differs.argmax()) if differs.any() else length
