"""What a run began with and keeps when it resumes: Hub commits, other runs' exports, and former defaults."""

import re
from contextlib import suppress
from pathlib import Path

from paceline.protocol.config.data import HUB_DATA, DataSource, SourceSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import with_paths
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ModelSource
from paceline.protocol.records import CheckpointManifest
from paceline.services.run import format_1
from paceline.services.run.checkpoints import MANIFEST, newest_usable, read_manifest
from paceline.services.run.files import NewerFormat, parse_record
from paceline.services.run.folder import RunFolder
from paceline.services.run.manifest import with_settings
from paceline.services.run.remote_store import RemoteStore
from paceline.workers.hf.files import KEPT_EXPORT, model_folder


def saved_manifest(job: JobSpec, *, asks_url: bool = False) -> CheckpointManifest | None:
    """Returns the manifest of the checkpoint that the job will resume from."""
    folder, newest = RunFolder.of(job), None
    if folder.check():
        try:
            newest = newest_usable(folder.checkpoints)
        except BadInput as error:  # The URL may have a sound one. If not, `find_resume` refuses.
            if isinstance(error, NewerFormat) or not job.checkpoint.url:
                raise
    if newest is None:
        return _manifest_at_url(job, folder) if asks_url else None
    return saved_at(newest.path, job)


def saved_at(checkpoint: Path, job: JobSpec) -> CheckpointManifest:
    folder = RunFolder(checkpoint.parent.parent)
    return format_1.with_saved_job(read_manifest(checkpoint), lambda: format_1.saved_job_text(folder), job)


def _manifest_at_url(job: JobSpec, folder: RunFolder) -> CheckpointManifest | None:
    if not (remote := RemoteStore.of(job, folder)) or not (text := remote.read_newest(MANIFEST)):
        return None
    try:
        saved = parse_record(text, CheckpointManifest, MANIFEST)
    except BadInput:  # The fetch says so, and looks for an earlier one.
        return None
    return format_1.with_saved_job(saved, lambda: remote.read_newest(folder.applied_job.name), job)


def revision_of(source: ModelSource | None, name: str | None) -> str | None:
    """A commit holds while the job names the same model."""
    return source.revision if source and source.name == name else None


def model_commit(saved: CheckpointManifest, job: JobSpec) -> str | None:
    """Under another `model_revision` the Hub is asked again, and the weights then decide."""
    return (
        revision_of(saved.model, job.model) if saved.job.get("model_revision") == job.model_revision else None
    )


def with_kept_defaults(job: JobSpec, saved: CheckpointManifest) -> JobSpec:
    """Where a default has changed since the run began, a job that leaves the key unset keeps its value."""
    applies = {
        "data": True,
        "algorithm": job.algorithm.name == saved.job.get("algorithm", {}).get("name"),
        "scoring": job.is_rewarded,
        "lora": job.lora is not None,
    }
    kept = {}
    for key, value in saved.history.kept_defaults.items():
        name, setting = key.split(".")
        section = getattr(job, name)
        if applies[name] and (setting not in section.model_fields_set or getattr(section, setting) is None):
            kept[key] = min(value, job.prompts_per_step) if key == "algorithm.minibatches" else value
    return with_settings(job, kept)


def with_kept_exports(job: JobSpec, saved: CheckpointManifest, *, apply_changes: bool) -> JobSpec:
    """A run that the job builds on may have gone on since, and then keeps that export under another name."""
    models = [
        saved.policy,
        *(model for role, model in saved.others.items() if role == "critic" or not apply_changes),
    ]
    sources = [source for model in models for source in (model.source, model.adapter) if source]

    def place(name: str) -> str:
        for source in sources:
            if Path(name).is_absolute() and re.fullmatch(f"{re.escape(name)}({KEPT_EXPORT})?", source.name):
                with suppress(BadInput):  # `find_resume` says what has changed.
                    return str(model_folder(source.model_copy(update={"name": name})))
        return name

    return with_paths(job, source=str, code=str, model=place)


def with_dataset_commits(job: JobSpec, pins: dict[str, str]) -> tuple[JobSpec, dict[str, str]]:
    """Returns the job with a commit for each Hub dataset, and those commits by `name@revision`."""
    commits = dict(pins)

    def pinned(given: DataSource) -> DataSource:
        if not (source := SourceSpec.of(given)).path.startswith(HUB_DATA):
            return given
        from paceline.services.data.readers.hub import hub_commit  # `datasets` is slow to import.

        key = f"{source.path}@{source.revision or 'main'}"
        if not (commit := commits.get(key) or hub_commit(source)):
            return given
        commits[key] = commit
        return source.model_copy(update={"revision": commit})

    sources = {"data.train": list(map(pinned, job.data.train)), "data.eval": list(map(pinned, job.data.eval))}
    return with_settings(job, sources), commits
