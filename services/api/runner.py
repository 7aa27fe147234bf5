"""Starting jobs, ending them, and keeping each one's status true when its process cannot."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from protocol.errors import BadInput, JobFailed
from protocol.job import JobSpec
from protocol.records import FINAL_STATES, JobStatus
from services.api.job_process import JobProcess
from services.api.store import JobStore, read_status, record_end
from services.run.folder import RunFolder

STOP_SECONDS = 20  # for jobs to end by themselves, before they are killed


class _LiveJob(NamedTuple):
    process: JobProcess
    watcher: threading.Thread


class JobRunner:
    def __init__(self, store: JobStore, environment: Mapping[str, str]) -> None:
        self._store, self._environment = store, environment
        self._live: dict[Path, _LiveJob] = {}
        self._is_stopping = False
        self._lock = threading.Lock()  # Requests and watchers run in threads.

    def submit(self, job: JobSpec) -> JobStatus:
        with self._lock:
            if self._is_stopping:
                raise JobFailed("the server is stopping")
            folder = self._store.create(job)
            status = read_status(folder)
            try:
                process = JobProcess(folder, self._environment)
            except OSError as error:
                record_end(folder, "failed", f"cannot start the job's process: {error}")
                return read_status(folder)
            watcher = threading.Thread(target=self._watch, args=(folder, process), daemon=True)
            self._live[folder.path] = _LiveJob(process, watcher)
            watcher.start()
            return status

    def status(self, folder: RunFolder) -> JobStatus:
        status = read_status(folder)
        if status.state in FINAL_STATES:
            return status
        with self._lock:
            if folder.path not in self._live:
                # The claim is refused while a process that outlived its server, or a resumed one, holds it.
                with suppress(BadInput), folder.claim():
                    record_end(folder, "failed", f"it was cut off; `paceline run {folder.job}` resumes it")
        return read_status(folder)

    def stop(self) -> None:
        with self._lock:
            self._is_stopping = True
            jobs = list(self._live.values())
        for job in jobs:
            job.process.interrupt()
        deadline = time.monotonic() + STOP_SECONDS
        for job in jobs:
            job.watcher.join(max(0, deadline - time.monotonic()))
            if job.watcher.is_alive():
                job.process.kill()
                job.watcher.join(STOP_SECONDS)

    def _watch(self, folder: RunFolder, process: JobProcess) -> None:
        process.wait()
        with self._lock:
            del self._live[folder.path]
            if self._is_stopping:
                record_end(folder, "cancelled")
            else:
                record_end(folder, "failed", process.describe_failure())
