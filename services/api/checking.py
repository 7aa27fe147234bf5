"""`paceline check` for a submitted job. It runs the author's code, so it runs as a Ray job."""

import shutil
import threading
import time

from fastapi import HTTPException

from paceline.protocol.rest import JobRequest
from paceline.services.api.store import Store
from paceline.services.cluster.ray_jobs import RayJob, RayJobs
from paceline.services.run.folder import RunFolder, new_job_id

CHECK_SECONDS = 600
_AT_ONCE = 2
_PLAN_BYTES = 2**16


class Checker:
    def __init__(self, store: Store, ray_jobs: RayJobs, stopping: threading.Event) -> None:
        self._store, self._ray_jobs, self._stopping = store, ray_jobs, stopping
        self._slots = threading.Semaphore(_AT_ONCE)
        self._scratch = store.path / ".checks"
        shutil.rmtree(self._scratch, ignore_errors=True)

    def check(self, request: JobRequest) -> tuple[bool, str]:
        """Returns whether the check passed, and the plan or the error."""
        if not self._slots.acquire(blocking=False):
            raise HTTPException(429, f"{_AT_ONCE} full checks are running; try again", {"Retry-After": "10"})
        folder = RunFolder(self._scratch / new_job_id())
        name, log = f"paceline-check-{folder.path.name}", folder.controller_log
        try:
            self._store.lay_out(request, folder)
            self._ray_jobs.start(name, ["check", str(folder.job)], folder, self._store.secrets_file(folder))
            if (job := self._end_of(name)).exit_code != 0:
                return False, job.describe_failure(log).replace(f"{folder.shipped}/", "")
            with log.open(errors="replace") as file:
                return True, file.read(_PLAN_BYTES).replace(f"{folder.shipped}/", "")
        finally:
            self._store.discard(folder)
            self._slots.release()

    def _end_of(self, name: str) -> RayJob:
        deadline = time.monotonic() + CHECK_SECONDS
        while (job := self._ray_jobs.find(name)) is None or not job.is_over:
            if self._stopping.wait(0.5) or time.monotonic() > deadline:
                self._ray_jobs.kill(name)
                if self._stopping.is_set():
                    raise HTTPException(503, "the server is stopping")
                raise HTTPException(422, f"the check did not end within {CHECK_SECONDS} s")
        return job
