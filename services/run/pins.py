"""The Hub commits that a run began from. It keeps them when it resumes."""

from protocol.errors import BadInput
from protocol.job import JobSpec
from protocol.records import CheckpointManifest, PinnedModel
from services.run.checkpoints import newest_usable
from services.run.files import NewerFormat
from services.run.folder import RunFolder


def pinned_revision(job: JobSpec) -> str | None:
    saved = _newest_manifest(job)
    return saved.model.revision if saved and saved.model.name == job.model else None


def pinned_adapter_revision(job: JobSpec) -> str | None:
    adapter = saved.adapter if (saved := _newest_manifest(job)) else None
    return adapter.revision if adapter and job.lora and adapter.name == job.lora.adapter else None


def pinned_others(job: JobSpec) -> dict[str, PinnedModel]:
    return saved.others if (saved := _newest_manifest(job)) else {}


def _newest_manifest(job: JobSpec) -> CheckpointManifest | None:
    folder = RunFolder.of(job)
    if not folder.check():
        return None
    try:
        newest = newest_usable(folder.checkpoints)
    except BadInput as error:
        if isinstance(error, NewerFormat) or not job.checkpoint.url:
            raise
        return None  # The URL may have a sound one. If not, `find_resume` refuses.
    return newest.manifest if newest else None
