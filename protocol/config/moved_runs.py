"""A run folder's job file holds absolute paths, which must follow the folder when it is copied or moved."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

RUN_INFO = "run.json"
APPLIED_JOB = ".applied.yaml"  # Paceline's own copy of the job, as people edit and run job.yaml


def follow_move(settings: dict[str, Any], job_file: Path) -> dict[str, Any]:
    """For a job file in a run folder, this renames every path that leads into the folder's former place."""
    folder = job_file.absolute().parent
    if not (folder / RUN_INFO).is_file():
        return settings
    if (former := former_place(folder)) is None:
        return settings
    if Path(former).exists() and folder.samefile(former):
        return settings

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(renamed, value))
        if isinstance(value, str) and f"{value}/".startswith(f"{former}/"):
            return str(folder) + value.removeprefix(former)
        return value

    return renamed(settings)


def former_place(folder: Path) -> str | None:
    """Returns where the run folder was when its job last started."""
    # A job that has never started has only job.yaml, and so has a copy that was made without hidden files.
    for path in (folder / APPLIED_JOB, folder / "job.yaml"):
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            if Path(output := yaml.safe_load(path.read_bytes())["output"]).is_absolute():
                return output
    return None
