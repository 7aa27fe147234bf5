"""Reading a job's run folder."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from fastapi import HTTPException, Query

from paceline.protocol.records import EvalRecord, Event, StepMetrics
from paceline.protocol.redaction import longest_secret_bytes, redact
from paceline.protocol.rest import (
    Checkpoint,
    CheckpointList,
    EvalList,
    EventList,
    LogFile,
    LogList,
    LogText,
    MetricsList,
    SampleFlag,
    SampleList,
    SampleOrder,
)
from paceline.services.api.plane import LARGEST, Folder, v1_router
from paceline.services.dashboard.samples import Selection, sample_page
from paceline.services.run.checkpoints import MANIFEST, list_checkpoints, read_manifest
from paceline.services.run.files import records_after, records_from
from paceline.services.run.folder import RunFolder
from paceline.services.run.retention import best_of_run, ranking_figure

router = v1_router(404)
After = Annotated[int, Query(ge=-1, le=LARGEST, description="Only later steps.")]
Limit = Annotated[int, Query(ge=1, le=10_000)]
Offset = Annotated[int, Query(ge=0, le=LARGEST)]
_LOG_PAGE_BYTES = 2**18
_NEWEST_EVENT_BYTES = 2**20


@router.get("/jobs/{id}/metrics")
def get_metrics(folder: Folder, after: After = -1, limit: Limit = 1000) -> MetricsList:
    found = list(islice(records_after(folder.metrics, StepMetrics, after), limit + 1))
    return MetricsList(metrics=found[:limit], next=found[limit - 1].step if found[limit:] else None)


@router.get("/jobs/{id}/evals")
def get_evals(folder: Folder, after: After = -1, limit: Limit = 1000) -> EvalList:
    found = list(islice(records_after(folder.evals, EvalRecord, after), limit + 1))
    return EvalList(evals=found[:limit], next=found[limit - 1].step if found[limit:] else None)


@router.get("/jobs/{id}/samples")
def get_samples(
    folder: Folder,
    step: Annotated[int | None, Query(ge=0, le=LARGEST, description="Unset, the newest.")] = None,
    held_out: Annotated[bool, Query(description="Those of the step's evaluation.")] = False,
    search: Annotated[str, Query(max_length=200, description="Text that a sample holds, in any case.")] = "",
    flag: SampleFlag | None = None,
    sort: Annotated[SampleOrder | None, Query(description="A group takes its first sample's place.")] = None,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> SampleList:
    """Get one step's samples, by group."""
    path = folder.eval_samples if held_out else folder.samples
    return sample_page(path, step, Selection(search, flag, sort), offset, limit)


@router.get("/jobs/{id}/events")
def get_events(
    folder: Folder,
    level: Annotated[list[Literal["info", "warning", "error"]], Query(default_factory=list)],
    cursor: Offset = 0,
    limit: Limit = 1000,
    newest: Annotated[bool, Query(description="The last `limit` of the file's last MiB.")] = False,
) -> EventList:
    if newest and folder.events.exists():
        cursor = max(cursor, folder.events.stat().st_size - _NEWEST_EVENT_BYTES)
    events: deque[Event] = deque(maxlen=limit)
    for event, end in events_from(folder, cursor):
        if not level or event.level in level:
            if len(events) == limit and not newest:
                return EventList(events=list(events), next=cursor, more=True)
            events.append(event)
        cursor = end
    return EventList(events=list(events), next=cursor, more=False)


def events_from(folder: RunFolder, cursor: int) -> Iterator[tuple[Event, int]]:
    for event, end in records_from(folder.events, Event, cursor):
        yield event.model_copy(update={"message": redact(event.message)}), end


@router.get("/jobs/{id}/logs")
def list_logs(folder: Folder) -> LogList:
    return LogList(
        logs=[LogFile(name=name, bytes=path.stat().st_size) for name, path in _logs(folder).items()]
    )


@router.get("/jobs/{id}/logs/{name}")
def get_log(
    folder: Folder,
    name: str,
    offset: Annotated[
        int, Query(ge=-LARGEST, le=LARGEST, description="In bytes; below 0, from the end.")
    ] = 0,
) -> LogText:
    """Get up to 256 KiB of a log."""
    if (path := _logs(folder).get(name)) is None:
        raise HTTPException(404, "the job has no log of this name")
    size, margin = path.stat().st_size, longest_secret_bytes()
    start = max(0, size + offset) if offset < 0 else min(offset, size)
    before = min(start, margin)  # A secret may lie across either end of the page.
    with path.open("rb") as file:
        file.seek(start - before)
        content = redact(file.read(before + _LOG_PAGE_BYTES + margin))[before:]
    if more := len(content) > _LOG_PAGE_BYTES:  # At a line's end, so that no character is cut.
        content = content[: content.rfind(b"\n", 0, _LOG_PAGE_BYTES) + 1 or _LOG_PAGE_BYTES]
    end = start + len(content)
    return LogText(text=content.decode(errors="replace"), next=end, more=more or end < size)


def _logs(folder: RunFolder) -> dict[str, Path]:
    """A name is looked up among these, and never becomes a path."""
    paths = sorted(folder.logs.glob("*.log"))
    return {path.stem: path for path in paths if path.is_file() and not path.is_symlink()}


@router.get("/jobs/{id}/checkpoints")
def get_checkpoints(folder: Folder) -> CheckpointList:
    found, figure = [], None
    for path in list_checkpoints(folder.checkpoints):
        with suppress(FileNotFoundError):  # The job has just pruned it.
            manifest = read_manifest(path)
            saved_at = datetime.fromtimestamp((path / MANIFEST).stat().st_mtime, UTC)
            size = sum(manifest.file_sizes.values())
            found.append(Checkpoint(step=manifest.step, path=str(path), bytes=size, saved_at=saved_at))
            figure = ranking_figure(manifest)
    best = best_of_run(folder, figure, found[-1].step) if found else None
    for each in found:
        each.is_best = each.step == best
    return CheckpointList(checkpoints=found)
