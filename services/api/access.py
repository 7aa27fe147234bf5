"""Who may use the control plane. A job can run its author's code, so this guards the whole cluster."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.services.cluster.connection import is_loopback

# These tell nothing of any one job. Any other path needs the token, so a new route cannot forget it.
_OPEN_PATHS = re.compile(r"/|/healthz|/readyz|/metrics|/openapi\.json|/static(/[\w-]+)+(\.\w+)+")
_SAFE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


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
            detail = "without a token, this server answers only as localhost or a loopback address"
            return JSONResponse({"detail": detail}, 403)
        scope["is_trusted"] = self._token is None or _has_bearer_token(headers, self._token)
        if scope["is_trusted"] or _OPEN_PATHS.fullmatch(scope["path"]):
            return None
        detail = "send the server's token as 'Authorization: Bearer TOKEN'"
        return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})


def _has_bearer_token(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return secrets.compare_digest(given.strip().encode(), token.encode()) and scheme.lower() == "bearer"
