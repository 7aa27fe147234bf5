"""A job's news as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Annotated

from fastapi import Header
from fastapi.responses import StreamingResponse
from fastapi.sse import format_sse_event
from pydantic import BaseModel

from paceline.protocol.records import FINAL_STATES, StepMetrics
from paceline.protocol.rest import Job
from paceline.services.api.plane import ControlPlane, Folder, Known, Plane, v1_router
from paceline.services.api.routes.records import events_from
from paceline.services.api.scheduler import TICK_SECONDS
from paceline.services.run.folder import RunFolder
from paceline.services.run.paging import records_after

router = v1_router(404)
_AT_ONCE = 500
_PING_SECONDS = 15  # Proxies close a connection that is silent for long.
_MESSAGE = {"type": "object", "properties": {key: {"type": "string"} for key in ("event", "data", "id")}}
_STREAM = {"description": "The stream.", "content": {"text/event-stream": {"schema": _MESSAGE}}}


@router.get("/jobs/{id}/stream", response_class=StreamingResponse, responses={200: _STREAM})
def stream_job(
    entry: Known,
    folder: Folder,
    plane: Plane,
    last_event_id: Annotated[str, Header(pattern=r"^[0-9]{1,15}:[0-9]{1,15}$")] = "0:0",
) -> StreamingResponse:
    """Events named `event`, `metrics` and `status`, whose data is an Event, a StepMetrics or a Job. It starts
    at the job's beginning, or after `Last-Event-ID`, and ends with a final status."""
    news = _News(plane, entry.id, folder, *map(int, last_event_id.split(":")))
    return StreamingResponse(
        news.stream(), headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream"
    )


class _News:
    def __init__(self, plane: ControlPlane, job_id: str, folder: RunFolder, cursor: int, step: int) -> None:
        self._plane, self._id, self._folder, self._cursor, self._step = plane, job_id, folder, cursor, step
        self._told: Job | None = None

    async def stream(self) -> AsyncIterator[bytes]:
        spoke_at = time.monotonic()
        while not self._plane.scheduler.stopping.is_set():
            news = await asyncio.to_thread(lambda: list(islice(self._news(), _AT_ONCE)))
            if news or time.monotonic() - spoke_at > _PING_SECONDS:
                yield b"".join(news) or format_sse_event(comment="ping")
                spoke_at = time.monotonic()
            if self._told and self._told.state in FINAL_STATES:
                return
            await asyncio.sleep(0 if len(news) == _AT_ONCE else TICK_SECONDS)

    def _news(self) -> Iterator[bytes]:
        """In the order of steps. The status is read first, so that a final one has all records before it."""
        entry = self._plane.store.catalog.find(self._id)
        assert entry, "no job is ever removed"
        job = self._plane.shown(entry)
        for event, end in events_from(self._folder, self._cursor):
            yield from self._steps(event.step)
            if event.kind in ("layout", "resumed", "recovered"):  # These follow a rewind of the steps.
                self._step = min(self._step, event.step)
            self._cursor = end
            yield self._message("event", event)
        yield from self._steps(None)
        if job != self._told:
            self._told = job
            yield self._message("status", job)

    def _steps(self, last: int | None) -> Iterator[bytes]:
        for metrics in records_after(self._folder.metrics, StepMetrics, self._step):
            if last is not None and metrics.step > last:
                return
            self._step = metrics.step
            yield self._message("metrics", metrics)

    def _message(self, name: str, data: BaseModel) -> bytes:
        return format_sse_event(
            event=name, data_str=data.model_dump_json(), id=f"{self._cursor}:{self._step}"
        )
