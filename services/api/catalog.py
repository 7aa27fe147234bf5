"""The job database. Metrics, samples and events stay in the run folders."""

import json
import sqlite3
import threading
import unicodedata
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from paceline.protocol.errors import BadInput
from paceline.protocol.records import JobState
from paceline.protocol.rest import Job

FORMAT_VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    idempotency_key TEXT UNIQUE,
    name TEXT NOT NULL,
    state TEXT NOT NULL,
    has_process INTEGER NOT NULL,
    entry TEXT NOT NULL
);
CREATE INDEX by_state ON jobs (state);
CREATE INDEX by_process ON jobs (has_process);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Entry(Job):
    """Adds what only the scheduler needs. Here, `pending` are the commands not yet in the job's inbox."""

    idempotency_key: str | None = None
    request_digest: str | None = None
    has_process: bool = False  # as far as we know
    is_ours: bool = False  # That process is the Ray job `ray_job`.
    launched_at: float = 0.0
    launches: int = 0
    is_placed: bool = False  # It has had its resources since the launch.
    is_cancelling: bool = False
    applies_changes: bool = False  # Its next launch gets `--apply-changes`.
    wanted_replicas: int | None = None  # of a pending `scale`
    revivals: int = 0  # automatic restarts in a row, with no new checkpoint between them
    revived_from: int = 0  # the step that the latest automatic restart resumed from


class Catalog:
    def __init__(self, path: Path) -> None:
        self._lock = threading.RLock()  # Requests and the scheduler share one connection.
        try:
            # No write-ahead log: it needs shared memory, which network file systems lack.
            self._database = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
            self._database.create_function("folded", 1, _folded, deterministic=True)
            [(version,)] = self._run("PRAGMA user_version")
            if version == 0:
                self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise BadInput(
                f"cannot open {path}: {error}; move it away, and the run folders rebuild it"
            ) from None
        if version > FORMAT_VERSION:
            raise BadInput(f"{path} has format {version}, from a newer Paceline; upgrade")

    def add(self, entry: Entry) -> None:
        self._run(
            "INSERT INTO jobs (id, idempotency_key, name, state, has_process, entry) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            entry.id,
            entry.idempotency_key,
            *_changeable(entry),
        )

    def change(self, job_id: str, changes: Callable[[Entry], dict[str, Any]]) -> Entry:
        """Nothing comes between reading the entry and writing it."""
        with self._lock:
            [old] = self._entries("id = ?", job_id)
            if (new := _timed(old.model_copy(update=changes(old)))) != old:
                query = "UPDATE jobs SET name = ?, state = ?, has_process = ?, entry = ? WHERE id = ?"
                self._run(query, *_changeable(new), job_id)
            return new

    def find(self, job_id: str) -> Entry | None:
        return next(iter(self._entries("id = ?", job_id)), None)

    def matching(self, text: str, limit: int) -> list[Entry]:
        """Lists the jobs that have this name, or whose id starts so, newest first."""
        return self._entries("name = ? OR instr(id, ?) = 1 ORDER BY number DESC LIMIT ?", text, text, limit)

    def find_by_key(self, idempotency_key: str) -> Entry | None:
        return next(iter(self._entries("idempotency_key = ?", idempotency_key)), None)

    def with_process(self) -> list[Entry]:
        return self._entries("has_process = 1")

    def first_in_queue(self) -> Entry | None:
        return next(iter(self._entries("state = 'queued' AND has_process = 0 ORDER BY number LIMIT 1")), None)

    def ids(self) -> set[str]:
        return {job_id for (job_id,) in self._run("SELECT id FROM jobs")}

    def count_by_state(self) -> dict[str, int]:
        return dict(self._run("SELECT state, count(*) FROM jobs GROUP BY state"))

    def page(
        self, states: Sequence[JobState], name: str, cursor: int | None, limit: int
    ) -> tuple[list[Entry], int, int | None]:
        """Returns a page, newest first, the total and the next cursor. New jobs do not shift later pages."""
        matches = (
            "(? = '[]' OR state IN (SELECT value FROM json_each(?))) "
            "AND (instr(folded(name), ?) OR instr(id, ?) = 1)"
        )
        values = json.dumps(states), json.dumps(states), _folded(name), _folded(name)
        [(total,)] = self._run(f"SELECT count(*) FROM jobs WHERE {matches}", *values)
        rows = self._run(
            f"SELECT number, entry FROM jobs WHERE {matches} AND number <= coalesce(?, number) "
            "ORDER BY number DESC LIMIT ?",
            *values,
            cursor,
            limit + 1,
        )
        entries = [Entry.model_validate_json(text) for _, text in rows[:limit]]
        return entries, total, rows[limit][0] if len(rows) > limit else None

    def _entries(self, condition: str, *values: Any) -> list[Entry]:
        rows = self._run(f"SELECT entry FROM jobs WHERE {condition}", *values)
        return [Entry.model_validate_json(text) for (text,) in rows]

    def _run(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()


def _timed(entry: Entry) -> Entry:
    """A job's clock runs only while it has a process that does not wait for resources."""
    is_running, now = entry.has_process and entry.state != "queued", datetime.now(UTC)
    if is_running:
        return entry.model_copy(update={"running_since": entry.running_since or now})
    seconds = (now - (entry.running_since or now)).total_seconds()
    return entry.model_copy(update={"running_since": None, "run_seconds": entry.run_seconds + seconds})


def _folded(text: str) -> str:
    """Drops case and accents. SQLite's own `lower` knows only ASCII."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _changeable(entry: Entry) -> tuple[str, str, bool, str]:
    return entry.name, entry.state, entry.has_process, entry.model_dump_json()
