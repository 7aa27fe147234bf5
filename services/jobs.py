"""Running a job from Python, as `paceline check` and `paceline run` do."""

from pathlib import Path

from protocol.job import JobSpec
from protocol.job_file import resolve_paths
from protocol.records import JobStatus
from services.plan import Plan, make_plan
from services.run.journal import Observer
from services.run.resume import pinned_adapter_revision, pinned_others, pinned_revision

__all__ = ["Observer", "plan_job", "run_job"]


def plan_job(job: JobSpec, *, with_weights: bool = True) -> Plan:
    """A job that resumes keeps the Hub commits that it started with."""
    if job.output is None:  # It was built in Python, not read from a file.
        job = resolve_paths(job, Path.cwd())
    revisions = pinned_revision(job), pinned_adapter_revision(job)
    return make_plan(job, *revisions, with_weights=with_weights, pins=pinned_others(job))


def run_job(job: JobSpec, observer: Observer | None = None, *, patient: bool = False) -> JobStatus:
    """Until it succeeds or is cancelled. Raises `BadInput` or `JobFailed` otherwise."""
    from services.controller.job import run_plan  # Ray takes seconds to import, and a plan needs none.

    return run_plan(plan_job(job), observer, is_patient=patient)
