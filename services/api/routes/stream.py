"""A job's updates as server-sent events."""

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
from paceline.services.run.files import records_after
from paceline.services.run.folder import RunFolder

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
    """Stream `event`, `metrics` and `status`, whose data is an Event, a StepMetrics or a Job. It starts
    at the job's beginning, or after `Last-Event-ID`, and ends with a final status."""
    updates = _Updates(plane, entry.id, folder, *map(int, last_event_id.split(":")))
    return StreamingResponse(
        updates.stream(), headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream"
    )


class _Updates:
    def __init__(self, plane: ControlPlane, job_id: str, folder: RunFolder, cursor: int, step: int) -> None:
        self._plane, self._id, self._folder, self._cursor, self._step = plane, job_id, folder, cursor, step
        self._sent_status: Job | None = None

    async def stream(self) -> AsyncIterator[bytes]:
        sent_at = time.monotonic()
        while not self._plane.scheduler.stopping.is_set():
            updates = await asyncio.to_thread(lambda: list(islice(self._updates(), _AT_ONCE)))
            if updates or time.monotonic() - sent_at > _PING_SECONDS:
                yield b"".join(updates) or format_sse_event(comment="ping")
                sent_at = time.monotonic()
            if self._sent_status and self._sent_status.state in FINAL_STATES:
                return
            await asyncio.sleep(0 if len(updates) == _AT_ONCE else TICK_SECONDS)

    def _updates(self) -> Iterator[bytes]:
        """Updates come in step order. The status is read first, so a final one follows all records."""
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
        if job != self._sent_status:
            self._sent_status = job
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
