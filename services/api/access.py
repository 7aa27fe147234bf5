"""Who may use the control plane. A job can run its author's code, so this is the door to the cluster."""

import ipaddress
import os
import re
import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from protocol.errors import BadInput

TOKEN_VARIABLE = "PACELINE_TOKEN"
OPEN_PATHS = ("/healthz", "/openapi.json")  # Any other needs the token, so a new route cannot forget it.


def take_token() -> str | None:
    """Removes it from the environment, which Ray's workers and the jobs inherit."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[ -~]*", token):
        raise BadInput(f"{TOKEN_VARIABLE} must be printable ASCII, to fit in an HTTP header")
    return token or None


def is_loopback(host: str) -> bool:
    """Names are not looked up: whoever owns one can point it at loopback."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class AccessGuard:
    """Runs before routing, so that nothing of a refused request is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope["path"], Headers(scope=scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return JSONResponse({"detail": "pages of another origin may not use this server"}, 403)
        if self._token is None:
            # After DNS rebinding a foreign page counts as our origin, and only its Host gives it away.
            if is_loopback(re.sub(r":\d+$", "", host)):
                return None
            detail = f"without {TOKEN_VARIABLE}, this server answers only as localhost or a loopback address"
            return JSONResponse({"detail": detail}, 403)
        scheme, _, given = headers.get("authorization", "").partition(" ")
        has_token = secrets.compare_digest(given.strip().encode(), self._token.encode())
        if path in OPEN_PATHS or (has_token and scheme.lower() == "bearer"):
            return None
        detail = f"send the server's {TOKEN_VARIABLE} as 'Authorization: Bearer TOKEN'"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
