"""A control plane's jobs, from Python. Lists are fetched page by page, as they are read."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from paceline.protocol import rest as schemas
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import YamlParser, read_settings
from paceline.protocol.config.spec import as_list
from paceline.protocol.config.sweeps import single_job, sweep_jobs
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import EvalRecord, Event, JobState, SampleRecord, StepMetrics
from paceline.protocol.rest import LOCAL_SERVER, Job
from paceline.services.client.connection import Connection, job_path, retrying
from paceline.services.client.fetching import fetch_checkpoint, fetch_export
from paceline.services.client.shipping import as_request, shipped, shipped_from_here

_SUBMIT_TRIES = 3
_CHECK_SECONDS = 700  # The server gives up first.
_PAGE = 1000


def _to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def _idempotency_key(given: str | None) -> str:
    """Every request has one, so that trying again is safe."""
    if given is None:
        return secrets.token_hex(16)
    if not (given.isascii() and given.isprintable() and given == given.strip() and given):
        raise BadInput("--key must be printable ASCII, with no space at either end")
    return given


class Client:
    """Wherever a method takes `job_id`, the start of an id or a job's name will do, if it fits one job."""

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
        key = _idempotency_key(key)
        return self._queue("/v1/jobs", self._requests(file, overrides, None, ship, extras)[0], key)

    def sweep(
        self,
        file: str | Path,
        sweeps: Sequence[str],
        overrides: Sequence[str] = (),
        *,
        ship: bool = True,
        extras: Sequence[str | Path] = (),
        key: str | None = None,
    ) -> list[Job]:
        """Queues a job for each combination of `sweeps`, such as `["optimizer.lr=1e-6,1e-5", "seed=0,1"]`.

        None is queued unless the keys and values of all are valid.
        """
        key = _idempotency_key(key)
        requests = self._requests(file, overrides, as_list(sweeps), ship, extras)
        return [self._queue("/v1/jobs", each, f"{key}-{n}") for n, each in enumerate(requests, 1)]

    def fork(
        self,
        job_id: str,
        overrides: Sequence[str] = (),
        *,
        step: schemas.StepChoice = None,
        extras: Sequence[str | Path] = (),
        key: str | None = None,
    ) -> Job:
        """Queues a new job that goes on from a kept checkpoint: a step's, `"best"`, or else the newest.

        `extras` join the job's shipped files, under their paths from the current folder.
        """
        key, path = _idempotency_key(key), job_path(self.status(job_id).id, "fork")
        files = shipped_from_here(list(map(Path, extras)), self._connection)
        request = {"step": step, "overrides": list(as_list(overrides)), "files": files}
        return self._queue(path, request, key)

    def validate(
        self,
        file: str | Path,
        overrides: Sequence[str] = (),
        *,
        ship: bool = True,
        extras: Sequence[str | Path] = (),
    ) -> str:
        """Returns what `paceline check` prints on the cluster."""
        (request,), path = self._requests(file, overrides, None, ship, extras), "/v1/jobs/validate?full=true"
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

    def samples(
        self, job_id: str, step: int | None = None, *, held_out: bool = False
    ) -> Iterator[SampleRecord]:
        """Yields the samples of one step or of its evaluation, by default the newest."""
        path = job_path(job_id, "samples")
        page = self._connection.get(schemas.SampleList, path, step=step, held_out=held_out)
        while True:
            yield from (sample for group in page.groups for sample in group.samples)
            if page.next is None:
                return
            page = self._connection.get(
                schemas.SampleList, path, step=page.step, held_out=held_out, offset=page.next
            )

    def checkpoints(self, job_id: str) -> list[schemas.Checkpoint]:
        return self._connection.get(schemas.CheckpointList, job_path(job_id, "checkpoints")).checkpoints

    def download(self, job_id: str, folder: str | Path, *, adapter: bool = False) -> None:
        """Fetches the exported model, or LoRA's adapter alone, into a new folder."""
        fetch_export(self._connection, job_id, "adapter" if adapter else "model", Path(folder), self._say)

    def export(
        self, job_id: str, folder: str | Path, *, step: schemas.StepChoice = None, adapter: bool = False
    ) -> int:
        """Exports a kept checkpoint into a new folder: a step's, `"best"`, or else the newest.

        Returns its step.
        """
        kind: schemas.ExportKind = "adapter" if adapter else "model"
        return fetch_checkpoint(self._connection, self.status(job_id).id, kind, Path(folder), self._say, step)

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

    def _queue(self, path: str, request: dict[str, Any], key: str) -> Job:
        with_retries, headers = retrying(_SUBMIT_TRIES), {"Idempotency-Key": key}
        return with_retries(self._connection.call, Job, "POST", path, json=request, headers=headers)

    def _requests(
        self,
        file: str | Path,
        overrides: Sequence[str],
        sweeps: Sequence[str] | None,
        ship: bool,
        extras: Sequence[str | Path],
    ) -> list[dict[str, Any]]:
        if isinstance(file, JobSpec):
            raise BadInput("a client takes a job file's path, and not a JobSpec")
        file, overrides = Path(file), as_list(overrides)
        jobs = [single_job(file, overrides)] if sweeps is None else sweep_jobs(file, sweeps, overrides)
        overridden = (override.partition("=")[0] for override in overrides)
        if "output" in (*read_settings(file, YamlParser()), *overridden):
            self._say("'output' is left out: the server chooses the run folder")
        if extras and not ship:
            raise BadInput("--with has no effect with --no-ship")
        self._connection.await_start()
        if not ship:
            return list(map(as_request, jobs))
        home = file.parent.resolve() if ".." in file.parts else file.absolute().parent  # as in its paths
        say_once = cache(self._say)
        return [shipped(job, home, list(map(Path, extras)), self._connection, say_once) for job in jobs]
