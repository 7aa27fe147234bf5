"""Health, readiness and Prometheus metrics."""

import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, get_args

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.protocol.records import JobState
from paceline.protocol.redaction import redact
from paceline.protocol.rest import Health
from paceline.services.api.exit_handling import metrics_at
from paceline.services.api.plane import ControlPlane, Plane, refusals

router = APIRouter()
_GAUGES = ("reward_mean", "loss", "kl", "entropy", "logprob_gap", "step_seconds", "tokens_per_second", "mfu")
_OF_REQUESTS = CollectorRegistry()
_REQUEST_SECONDS = Histogram(
    "paceline_request_seconds", "Until a reply's first byte.", ("route", "code"), registry=_OF_REQUESTS
)


@router.get("/healthz")
async def health() -> Health:
    """The process answers."""
    return Health()


@router.get("/readyz", responses=refusals(503))
async def readiness(plane: Plane) -> Health:
    """The server is in touch with its Ray cluster."""
    if reason := plane.scheduler.why_unready():
        raise HTTPException(503, redact(reason))
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
def prometheus_metrics(plane: Plane, request: Request) -> Response:
    """The metrics of single jobs need the token, if the server has one."""
    of_jobs = CollectorRegistry()
    of_jobs.register(_Collector(lambda: _gauges(plane, request.scope["is_trusted"])))
    return Response(generate_latest(of_jobs) + generate_latest(_OF_REQUESTS), media_type=CONTENT_TYPE_LATEST)


class _Collector:
    def __init__(self, collect: Callable[[], Any]) -> None:
        self.collect = collect


def _gauges(plane: ControlPlane, with_jobs: bool) -> Iterator[GaugeMetricFamily]:
    yield GaugeMetricFamily("paceline_ready", "1 while in touch with Ray.", not plane.scheduler.why_unready())
    counts = plane.store.catalog.count_by_state()
    by_state = GaugeMetricFamily("paceline_jobs", "Jobs by state.", labels=["state"])
    for state in get_args(JobState):
        by_state.add_metric([state], counts.get(state, 0))
    yield by_state
    live = (
        {(e.id, e.name): metrics_at(e, e.step) for e in plane.store.catalog.with_process()}
        if with_jobs
        else {}
    )
    for key in ("step", *_GAUGES):
        gauge = GaugeMetricFamily(
            f"paceline_job_{key}", f"'{key}' of the newest step.", labels=["id", "name"]
        )
        for labels, metrics in live.items():
            if (value := getattr(metrics, key, None)) is not None:
                gauge.add_metric(labels, value)
        yield gauge


class RequestTimer:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        started = time.perf_counter()

        async def send_and_time(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "none")  # Paths would make endless labels.
                _REQUEST_SECONDS.labels(route, message["status"]).observe(time.perf_counter() - started)
            await send(message)

        return self._app(scope, receive, send_and_time)
