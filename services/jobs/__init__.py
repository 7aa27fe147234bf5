"""Python programs plan and run jobs through these functions, as `paceline check` and `paceline run` do."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import (
    YamlParser,
    describe_problems,
    read_settings,
    resolve_paths,
    with_paths,
)
from paceline.protocol.errors import BadInput
from paceline.protocol.records import JobStatus
from paceline.services.jobs.inputs import Inputs
from paceline.services.jobs.progress import ProgressBar, default_observer
from paceline.services.plan.plan import Plan, make_plan
from paceline.services.plan.stop_tokens import check_stop_tokens
from paceline.services.run.logger import Observer
from paceline.services.run.pins import (
    model_commit,
    revision_of,
    saved_manifest,
    with_dataset_commits,
    with_kept_defaults,
    with_kept_exports,
)

__all__ = ["Observer", "ProgressBar", "plan_job", "run_job"]
Job = JobSpec | Mapping[str, Any] | str | Path | None


def plan_job(job: Job = None, *, with_weights: bool = True, apply_changes: bool = False, **keys: Any) -> Plan:
    """A job that resumes keeps the Hub commits that it started with."""
    with _as_spec(job, keys) as spec:
        return _plan(spec, with_weights=with_weights, apply_changes=apply_changes, asks_url=False)


def plan_run(job: JobSpec, *, apply_changes: bool = False) -> Plan:
    """Unlike `plan_job`, this also finds a run that only `checkpoint.url` still has."""
    return _plan(job, with_weights=True, apply_changes=apply_changes, asks_url=True)


def run_job(
    job: Job = None,
    observer: Observer | None = None,
    *,
    patient: bool = False,
    apply_changes: bool = False,
    **keys: Any,
) -> JobStatus:
    """Run the job until it succeeds or is cancelled. Raise `BadInput` or `JobFailed` otherwise.

    `job` is a `JobSpec`, a job file, or a dict of a job file's keys. `keys` add to the last two, or stand
    alone. Where a file names a function or data, they may hold the callable or the rows themselves.
    """
    # Ray takes seconds to import, and a plan needs none.
    from paceline.services.controller.job import run_plan

    if observer is not None and not hasattr(observer, "on_status"):
        raise BadInput(f"expected an Observer, not {observer!r:.80}")
    with _as_spec(job, keys) as spec:
        plan = plan_run(spec, apply_changes=apply_changes)
        return run_plan(plan, observer or default_observer(), is_patient=patient)


def _as_spec(job: Job, keys: dict[str, Any]) -> AbstractContextManager[JobSpec]:
    if isinstance(job, JobSpec):
        if keys:  # Its defaults are filled in, and some of them depend on other keys.
            raise BadInput(
                f"a JobSpec is complete; to set '{min(keys)}', pass its job file or a dict instead"
            )
        return nullcontext(job)
    inputs = Inputs()
    if isinstance(job, str | Path):
        settings, base = read_settings(Path(job), YamlParser()), Path(job).parent
    elif isinstance(job, Mapping | None):
        settings, base = dict(job or {}), Path.cwd()
    else:
        raise BadInput(f"expected a JobSpec, a job file or a dict of its keys, not {job!r:.80}")
    try:
        spec = JobSpec.model_validate(inputs.named(_merged(settings, keys)))
    except ValidationError as error:
        raise BadInput(describe_problems(error.errors()).lstrip("\n")) from None
    return inputs.written(resolve_paths(spec, base))


def _merged(settings: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
    """A dict changes only those keys of a section that it names."""
    if isinstance(settings.get("algorithm"), str) and isinstance(keys.get("algorithm"), dict):
        settings = settings | {"algorithm": {"name": settings["algorithm"]}}
    merged = settings | keys
    for key, value in keys.items():
        if type(value) is dict and type(settings.get(key)) is dict:
            merged[key] = _merged(settings[key], value)
    return merged


def _plan(job: JobSpec, *, with_weights: bool, apply_changes: bool, asks_url: bool) -> Plan:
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
            model_commit(saved, job),
            revision_of(saved.adapter, job.lora.adapter if job.lora else None),
        )
        plan = make_plan(job, *revisions, with_weights=with_weights, pins=saved.others)
    return replace(
        plan, datasets=commits, apply_changes=apply_changes, layout_keys=saved.layout_keys if saved else {}
    )


def _without_hub_ids(job: JobSpec) -> JobSpec:
    """Of models' names, only those that are plainly relative paths stay."""

    def model(name: str) -> str:
        return name if name.startswith((".", "~")) else ""

    return with_paths(job, source=str, code=str, model=model)
