"""HTTP to the control plane, with every refusal as one of our two errors."""

import json
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import BaseModel, ValidationError
from tenacity import (
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
    wait_fixed,
)

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import FINAL_STATES, Event, StepMetrics
from paceline.protocol.rest import Job
from paceline.services.client.tokens import TOKEN_VARIABLE, given_token, stored_token
from paceline.services.cluster.connection import is_loopback

Body = TypeVar("Body", bound=BaseModel)
_UPDATES: dict[str, type[Job | Event | StepMetrics]] = {"status": Job, "event": Event, "metrics": StepMetrics}
_RECONNECT_SECONDS = 120  # long enough for a server to restart
_START_SECONDS = 10  # for one that was just started to take its port


class Unreachable(JobFailed):
    """The request may or may not have arrived."""


class NotFound(BadInput):
    pass


def retrying(attempts: int) -> Retrying:
    """Calls a function again while the server is unreachable, after 1, 2, 4 and more seconds."""
    return Retrying(
        retry=retry_if_exception_type(Unreachable),
        stop=stop_after_attempt(attempts),
        wait=wait_exponential(),
        reraise=True,
    )


def job_path(job_id: str, *more: str) -> str:
    for part in (job_id, *more):
        if not part.strip(".") or "/" in part:  # These would lead to another route.
            raise NotFound(f"'{part}' names nothing")
    return "/v1/jobs/" + "/".join(quote(part, safe="") for part in (job_id, *more))


class _TokenAuth(httpx.Auth):
    """No argument takes the token, as that would show in the list of processes."""

    def __init__(self) -> None:
        self._given = given_token()

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        sent = self._sign(request)
        # A server that was starting meanwhile has made a new one.
        if (yield request).status_code == httpx.codes.UNAUTHORIZED and self._sign(request) != sent:
            yield request

    def _sign(self, request: httpx.Request) -> str | None:
        token, url = self._given, request.url
        if token is None and url.port:
            host = "127.0.0.1" if url.host in ("localhost", "0.0.0.0") else url.host
            if token := stored_token(host, url.port):
                # `localhost` may lead to ::1 first, where another user can listen on the same port.
                request.url = url.copy_with(host=host)
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        return token


class Connection:
    def __init__(self, url: str) -> None:
        try:
            address = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise BadInput(f"--server is no URL: {error}") from None
        if address.scheme not in ("http", "https") or not address.host or address.userinfo:
            raise BadInput("--server takes a URL such as http://127.0.0.1:8700, without a password")
        self.url = str(address).rstrip("/")
        self._http = httpx.Client(
            base_url=address,
            auth=_TokenAuth(),
            timeout=httpx.Timeout(60, connect=10),
            trust_env=not is_loopback(address.host),
        )

    def await_start(self) -> None:
        """A script may start a server and go straight on. The next request reports any failure."""
        until_listening = Retrying(
            retry=retry_if_exception_type(httpx.ConnectError),
            stop=stop_after_delay(_START_SECONDS),
            wait=wait_fixed(0.2),
            reraise=True,
        )
        with suppress(httpx.TransportError):
            until_listening(self._http.get, "/healthz")

    def get(self, kind: type[Body], path: str, **query: Any) -> Body:
        return self.call(kind, "GET", path, params={k: v for k, v in query.items() if v is not None})

    def call(self, kind: type[Body], method: str, path: str, **options: Any) -> Body:
        with self._reaching():
            reply = self._accepted(self._http.request(method, path, **options))
        try:
            return kind.model_validate_json(reply.content)
        except ValidationError:
            raise JobFailed(f"{self.url} does not answer as Paceline does") from None

    def download(self, path: str, target: Path) -> None:
        """Goes on after whatever `target` holds already."""
        headers = {"Range": f"bytes={held}-"} if (held := target.exists() and target.stat().st_size) else {}
        with self._reaching(), self._http.stream("GET", path, headers=headers) as reply:
            is_the_rest = self._accepted(reply).status_code == httpx.codes.PARTIAL_CONTENT
            with target.open("ab" if is_the_rest else "wb") as file:
                file.writelines(reply.iter_bytes())

    def follow(self, job_id: str) -> Iterator[Job | Event | StepMetrics]:
        """Yields updates until the job ends, also across a restart of the server."""
        headers, heard_at = {"Last-Event-ID": "0:0"}, None
        while True:
            try:
                for event in self._stream(job_path(job_id, "stream"), headers):
                    headers["Last-Event-ID"], heard_at = event.id, time.monotonic()
                    if event.event in _UPDATES:
                        yield (update := _UPDATES[event.event].model_validate_json(event.data))
                        if isinstance(update, Job) and update.state in FINAL_STATES:
                            return
                        if isinstance(update, Job):
                            job_id = update.id  # By the next connection, another job may have its name.
                heard_at = time.monotonic()
            except Unreachable:
                if heard_at is None or time.monotonic() - heard_at > _RECONNECT_SECONDS:
                    raise
            time.sleep(1)

    def _stream(self, path: str, headers: dict[str, str]) -> Iterator[ServerSentEvent]:
        with self._reaching(), self._http.stream("GET", path, headers=headers) as reply:
            yield from EventSource(self._accepted(reply)).iter_sse()

    def _accepted(self, reply: httpx.Response) -> httpx.Response:
        if reply.is_success:
            return reply
        try:
            detail = str(json.loads(reply.read())["detail"])
        except (ValueError, KeyError, TypeError):
            detail = f"{self.url} answered {reply.status_code} {reply.reason_phrase}"
        if reply.status_code == 401:
            if given_token():
                raise BadInput(f"{self.url} refuses the token in {TOKEN_VARIABLE}")
            raise BadInput(
                f"{self.url} needs its token in {TOKEN_VARIABLE}; only the user who started it finds that "
                "by themselves, on its machine"
            )
        if detail == HTTPStatus.NOT_FOUND.phrase:  # Starlette says this where no route matches.
            raise BadInput(
                f"{reply.url.copy_with(query=None)} is no route; --server takes the URL without /v1"
            )
        kinds = {404: NotFound, 429: JobFailed, 502: Unreachable, 504: Unreachable}
        raise kinds.get(reply.status_code, BadInput if reply.is_client_error else JobFailed)(detail)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            raise Unreachable(
                f"no answer from {self.url} ({error}); "
                "start `paceline serve`, or set --server or PACELINE_SERVER"
            ) from None
