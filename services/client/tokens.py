"""A control plane's token: the one in `PACELINE_TOKEN`, or else one that the server makes at its start.

A server keeps the token that it has made in a file that only its user can read, where clients find it.
"""

import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paceline.protocol.errors import BadInput
from paceline.services.run.files import write_private

TOKEN_VARIABLE = "PACELINE_TOKEN"


def given_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise BadInput(f"{TOKEN_VARIABLE} must be printable ASCII, to fit in an HTTP header")
    return token or None


def token_file(host: str, port: int) -> Path:
    """The name includes the machine's, as several machines may share one home."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "paceline", f"{socket.gethostname()}-{host}-{port}.token")


def stored_token(host: str, port: int) -> str | None:
    with suppress(OSError):
        return token_file(host, port).read_text()
    return None


@contextmanager
def new_token(host: str, port: int) -> Iterator[str]:
    """Each start has its own, so whoever takes the port after a crash learns nothing of use from a client."""
    path, token = token_file(host, port), secrets.token_urlsafe(32)
    try:
        write_private(path, token)
    except OSError as error:
        raise BadInput(
            f"cannot keep a token in {path}: {error.strerror}; set XDG_STATE_HOME or {TOKEN_VARIABLE}"
        ) from None
    try:
        yield token
    finally:
        path.unlink(missing_ok=True)
