"""What a command, or the end of its process, makes of a job. Each function gives the entry's changes."""

from datetime import UTC, datetime
from typing import Any

from fastapi import HTTPException

from paceline.protocol.live_state import LiveState
from paceline.protocol.messages import CommandKind
from paceline.protocol.records import FINAL_STATES, JobState
from paceline.services.api.catalog import Entry

Changes = dict[str, Any]
_MOST_PENDING = 16


def commanded(entry: Entry, kind: CommandKind) -> Changes:
    """Asking for what already holds is no error, so a client may repeat itself."""
    is_cancel = kind in ("cancel", "force_cancel")
    if entry.has_process:
        if entry.is_cancelling and not is_cancel:
            raise HTTPException(409, "the job is being cancelled; resume it once it has ended")
        pending = [*entry.pending, kind] if entry.pending[-1:] != [kind] else entry.pending
        return {"pending": pending[-_MOST_PENDING:], "is_cancelling": is_cancel}
    if entry.state not in FINAL_STATES:
        if kind == "checkpoint":
            raise HTTPException(409, "the job waits for its turn, so it has nothing new to save")
        return ended("cancelled") if is_cancel else waiting("paused" if kind == "pause" else "queued")
    if is_cancel and entry.state == "cancelled":
        return {}
    if kind != "resume" or entry.state == "succeeded":
        raise HTTPException(409, f"the job has already ended: {entry.state}")
    if entry.origin != "api":
        raise HTTPException(409, "this server did not start the job; the command that did resumes it")
    return waiting("queued") | {"revivals": 0}


def scaled(entry: Entry, live_state: LiveState | None, replicas: int) -> Changes:
    if not entry.has_process or live_state is None or not live_state.actors:
        raise HTTPException(409, "the job has no actors now")
    if not live_state.most_replicas:
        raise HTTPException(409, "an offline job has no replicas, and a deterministic one must keep its own")
    if replicas > live_state.most_replicas:
        reason = "they share the trainer's devices; 'placement: separate' lifts that"
        raise HTTPException(
            409, f"this job can have {live_state.most_replicas} replicas at most, as {reason}"
        )
    return commanded(entry, "scale") | {
        "pending": [*entry.pending, "scale"][-_MOST_PENDING:],
        "wanted_replicas": replicas,
    }


def waiting(state: JobState) -> Changes:
    return _without_process() | {"state": state, "error": None, "finished_at": None, "was_refused": False}


def ended(state: JobState, error: str | None = None) -> Changes:
    return _without_process() | {
        "state": state,
        "error": error,
        "finished_at": datetime.now(UTC),
        "applies_changes": False,
    }


def _without_process() -> Changes:
    return {"has_process": False, "is_ours": False, "is_placed": False, "is_cancelling": False, "pending": []}
