"""`paceline export` for a job's checkpoint. It reads the model and needs torch, so it runs as a Ray job."""

import threading
from pathlib import Path

from fastapi import HTTPException

from paceline.protocol.rest import ExportKind
from paceline.services.api.store import Store
from paceline.services.cluster.ray_jobs import RayJobs
from paceline.services.run.checkpoints import MANIFEST, path_of
from paceline.services.run.files import set_aside
from paceline.services.run.folder import RunFolder, new_job_id

_AT_ONCE = 2


class Exporter:
    def __init__(self, store: Store, ray_jobs: RayJobs) -> None:
        self._store, self._ray_jobs = store, ray_jobs
        self._lock = threading.Lock()
        self._started: dict[Path, str] = {}  # the Ray job of each export whose end nobody has heard of

    def place(self, job_id: str, kind: ExportKind, step: int) -> Path:
        return self._store.path / "exports" / job_id / f"{kind}-step-{step:06}"

    def knows(self, job_id: str, kind: ExportKind, step: int) -> bool:
        """Tells whether the export has begun. It outlives its checkpoint."""
        out = self.place(job_id, kind, step)
        return out in self._started or out.exists()

    def advance(self, job_id: str, run: RunFolder, kind: ExportKind, step: int) -> bool:
        """Starts the export unless it is done or under way, and tells whether it is done."""
        out, manifest = self.place(job_id, kind, step), path_of(run.checkpoints, step) / MANIFEST
        with self._lock:
            if name := self._started.get(out):
                if (job := self._ray_jobs.find(name)) and not job.is_over:
                    return False
                del self._started[out]  # After a failure, the next request tries again.
                if job and not out.exists():
                    raise HTTPException(422, job.describe_failure(_scratch(out, name).controller_log))
            # A step is trained and saved again if its checkpoint was lost.
            if out.exists() and manifest.exists() and manifest.stat().st_mtime > out.stat().st_mtime:
                set_aside(out, "replaced")
            if not out.exists():
                self._start(run, kind, step, out)
            return out.exists()

    def _start(self, run: RunFolder, kind: ExportKind, step: int, out: Path) -> None:
        jobs = map(self._ray_jobs.find, self._started.values())
        if sum(not job.is_over for job in jobs if job) >= _AT_ONCE:
            raise HTTPException(429, f"{_AT_ONCE} exports are running; try again", {"Retry-After": "10"})
        name = f"paceline-export-{new_job_id()}"
        (scratch := _scratch(out, name)).logs.mkdir(parents=True)
        arguments = ["export", str(run.path), "--step", str(step), "--out", str(out)]
        if kind == "adapter":
            arguments.append("--adapter")
        self._ray_jobs.start(name, arguments, scratch, self._store.secrets_file(run))
        self._started[out] = name


def _scratch(out: Path, name: str) -> RunFolder:
    """The Ray job runs and logs here."""
    return RunFolder(out.with_name(f".{name}"))
