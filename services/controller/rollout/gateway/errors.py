"""The gateway refuses in OpenAI's shape, whose statuses and codes its clients act on."""

from fastapi.responses import JSONResponse

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def response(self) -> JSONResponse:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self)[:1000].encode(errors="replace").decode()
        error = {"message": message, "type": kind, "param": self.param, "code": self.code}
        return JSONResponse({"error": error}, self.status)


def unknown_key() -> Refusal:
    return Refusal(401, "Incorrect API key provided. A key works only during its episode.", "invalid_api_key")
