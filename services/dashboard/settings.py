"""A job's settings as a flat table, which can be searched and compared."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field

from paceline.protocol.config.job_file import load_job
from paceline.protocol.config.secret_options import remember_secrets_of, with_secret_names
from paceline.protocol.redaction import redact
from paceline.services.run.folder import RunFolder


class Settings(BaseModel):
    values: dict[str, Any] = Field(
        description="By dotted key, with each secret as the name of its variable. A path into the run "
        "folder is relative to it, so that the files which two jobs uploaded compare as equal."
    )
    changed: list[str] = Field(description="The keys whose values are not the defaults.")


def read_settings(folder: RunFolder) -> Settings:
    # People edit job.yaml, and an edit is no setting of the run until a start has applied it.
    job = load_job(folder.applied_job if folder.applied_job.exists() else folder.job)
    remember_secrets_of(job)
    job = with_secret_names(job)
    values = dict(_dotted(job.model_dump(mode="json"), f"{job.output}/"))
    changed = dict(_dotted(job.model_dump(mode="json", exclude_defaults=True), ""))
    return redact(Settings(values=values, changed=[key for key in values if key in changed]))


def _dotted(value: Any, run_folder: str, *key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _dotted(item, run_folder, *key, str(name))
    else:
        yield ".".join(key), _relative(value, run_folder)


def _relative(value: Any, run_folder: str) -> Any:
    if isinstance(value, list):
        return [_relative(item, run_folder) for item in value]
    return value.removeprefix(run_folder) if isinstance(value, str) else value
