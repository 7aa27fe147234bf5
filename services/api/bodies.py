"""Reading a request as strictly as a job file. FastAPI alone reads a body of any size."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from paceline.protocol.config.job_file import MAX_CHARACTERS, MAX_KEY_CHARACTERS, MAX_NESTING, MAX_VALUES

MAX_BODY_BYTES = MAX_CHARACTERS
_TOO_LARGE = f"the body is past the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values"


class BoundedJsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, known = super().get_route_handler(), set(_query_keys(self.dependant))

        async def check_and_handle(request: Request) -> Response:
            request = _BoundedRequest(request.scope, request.receive)
            body = await request.body()
            if unknown := sorted(request.query_params.keys() - known):
                takes = f"this route takes {', '.join(sorted(known)) or 'none'}"
                raise HTTPException(422, f"unknown query parameter {unknown[0]!r:.80}; {takes}")
            if self.body_field:
                # A browser sends the types of a form to another origin without asking it first.
                kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
                if kind != "application/json":
                    raise HTTPException(415, "send the body as JSON, with 'Content-Type: application/json'")
                _check_json(body)
            elif body.strip() not in (b"", b"{}"):
                raise HTTPException(422, "this route takes no body; its options go in the query")
            return await handle(request)

        return check_and_handle


def _query_keys(dependant: Dependant) -> Iterator[str]:
    """FastAPI ignores any others, so a misspelt `after` would give the first page for ever."""
    yield from (parameter.alias for parameter in dependant.query_params)
    for inner in dependant.dependencies:
        yield from _query_keys(inner)


class _BoundedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        async for chunk in bounded(self, super().stream(), MAX_BODY_BYTES):
            yield chunk


async def bounded(request: Request, chunks: AsyncIterator[bytes], limit: int) -> AsyncIterator[bytes]:
    too_large = HTTPException(413, f"the body is past the limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size = 0
    try:
        async for chunk in chunks:  # A chunked body declares no length.
            size += len(chunk)
            if size > limit:
                raise too_large
            yield chunk
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut off") from None


def _check_json(body: bytes) -> None:
    try:
        value = json.loads(body, object_pairs_hook=_without_repeats)
        _check_size(value)
        json.dumps(value, ensure_ascii=False).encode()  # JSON can spell half a character; UTF-8 cannot.
    except RecursionError:
        raise HTTPException(422, _TOO_LARGE) from None
    except ValueError as error:
        raise HTTPException(422, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise HTTPException(422, 'the body must hold keys and values, such as {"model": ...}')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r:.80} is given twice")
        values[key] = value
    return values


def _check_size(root: Any) -> None:
    level, count = [root], 0
    # Its keys are paths, which have limits of their own.
    files = root.get("files") if isinstance(root, dict) else None
    for _ in range(MAX_NESTING + 1):
        count += len(level)
        keys = (key for value in level if isinstance(value, dict) and value is not files for key in value)
        if any(len(key) > MAX_KEY_CHARACTERS for key in keys):
            raise HTTPException(422, f"a key is past the limit of {MAX_KEY_CHARACTERS} characters")
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    if level or count > MAX_VALUES:
        raise HTTPException(422, _TOO_LARGE)
