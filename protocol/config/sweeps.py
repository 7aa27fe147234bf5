"""A sweep is one job for each combination of values. Its jobs, like forks, are named by what differs."""

import json
import math
import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import YamlParser, load_job
from paceline.protocol.config.secret_options import spelt_out_secrets
from paceline.protocol.errors import BadInput

MAX_SWEEP_JOBS = 100
_NAME_CHARACTERS = 100
_VALUE_CHARACTERS = 32
_LEAST_STEM_CHARACTERS = 20


def sweep_jobs(file: Path, sweeps: Sequence[str], overrides: Sequence[str] = ()) -> list[JobSpec]:
    """Each of `sweeps` is `key=value,value`. The last key's values change fastest."""
    axes = _axes(sweeps, overrides)
    if (count := math.prod(map(len, axes.values()))) > MAX_SWEEP_JOBS:
        raise BadInput(f"the sweep has {count:,} combinations, past the limit of {MAX_SWEEP_JOBS}")
    choices = list(product(*(range(len(values)) for values in axes.values())))
    jobs = []
    for choice in choices:
        own = [f"{key}={json.dumps(axes[key][index])}" for key, index in zip(axes, choice, strict=True)]
        # A section such as `algorithm=dapo` goes first, as it would replace the keys that were set within it.
        outermost_first = sorted([*overrides, *own], key=lambda each: each.partition("=")[0].count("."))
        jobs.append(load_job(file, outermost_first))
    secrets = [secret for job in jobs for secret in spelt_out_secrets(job).values()]
    labels = [_labels(key, values, list(axes), secrets) for key, values in axes.items()]
    endings = ["".join(own[index] for own, index in zip(labels, choice, strict=True)) for choice in choices]
    if max(map(len, endings)) > _NAME_CHARACTERS - _LEAST_STEM_CHARACTERS:
        endings = [f"_{number}" for number in range(1, count + 1)]
    room = _NAME_CHARACTERS - max(map(len, endings))
    named = [
        job.model_copy(update={"name": job.name[:room] + ending})
        for job, ending in zip(jobs, endings, strict=True)
    ]
    urls = [job.checkpoint.url for job in named]
    return [_with_own_url(job) if urls.count(job.checkpoint.url) > 1 else job for job in named]


def single_job(file: Path, overrides: Sequence[str]) -> JobSpec:
    """Loads the job. Where a list is refused that would make a sweep, the error says how to ask for one."""
    try:
        return load_job(file, overrides)
    except BadInput as error:
        lists = [override for override in overrides if override.partition("=")[2].startswith("[")]
        try:
            sweep_jobs(file, lists, [override for override in overrides if override not in lists])
        except BadInput:
            raise error from None
        raise BadInput(f"{error}\nFor a job for each value, put --sweep before the key") from None


def name_of_fork(job: JobSpec, step: int, overrides: Sequence[str]) -> str:
    """`job` still has its parent's name."""
    settings, secrets = dict(each.split("=", 1) for each in overrides), list(spelt_out_secrets(job).values())
    ending = f"-from-{step}"
    for key, text in settings.items():
        word = _word(text, secrets)
        label = f"_{_short_key(key, list(settings))}" + (f"-{word}" if word else "")
        if len(ending + label) <= _NAME_CHARACTERS - _LEAST_STEM_CHARACTERS:
            ending += label
    return job.name[: _NAME_CHARACTERS - len(ending)] + ending


def _axes(sweeps: Sequence[str], overrides: Sequence[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    parser, fixed = YamlParser(), {override.partition("=")[0] for override in overrides}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        origin = f"--sweep {key:.200}"  # Its values may be secrets.
        values = parser.parse(f"[{text}]", origin)
        if isinstance(values, list) and len(values) == 1:  # One value is no sweep, so it is the list itself.
            (values,) = values
        if not isinstance(values, list) or len(values) < 2:
            raise BadInput(f"{origin}: give two values or more, as in --sweep optimizer.lr=1e-6,1e-5")
        if len({json.dumps(value, sort_keys=True) for value in values}) < len(values):
            raise BadInput(f"{origin}: a value is given twice")
        if key in axes or key in fixed:
            raise BadInput(f"{origin}: the key is given twice")
        if key in ("name", "output"):
            raise BadInput(f"{origin}: each job of a sweep gets its own")
        axes[key] = values
    if not axes:
        raise BadInput("a sweep needs a key and its values, such as optimizer.lr=1e-6,1e-5")
    return axes


def _labels(key: str, values: list[Any], keys: list[str], secrets: list[str]) -> list[str]:
    """Values that no short word tells apart are numbered."""
    words = [_word(value, secrets) for value in values]
    if not all(words) or len(set(words)) < len(words):
        words = [str(number) for number in range(1, len(values) + 1)]
    return [f"_{_short_key(key, keys)}-{word}" for word in words]


def _short_key(key: str, keys: list[str]) -> str:
    def last(dotted: str) -> str:
        return dotted.removesuffix(".name").rpartition(".")[2]

    short = last(key) if sum(last(other) == last(key) for other in keys) == 1 else key
    return re.sub(r"[^\w.]+", "-", short)


def _word(value: Any, secrets: list[str]) -> str:
    """Returns the value as part of a name, or nothing if it is a list, a secret or too long."""
    text = "null" if value is None else value
    if not isinstance(text, str) or any(secret in text for secret in secrets):
        return ""
    word = re.split(r"[/:]", text)[-1]
    return word if re.fullmatch(rf"[\w.+-]{{1,{_VALUE_CHARACTERS}}}", word) else ""


def _with_own_url(job: JobSpec) -> JobSpec:
    """Runs at one URL would take each other's checkpoints for their own."""
    if job.checkpoint.url is None:
        return job
    checkpoint = job.checkpoint.model_copy(update={"url": f"{job.checkpoint.url.rstrip('/')}/{job.name}"})
    return job.model_copy(update={"checkpoint": checkpoint})
