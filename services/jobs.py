"""Running a job from Python, as `paceline check` and `paceline run` do."""

from pathlib import Path

from protocol.errors import BadInput
from protocol.job import JobSpec
from protocol.job_file import resolve_paths, with_paths
from protocol.records import JobStatus
from services.plan import Plan, make_plan
from services.run.journal import Observer
from services.run.pins import pinned_adapter_revision, pinned_others, pinned_revision

__all__ = ["Observer", "plan_job", "run_job"]


def plan_job(job: JobSpec, *, with_weights: bool = True) -> Plan:
    """A job that resumes keeps the Hub commits that it started with."""
    if not isinstance(job, JobSpec):
        raise BadInput(f"expected a JobSpec, not {job!r:.80}; load_job reads one from a file")
    # One that was read from a file is resolved, and its Hub ids must not turn into folders that lie here.
    if _without_hub_ids(resolved := resolve_paths(job, Path.cwd())) != _without_hub_ids(job):
        job = resolved
    revisions = pinned_revision(job), pinned_adapter_revision(job)
    return make_plan(job, *revisions, with_weights=with_weights, pins=pinned_others(job))


def run_job(job: JobSpec, observer: Observer | None = None, *, patient: bool = False) -> JobStatus:
    """Until it succeeds or is cancelled. Raises `BadInput` or `JobFailed` otherwise."""
    from services.controller.job import run_plan  # Ray takes seconds to import, and a plan needs none.

    return run_plan(plan_job(job), observer, is_patient=patient)


def _without_hub_ids(job: JobSpec) -> JobSpec:
    """Of models' names, only those that are plainly relative paths stay."""

    def model(name: str) -> str:
        return name if name.startswith((".", "~")) else ""

    return with_paths(job, source=str, code=str, model=model)
