"""One thread keeps the job database up to date, passes commands on, and starts the next job in the queue.

Only one job at a time asks Ray for resources, so none overtakes another, and an autoscaler sees the demand.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from fastapi import HTTPException

from paceline.protocol.live_state import LiveState
from paceline.protocol.messages import Command, CommandKind
from paceline.protocol.records import FINAL_STATES
from paceline.protocol.redaction import redact
from paceline.services.api.catalog import Entry
from paceline.services.api.exit_handling import handle_exit, progress, requeued, stored_status
from paceline.services.api.store import Store, write_status
from paceline.services.api.transitions import Changes, commanded, scaled
from paceline.services.cluster.inboxes import Inboxes
from paceline.services.cluster.ray_jobs import RayJobs
from paceline.services.run.folder import RunFolder

TICK_SECONDS = 0.5
_CHECKING_SECONDS = 90  # A job that still reads its data or downloads its model holds the queue no longer.
_FINAL_STATUS_SECONDS = 15  # for a job that is not ours to write how it ended, where locks do not reach
_OUT_OF_TOUCH_SECONDS = 30
_log = logging.getLogger("paceline")


class Scheduler:
    def __init__(self, store: Store, ray_jobs: RayJobs, max_jobs: int) -> None:
        self._catalog, self._ray_jobs, self._max_jobs = store.catalog, ray_jobs, max_jobs
        self._store = store
        self._inboxes = Inboxes()
        self._live_states: dict[str, tuple[LiveState, float]] = {}  # the newest of each job, with its time
        self._in_touch_at, self._last_error = time.monotonic(), ""
        self.stopping = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.stopping.set()
            thread.join(_OUT_OF_TOUCH_SECONDS)

    def command(self, job_id: str, kind: CommandKind) -> Entry:
        return self._catalog.change(
            job_id, lambda entry: self._with_status_written(entry, commanded(entry, kind))
        )

    def resume(self, job_id: str, *, apply_changes: bool) -> Entry:
        def resumed(entry: Entry) -> Changes:
            if apply_changes and entry.has_process:
                raise HTTPException(409, "changes apply only to a job that is queued again; cancel it first")
            changes = commanded(entry, "resume")
            if not entry.has_process:
                changes |= requeued(entry) | {"applies_changes": apply_changes or entry.applies_changes}
            return self._with_status_written(entry, changes)

        return self._catalog.change(job_id, resumed)

    def scale(self, job_id: str, replicas: int) -> Entry:
        return self._catalog.change(job_id, lambda entry: scaled(entry, self.live_state(job_id), replicas))

    def live_state(self, job_id: str) -> LiveState | None:
        if (known := self._live_states.get(job_id)) is None:
            return None
        live_state, heard_at = known
        silence = live_state.silent_seconds + time.monotonic() - heard_at
        return live_state.model_copy(update={"silent_seconds": silence})

    def why_unready(self) -> str | None:
        if (seconds := time.monotonic() - self._in_touch_at) < _OUT_OF_TOUCH_SECONDS:
            return None
        cause = self._last_error or "it does not answer"
        return f"out of touch with the Ray cluster for {seconds:.0f} s: {cause}"

    def _run(self) -> None:
        while not self.stopping.wait(TICK_SECONDS):
            with self._logging_errors():
                found = self._inboxes.read()
                self._in_touch_at = time.monotonic()
                for live_state in filter(None, found.values()):
                    with self._logging_errors():
                        self._follow(live_state)
                for entry in self._catalog.with_process():
                    if entry.id not in found:
                        with self._logging_errors():
                            self._look_for_end(entry)
                    elif entry.is_ours and "force_cancel" in entry.pending:  # Its inbox does not take it.
                        self._ray_jobs.kill(str(entry.ray_job))
                self._start_next()

    @contextmanager
    def _logging_errors(self) -> Iterator[None]:
        """An error of one job, or a passing one of Ray, must not end the thread."""
        try:
            yield
        except Exception as error:
            if (message := f"{type(error).__name__}: {error}") != self._last_error:
                _log.warning("will try again: %s", redact(message))
            self._last_error = message

    def _follow(self, live_state: LiveState) -> None:
        status = live_state.status
        self._live_states[status.id] = live_state, time.monotonic()
        if self._catalog.find(status.id) is None:
            found = {"origin": "cluster", "folder": live_state.folder, "submitted_at": datetime.now(UTC)}
            parent = RunFolder(Path(live_state.folder)).parent()
            self._catalog.add(Entry.model_validate(dict(status) | found | {"parent": parent}))

        def heard(entry: Entry) -> Changes:
            # An end shows only once the process is gone, when its resources and its folder are free.
            state = status.state
            if state in FINAL_STATES:
                state = "running" if entry.state in FINAL_STATES else entry.state
            is_placed = entry.is_placed or bool(live_state.actors)
            changes = dict(status) | {"state": state, "has_process": True, "is_placed": is_placed}
            if live_state.actors:  # The run folder now holds the changes.
                changes["applies_changes"] = False
            own_folder = entry.folder if entry.origin == "api" else live_state.folder
            return changes | progress(entry, status) | {"finished_at": None, "folder": own_folder}

        entry = self._catalog.change(status.id, heard)
        if (
            entry.is_ours
            and "force_cancel" in live_state.pending
            and live_state.silent_seconds > _FINAL_STATUS_SECONDS
        ):
            self._ray_jobs.kill(str(entry.ray_job))  # The controller hangs.
        for kind in entry.pending:
            command = Command(kind=kind, replicas=entry.wanted_replicas if kind == "scale" else None)
            if not self._inboxes.send(status.id, command):
                break
            live_state = live_state.model_copy(update={"pending": [*live_state.pending, kind]})
            self._live_states[status.id] = live_state, time.monotonic()
            self._catalog.change(status.id, lambda entry: {"pending": entry.pending[1:]})

    def _look_for_end(self, entry: Entry) -> None:
        folder = RunFolder(Path(entry.folder))
        ray_job = self._ray_jobs.find(str(entry.ray_job)) if entry.is_ours else None
        if ray_job and not ray_job.is_over:
            if {"cancel", "force_cancel"} & set(entry.pending):  # It has no inbox yet, and nothing to lose.
                self._ray_jobs.kill(str(entry.ray_job))
            return
        if folder.is_claimed():
            return
        live_state = self.live_state(entry.id)
        status = stored_status(folder)
        if status is None and live_state and live_state.status.state in FINAL_STATES:
            status = live_state.status
        is_silent = status is None or status.state not in FINAL_STATES
        if (
            is_silent
            and not entry.is_ours
            and live_state
            and live_state.silent_seconds < _FINAL_STATUS_SECONDS
        ):
            return
        self._catalog.change(
            entry.id, lambda entry: self._with_status_written(entry, handle_exit(entry, ray_job, status))
        )
        self._live_states.pop(entry.id, None)

    def _start_next(self) -> None:
        ours = [entry for entry in self._catalog.with_process() if entry.is_ours]
        is_next_asking = any(
            entry.state == "queued"
            or (not entry.is_placed and time.time() - entry.launched_at < _CHECKING_SECONDS)
            for entry in ours
        )
        if is_next_asking or len(ours) >= self._max_jobs or (first := self._catalog.first_in_queue()) is None:
            return

        def launched(entry: Entry) -> Changes:
            if entry.state != "queued":  # A command came between.
                return {}
            name = f"paceline-{entry.id}-{entry.launches + 1}"
            launch = {"ray_job": name, "launches": entry.launches + 1, "launched_at": time.time()}
            return launch | {"state": "starting", "has_process": True, "is_ours": True}

        # Written down first: after a crash in between, the job is found missing, and queued again.
        if (entry := self._catalog.change(first.id, launched)).is_ours:
            folder = RunFolder(Path(entry.folder))
            flags = ["--patient", "--apply-changes"] if entry.applies_changes else ["--patient"]
            arguments = ["run", *flags, str(folder.job)]
            secrets = self._store.secrets_for_launch(folder)
            self._ray_jobs.start(str(entry.ray_job), arguments, folder, secrets)

    @staticmethod
    def _with_status_written(entry: Entry, changes: Changes) -> Changes:
        """Writes status.json for a job that has no process to do so."""
        if changes.get("error"):
            changes = changes | {"error": redact(changes["error"])}
        after, folder = entry.model_copy(update=changes), RunFolder(Path(entry.folder))
        if entry.origin == "api" and not after.has_process and not folder.is_claimed():
            with suppress(OSError):
                write_status(folder, after)
        return changes
