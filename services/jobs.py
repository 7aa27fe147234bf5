"""Python programs plan and run jobs through these functions, as `paceline check` and `paceline run` do."""

from dataclasses import replace
from pathlib import Path

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import resolve_paths, with_paths
from paceline.protocol.errors import BadInput
from paceline.protocol.records import JobStatus
from paceline.services.plan.plan import Plan, make_plan
from paceline.services.plan.stop_tokens import check_stop_tokens
from paceline.services.run.journal import Observer
from paceline.services.run.pins import (
    revision_of,
    saved_manifest,
    with_dataset_commits,
    with_kept_defaults,
    with_kept_exports,
)

__all__ = ["Observer", "plan_job", "run_job"]


def plan_job(job: JobSpec, *, with_weights: bool = True, apply_changes: bool = False) -> Plan:
    """A job that resumes keeps the Hub commits that it started with."""
    return _plan(job, with_weights=with_weights, apply_changes=apply_changes, asks_url=False)


def plan_run(job: JobSpec, *, apply_changes: bool = False) -> Plan:
    """Unlike `plan_job`, this also finds a run that only `checkpoint.url` still has."""
    return _plan(job, with_weights=True, apply_changes=apply_changes, asks_url=True)


def run_job(
    job: JobSpec, observer: Observer | None = None, *, patient: bool = False, apply_changes: bool = False
) -> JobStatus:
    """Run the job until it succeeds or is cancelled. Raise `BadInput` or `JobFailed` otherwise."""
    # Ray takes seconds to import, and a plan needs none.
    from paceline.services.controller.job import run_plan

    return run_plan(plan_run(job, apply_changes=apply_changes), observer, is_patient=patient)


def _plan(job: JobSpec, *, with_weights: bool, apply_changes: bool, asks_url: bool) -> Plan:
    if not isinstance(job, JobSpec):
        raise BadInput(f"expected a JobSpec, not {job!r:.80}; load_job reads one from a file")
    # One that was read from a file is resolved, and its Hub ids must not turn into folders that lie here.
    if _without_hub_ids(resolved := resolve_paths(job, Path.cwd())) != _without_hub_ids(job):
        job = resolved
    saved = saved_manifest(job, asks_url=asks_url)
    job, commits = with_dataset_commits(job, saved.history.datasets if saved else {})
    if saved is None:
        plan = make_plan(job, with_weights=with_weights)
        if with_weights:  # A run that is under way goes on as it began.
            check_stop_tokens(plan)
    else:
        job = with_kept_exports(with_kept_defaults(job, saved), saved, apply_changes=apply_changes)
        revisions = (
            revision_of(saved.model, job.model),
            revision_of(saved.adapter, job.lora.adapter if job.lora else None),
        )
        plan = make_plan(job, *revisions, with_weights=with_weights, pins=saved.others)
    return replace(plan, datasets=commits, apply_changes=apply_changes)


def _without_hub_ids(job: JobSpec) -> JobSpec:
    """Of models' names, only those that are plainly relative paths stay."""

    def model(name: str) -> str:
        return name if name.startswith((".", "~")) else ""

    return with_paths(job, source=str, code=str, model=model)
