"""Who may use the control plane. A job can run its author's code, so this is the door to the cluster."""

import os
import re
import secrets
from collections.abc import Iterable
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from protocol.errors import BadInput
from services.cluster import is_loopback

TOKEN_VARIABLE = "PACELINE_TOKEN"
# These tell nothing of any one job. Any other path needs the token, so a new route cannot forget it.
_OPEN_PATHS = re.compile(r"/|/healthz|/readyz|/metrics|/openapi\.json|/static/[\w-]+\.\w+")
_SECRET_VARIABLE = re.compile(r".*(TOKEN|API_KEY|SECRET|SECRET_ACCESS_KEY|PASSWORD)")
_SHORTEST_SECRET = 8  # Hiding every "1" would ruin a log, and protect nothing.
_SAFE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def take_token() -> str | None:
    """Removes it from the environment, which Ray's workers and the jobs inherit."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise BadInput(f"{TOKEN_VARIABLE} must be printable ASCII, to fit in an HTTP header")
    return token or None


class Secrets:
    """Paceline prints none, but a user's code may print its environment."""

    def __init__(self, tokens: Iterable[str | None]) -> None:
        named = (value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name))
        self._values = {os.fsencode(v) for v in (*tokens, *named) if v and len(v) >= _SHORTEST_SECRET}
        self.longest = max(map(len, self._values), default=0)

    def hidden(self, content: bytes) -> bytes:
        """Of the same length, so that offsets hold."""
        for value in self._values:
            content = content.replace(value, b"*" * len(value))
        return content

    def hidden_throughout(self, value: Any) -> Any:
        """In every text of nested lists and dicts."""
        if isinstance(value, dict):
            return {key: self.hidden_throughout(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hidden_throughout, value))
        return self.hidden_in(value) if isinstance(value, str) else value

    def hidden_in(self, text: str) -> str:
        return self.hidden(text.encode(errors="replace")).decode(errors="replace")


class AccessGuard:
    """Runs before routing, so that nothing of a refused request is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SAFE_HEADERS)
            await send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(scope, Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send_safely)

    def _refusal(self, scope: Scope, headers: Headers) -> JSONResponse | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return JSONResponse({"detail": "pages of another origin may not use this server"}, 403)
        # After DNS rebinding a foreign page counts as our origin, and only its Host gives it away.
        if self._token is None and not is_loopback(re.sub(r":\d+$", "", host)):
            detail = f"without {TOKEN_VARIABLE}, this server answers only as localhost or a loopback address"
            return JSONResponse({"detail": detail}, 403)
        scope["is_trusted"] = self._token is None or _bears(headers, self._token)
        if scope["is_trusted"] or _OPEN_PATHS.fullmatch(scope["path"]):
            return None
        detail = f"send the server's {TOKEN_VARIABLE} as 'Authorization: Bearer TOKEN'"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _bears(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return secrets.compare_digest(given.strip().encode(), token.encode()) and scheme.lower() == "bearer"
