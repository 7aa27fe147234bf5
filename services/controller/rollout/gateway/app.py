"""The gateway's routes. Each request is tied to an episode by its key, before its body is read."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from paceline.protocol.errors import BadInput
from paceline.services.controller.rollout.gateway.bodies import BodyReader
from paceline.services.controller.rollout.gateway.errors import Refusal, unknown_key
from paceline.services.controller.rollout.gateway.recorder import ContextFull, OutOfTurns, Sampled
from paceline.services.controller.rollout.gateway.requests import ChatRequest, GenerateRequest, Model, parsed
from paceline.services.controller.rollout.gateway.responses import as_events, chat_completion, generated_ids
from paceline.services.controller.rollout.gateway.retries import Attempt
from paceline.services.controller.rollout.gateway.session import MAX_OPEN_REQUESTS, Session
from paceline.services.data.chat.format import ChatFormat

MAX_BODY_BYTES = 2**23
_UNKNOWN_KEY_SECONDS = 0.2  # No episode can be ended for these requests, so they are slowed down.
Handler = Callable[[Session, Request], Awaitable[Response]]


class GatewaySetup(NamedTuple):
    chat: ChatFormat
    model: str
    vocabulary: int


def make_app(setup: GatewaySetup, sessions: Mapping[str, Session]) -> FastAPI:
    """`sessions` holds the episodes in flight, by their keys."""
    app = FastAPI(openapi_url=None, exception_handlers={Exception: _server_error})

    def session_of(request: Request) -> Session | None:
        session = sessions.get(request.headers.get("authorization", "").rpartition(" ")[2])
        return session if session and session.is_open else None

    def with_session(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def handle(request: Request) -> Response:
            if not (session := session_of(request)):
                await asyncio.sleep(_UNKNOWN_KEY_SECONDS)
                return unknown_key().response()
            session.open_requests += 1
            try:
                return await _within_limits(handler, session, request)
            except Refusal as refusal:
                session.count_unsampled()
                return refusal.response()
            finally:
                session.open_requests -= 1

        return handle

    async def chat_completions(session: Session, request: Request) -> Response:
        body, choices = await _attempt(session, request, ChatRequest, session.chat)
        completion = chat_completion(body, choices, setup.model, setup.chat.tokenizer)
        if body.stream:
            events = as_events(completion, with_usage=body.stream_options.include_usage)
            return Response(events, media_type="text/event-stream")
        return _as_json(completion)

    async def generate(session: Session, request: Request) -> Response:
        sample = partial(session.generate, vocabulary=setup.vocabulary)
        _, choices = await _attempt(session, request, GenerateRequest, sample)
        return _as_json(generated_ids(choices))

    async def models(session: Session, request: Request) -> Response:
        session.count_unsampled()
        card = {"id": setup.model, "object": "model", "created": 0, "owned_by": "paceline"}
        return _as_json({"object": "list", "data": [card | {"max_model_len": session.limits.context}]})

    async def no_route(session: Session, request: Request) -> Response:
        served = "POST /v1/chat/completions, POST /inference/v1/generate and GET /v1/models"
        raise Refusal(404, f"The gateway serves only {served}.", "unknown_url")

    app.add_route("/v1/chat/completions", with_session(chat_completions), ["POST"])
    app.add_route("/inference/v1/generate", with_session(generate), ["POST"])
    app.add_route("/v1/models", with_session(models), ["GET"])
    app.add_route("/{path:path}", with_session(no_route), ["GET", "POST", "PUT", "PATCH", "DELETE"])
    return app


async def _within_limits(handler: Handler, session: Session, request: Request) -> Response:
    if session.open_requests > MAX_OPEN_REQUESTS:
        session.attempts.append(Attempt(_is_retry(request)))
        raise Refusal(429, f"An episode may have {MAX_OPEN_REQUESTS} requests open.", "rate_limit_exceeded")
    try:
        return await handler(session, request)
    except ContextFull as error:
        raise Refusal(400, str(error), "context_length_exceeded", "messages") from None
    except OutOfTurns as error:  # Clients would repeat a request that got 429.
        raise Refusal(400, str(error), "max_turns_exceeded") from None
    except BadInput as error:  # The chat template cannot show the request.
        raise Refusal(400, str(error), "invalid_value", "messages") from None


async def _attempt(
    session: Session, request: Request, kind: type[Model], sample: Callable[[Model], Awaitable[list[Sampled]]]
) -> tuple[Model, list[Sampled]]:
    """Read the request and sample its replies, and note what became of them."""
    session.attempts.append(attempt := Attempt(_is_retry(request)))
    given, attempt.body_hash = await _json_and_hash(request, session.readers[kind])
    body = parsed(kind, given)
    attempt.choices = await sample(body)
    if await _has_hung_up(request):
        attempt.mark_lost()
    return body, attempt.choices


async def _json_and_hash(request: Request, reader: BodyReader) -> tuple[Any, int]:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise Refusal(413, f"A body may have {MAX_BODY_BYTES:,} bytes.", "request_too_large")
        return reader.read(bytes(body))
    except (ValueError, ClientDisconnect) as error:
        raise Refusal(400, f"The body is not valid JSON: {error}", "invalid_json") from None


async def _has_hung_up(request: Request) -> bool:
    """Starlette's `is_disconnected` does the same with a cancel scope, which costs several times as much."""
    with suppress(TimeoutError):
        async with asyncio.timeout(0):
            return (await request.receive())["type"] == "http.disconnect"
    return False


def _is_retry(request: Request) -> bool:
    """OpenAI's SDKs count their attempts at a request in this header."""
    return request.headers.get("x-stainless-retry-count", "0") != "0"


def _as_json(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


async def _server_error(request: Request, error: Exception) -> Response:
    return Refusal(
        500, "The gateway failed on this request. The job's logs/gateway-0.log says why."
    ).response()
