"""A control plane's jobs, from Python. Lists are fetched page by page, as they are read."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from paceline.protocol import rest as schemas
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import load_job, resolve_paths
from paceline.protocol.config.spec import as_list
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import EvalRecord, Event, JobState, SampleRecord, StepMetrics
from paceline.protocol.rest import LOCAL_SERVER, Job
from paceline.services.client.connection import Connection, job_path, retrying
from paceline.services.client.fetching import fetch_export
from paceline.services.client.shipping import as_request, shipped

_SUBMIT_TRIES = 3
_CHECK_SECONDS = 700  # The server gives up first.
_PAGE = 1000


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


class Client:
    def __init__(self, server: str | None = None, *, say: Callable[[str], None] = _to_stderr) -> None:
        """`say` is told what is shipped and what is left out.

        The token comes from `PACELINE_TOKEN`, or else from a server that this user runs on this machine.
        """
        self._connection = Connection(server or os.environ.get("PACELINE_SERVER") or LOCAL_SERVER)
        self._say = say

    def submit(
        self,
        file: str | Path,
        overrides: Sequence[str] = (),
        *,
        ship: bool = True,
        extras: Sequence[str | Path] = (),
        key: str | None = None,
    ) -> Job:
        if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() and key):
            raise BadInput("--key must be printable ASCII, with no space at either end")
        request = self._request(file, overrides, ship, extras)
        headers = {"Idempotency-Key": key or secrets.token_hex(16)}  # so that trying again is safe
        with_retries = retrying(_SUBMIT_TRIES)
        return with_retries(self._connection.call, Job, "POST", "/v1/jobs", json=request, headers=headers)

    def validate(
        self,
        file: str | Path,
        overrides: Sequence[str] = (),
        *,
        ship: bool = True,
        extras: Sequence[str | Path] = (),
    ) -> str:
        """Returns what `paceline check` prints on the cluster."""
        request, path = self._request(file, overrides, ship, extras), "/v1/jobs/validate?full=true"
        reply = self._connection.call(schemas.Validation, "POST", path, json=request, timeout=_CHECK_SECONDS)
        return (reply.plan or "").rstrip()

    def jobs(self, states: Sequence[JobState] = (), name: str = "", limit: int = 50) -> schemas.JobList:
        """Lists jobs, newest first."""
        found, cursor = list[Job](), None
        while True:
            query = {"state": list(as_list(states)), "name": name, "limit": min(limit - len(found), _PAGE)}
            page = self._connection.get(schemas.JobList, "/v1/jobs", cursor=cursor, **query)
            found, cursor = found + page.jobs, page.next
            if cursor is None or len(found) >= limit:
                return schemas.JobList(jobs=found, total=page.total, next=cursor)

    def status(self, job_id: str) -> Job:
        return self._connection.get(Job, job_path(job_id))

    def watch(self, job_id: str) -> Iterator[Job | Event | StepMetrics]:
        """Yields the job's updates from its start until it ends, also across a restart of the server."""
        return self._connection.follow(job_id)

    def wait(self, job_id: str) -> Job:
        """Raises `JobFailed` unless the job succeeds."""
        last = [update for update in self.watch(job_id) if isinstance(update, Job)][-1]
        if last.state != "succeeded":
            raise JobFailed(last.error or "the job was cancelled")
        return last

    def pause(self, job_id: str) -> Job:
        return self._command(job_id, "pause")

    def resume(self, job_id: str, *, apply_changes: bool = False) -> Job:
        return self._command(job_id, "resume", params={"apply_changes": True} if apply_changes else {})

    def checkpoint(self, job_id: str) -> Job:
        return self._command(job_id, "checkpoint")

    def cancel(self, job_id: str, *, force: bool = False) -> Job:
        return self._command(job_id, "cancel", params={"force": force})

    def scale(self, job_id: str, replicas: int) -> Job:
        return self._command(job_id, "scale", json={"replicas": replicas})

    def metrics(self, job_id: str, after: int = -1) -> Iterator[StepMetrics]:
        page = schemas.MetricsList(metrics=[], next=after)
        while page.next is not None:
            page = self._connection.get(schemas.MetricsList, job_path(job_id, "metrics"), after=page.next)
            yield from page.metrics

    def evals(self, job_id: str, after: int = -1) -> Iterator[EvalRecord]:
        page = schemas.EvalList(evals=[], next=after)
        while page.next is not None:
            page = self._connection.get(schemas.EvalList, job_path(job_id, "evals"), after=page.next)
            yield from page.evals

    def events(self, job_id: str) -> Iterator[Event]:
        page = schemas.EventList(events=[], next=0, more=True)
        while page.more:
            page = self._connection.get(schemas.EventList, job_path(job_id, "events"), cursor=page.next)
            yield from page.events

    def samples(self, job_id: str, step: int | None = None) -> Iterator[SampleRecord]:
        """Yields the samples of one step, by default the newest."""
        path = job_path(job_id, "samples")
        page = self._connection.get(schemas.SampleList, path, step=step)
        while True:
            yield from (sample for group in page.groups for sample in group.samples)
            if page.next is None:
                return
            page = self._connection.get(schemas.SampleList, path, step=page.step, offset=page.next)

    def checkpoints(self, job_id: str) -> list[schemas.Checkpoint]:
        return self._connection.get(schemas.CheckpointList, job_path(job_id, "checkpoints")).checkpoints

    def download(self, job_id: str, folder: str | Path, *, adapter: bool = False) -> None:
        """Fetches the exported model, or LoRA's adapter alone, into a new folder."""
        fetch_export(self._connection, job_id, "adapter" if adapter else "model", Path(folder), self._say)

    def actors(self, job_id: str) -> list[schemas.ActorGroupState]:
        return self._connection.get(schemas.ActorGroupList, job_path(job_id, "actors")).groups

    def log_sizes(self, job_id: str) -> dict[str, int]:
        """Returns each log's size in bytes, by name."""
        listed = self._connection.get(schemas.LogList, job_path(job_id, "logs"))
        return {log.name: log.bytes for log in listed.logs}

    def log(self, job_id: str, name: str = "controller", offset: int = 0) -> schemas.LogText:
        return self._connection.get(schemas.LogText, job_path(job_id, "logs", name), offset=offset)

    def _command(self, job_id: str, name: str, **request: Any) -> Job:
        return self._connection.call(Job, "POST", job_path(job_id, name), **request)

    def _request(
        self, file: str | Path, overrides: Sequence[str], ship: bool, extras: Sequence[str | Path]
    ) -> dict[str, Any]:
        if isinstance(file, JobSpec):
            raise BadInput("a client takes a job file's path, and not a JobSpec")
        job = load_job(file := Path(file), overrides)
        if job.output != resolve_paths(job.model_copy(update={"output": None}), file.parent).output:
            self._say("'output' is left out: the server chooses the run folder")
        if extras and not ship:
            raise BadInput("--with has no effect with --no-ship")
        self._connection.await_start()
        if not ship:
            return as_request(job)
        home = file.parent.resolve() if ".." in file.parts else file.absolute().parent  # as in its paths
        return shipped(job, home, list(map(Path, extras)), self._connection, self._say)
