"""Which held-out rows a job evaluates, and how their figures are broken down."""

import json
import math
import os
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput, suggestion
from paceline.services.data.prompt_set import PromptSet

MAX_SLICES = 256  # Every record of a run holds them all.


def reached_rows(source_ends: list[int], is_leaked: np.ndarray, count: int | None) -> np.ndarray:
    """The sources take turns from their tops until `count` rows are taken, and leaked ones do not count."""
    if count is None:
        return np.ones(len(is_leaked), bool)
    turns = np.zeros(len(is_leaked), int)
    for first, end in pairwise([0, *source_ends]):
        is_usable = ~is_leaked[first:end]
        turns[first:end] = np.cumsum(is_usable) - is_usable
    order = np.argsort(turns, kind="stable")
    is_usable, is_reached = ~is_leaked[order], np.empty(len(order), bool)
    is_reached[order] = np.cumsum(is_usable) - is_usable < count
    return is_reached


def slices_of(rows: PromptSet, column: str | None) -> dict[str, list[int]]:
    """Lists the rows for each value of the column, or else for each source."""
    slices: dict[str, list[int]] = {}
    if column is None:
        spans = pairwise(accumulate((source.rows for source in rows.sources), initial=0))
        for name, (first, end) in zip(_source_names(rows), spans, strict=True):
            slices.setdefault(name, []).extend(range(first, end))
        return {name: numbers for name, numbers in slices.items() if numbers}
    for number, prompt in enumerate(rows.prompts):
        value = prompt.row.column(column)
        name = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        slices.setdefault(name, []).append(number)
    ordered = sorted(slices, key=lambda name: (len(name) if name.isdecimal() else math.inf, name))
    return {name: slices[name] for name in ordered}


def _source_names(rows: PromptSet) -> list[str]:
    """Files are named from their common folder, so that the names hold when a job moves."""
    names = [source.name for source in rows.sources]
    folders = [Path(name).parent for name in names if Path(name).is_absolute()]
    return [name.removeprefix(f"{os.path.commonpath(folders)}/") for name in names] if folders else names


def check_evaluation(job: JobSpec, rows: PromptSet, context: int, *, trains: bool) -> None:
    """`rows` are those that will be evaluated."""
    spec = job.eval
    if spec.max_new_tokens and rows.longest + spec.max_new_tokens > context:
        raise BadInput(
            f"eval.max_new_tokens: {spec.max_new_tokens} and the longest evaluated prompt, of {rows.longest} "
            f"tokens, exceed the model's context of {context}"
        )
    if spec.by is None:
        return
    known = {name for prompt in rows.prompts for name in prompt.row.column_names()}
    if spec.by not in known:
        raise BadInput(f"eval.by: no row has the column '{spec.by}'; {suggestion(spec.by, known)}")
    if trains and (count := len(slices_of(rows, spec.by))) > MAX_SLICES:
        raise BadInput(f"eval.by: '{spec.by}' has {count:,} values, past the limit of {MAX_SLICES}")
