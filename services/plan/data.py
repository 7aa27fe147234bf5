"""Reading and encoding a job's rows, with what its user should know of them."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.held_out import check_evaluation, reached_rows
from paceline.services.data.large_sets import encode_large
from paceline.services.data.media.encoder import MediaEncoder
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.data.order import Mixture, sample_rows
from paceline.services.data.prompt_set import PromptSet, SourceRows
from paceline.services.data.prompts import Encoder, PromptEncoder
from paceline.services.data.rows.mapping import misspelt_names
from paceline.services.data.rows.store import Placed, RowStore
from paceline.services.data.tokenized_examples import OfflineEncoder
from paceline.services.plan.rewards import check_rewards

# Up to this many rows are all tokenized, and shown to the rewards, before the job starts. It decides which
# kind of fingerprint a checkpoint holds, so it must never change.
SMALL_ROWS = 10_000
_CHECKED_ROWS = 2000  # of a larger set


class JobRows(NamedTuple):
    """Each row comes with its place. For an offline algorithm, rows are examples."""

    train: RowStore
    held_out: RowStore
    checked: list[Placed]  # all of a small set, and a sample of a large one
    warnings: list[str]
    is_evaluated: np.ndarray  # for each held-out row
    is_held_out: bool  # It is False if `data.eval` names a training source.
    trains: bool = True  # It is False for `paceline eval`.


class Data(NamedTuple):
    train: PromptSet
    held_out: PromptSet
    warnings: list[str]


class _Encoded(NamedTuple):
    prompts: PromptSet
    keys: np.ndarray  # of the rows that are kept, like the marks
    marks: np.ndarray


def read_job_rows(job: JobSpec, *, trains: bool = True) -> JobRows:
    """It needs no model, so it comes first. Unless the job `trains`, held-out rows stand for all."""
    kind, data = job.algorithm.row_kind, job.data
    read_held_out = partial(RowStore, data.sources(held_out=True), kind, chat=data.chat, held_out=True)
    held_out, is_read_for_training = read_held_out(limit=job.eval.prompts), trains or not data.eval
    warnings = list(misspelt_names(data.sources()))
    try:
        trained = RowStore(data.sources(), kind, chat=data.chat)
    except BadInput as error:
        if is_read_for_training:
            raise
        trained = RowStore([], kind, chat=False)
        warnings.append(f"rows that were trained on may count, as {error}")

    is_leaked, training_sources = _leaks(trained, held_out, job)
    if job.eval.prompts and is_leaked.any():  # Later rows take their places.
        held_out = read_held_out()
        is_leaked, training_sources = _leaks(trained, held_out, job)
    is_reached = reached_rows(held_out.source_ends, is_leaked, job.eval.prompts)
    if leaks := int((is_leaked & is_reached).sum()):
        warnings.append(
            f"left out {leaks:,} of the {is_reached.sum():,} rows of data.eval, as data.train has them too"
        )
    warnings += [
        f"data.eval names {name}, which is trained on, so it is not held out" for name in training_sources
    ]

    train = trained if is_read_for_training else held_out
    checked = [*_rows_to_check(train, job.seed), *_rows_to_check(held_out, job.seed)]
    is_sample = len(checked) < len(train) + len(held_out)
    scope = f" (in a sample of {len(checked):,} rows)" if is_sample else ""
    warnings += [warning + scope for warning in check_rewards(job, checked)]
    return JobRows(train, held_out, checked, warnings, is_reached & ~is_leaked, not training_sources, trains)


def _leaks(train: RowStore, held_out: RowStore, job: JobSpec) -> tuple[np.ndarray, list[str]]:
    """Returns which held-out rows are trained on too, and the training sources that `data.eval` names.

    The rows of such a source are no leaks: the job asks for them.
    """
    is_leaked, named = _also_in(train, held_out, job), []
    paths = {source.path for source in train.sources}
    for source, (first, end) in zip(held_out.sources, pairwise([0, *held_out.source_ends]), strict=True):
        # One path may also hold a training split and another.
        if source.path in paths and end > first and is_leaked[first:end].all():
            is_leaked[first:end] = False
            named.append(source.path)
    return is_leaked, named


def _also_in(train: RowStore, held_out: RowStore, job: JobSpec) -> np.ndarray:
    keys, trained_keys = held_out.row_keys(), train.row_keys()
    is_shared = np.isin(keys, trained_keys)
    if job.rollout.rewards_itself:  # It makes its task from the whole row, and all prompts may be the same.
        tasks = {repr(row) for _, row in train.select(np.flatnonzero(np.isin(trained_keys, keys)))}
        is_shared[is_shared] = [repr(row) in tasks for _, row in held_out.select(np.flatnonzero(is_shared))]
    return is_shared


def _rows_to_check(store: RowStore, seed: int) -> list[Placed]:
    if len(store) <= SMALL_ROWS:
        return list(store)
    # A small source beside a large one would escape the sample.
    firsts = [row for row in store.source_ends if row < len(store)]
    return list(store.select(np.union1d(sample_rows(seed, len(store), _CHECKED_ROWS), [0, *firsts])))


def encode_job_rows(
    job: JobSpec,
    rows: JobRows,
    chat: ChatFormat,
    context: int,
    tools: list[dict[str, Any]] | None = None,
    multimodal: MultimodalProcessor | None = None,
) -> Data:
    """`context` is the shortest among the models that read these tokens. `tools` are JSON schemas."""
    encoder = MediaEncoder(_encoder(job, chat, context, tools), multimodal)
    held_out = _encode(job, rows.held_out, encoder, rows.is_evaluated)
    if rows.train is not rows.held_out:
        train = _encode(job, rows.train, encoder, np.ones(len(rows.train), bool))
    elif not (train := held_out).prompts.prompts:
        raise BadInput(
            "data.train has every row of data.eval too; to evaluate on those, name the same source"
        )
    evaluated = held_out.prompts if held_out.prompts.prompts else train.prompts
    check_evaluation(job, evaluated, context, trains=rows.trains)
    too_long = f"with prompts over {encoder.limit:,} tokens"
    if not job.algorithm.is_online:
        too_long = f"of over {encoder.limit:,} tokens"
        if job.data.max_prompt_tokens:
            too_long += " or past data.max_prompt_tokens"
    warnings = [
        f"dropped {prompts.dropped:,} rows of data.{name} {too_long}"
        for name, prompts in (("train", train.prompts), ("eval", held_out.prompts))
        if prompts.dropped and (name == "eval" or train is not held_out)
    ]
    if rows.trains and train is not held_out:
        warnings += _warnings(job, train)
    return Data(train.prompts, held_out.prompts, [*rows.warnings, *warnings])


def _encoder(job: JobSpec, chat: ChatFormat, context: int, tools: Any) -> Encoder:
    if (kind := job.algorithm.row_kind) is None:
        limit = _prompt_limit(job, context)
        # Episodes render later turns with the job's tools, so a row's own must not be in their first.
        return PromptEncoder(chat, job.data, limit, tools, shows_row_tools=not job.rollout.has_episodes)
    if (limit := job.data.max_tokens or context) > context:
        raise BadInput(f"data.max_tokens: {limit} exceeds the model's context of {context}")
    return OfflineEncoder(kind, chat, job.data, limit, generates=not job.algorithm.trains_scalar_head)


def _prompt_limit(job: JobSpec, context: int) -> int:
    wanted, new_tokens = job.data.max_prompt_tokens, job.rollout.max_new_tokens
    if (wanted or 1) + new_tokens > context:
        prompt = f"data.max_prompt_tokens: {wanted}" if wanted else "a prompt"
        raise BadInput(
            f"rollout.max_new_tokens: {new_tokens} and {prompt} exceed the model's context of {context}"
        )
    return wanted or context - new_tokens


def _encode(job: JobSpec, store: RowStore, encoder: Encoder, is_wanted: np.ndarray) -> _Encoded:
    if len(store) > SMALL_ROWS and is_wanted.any():
        prompts, is_kept = encode_large(store, is_wanted, encoder, _row_budget(job, encoder.limit))
    else:
        fitted, is_kept = list(encoder.fitting(store.select(np.flatnonzero(is_wanted)))), is_wanted.copy()
        prompts, is_kept[is_wanted] = encoder.collect(fitted), [each is not None for each in fitted]
    for source, (first, end) in zip(store.sources, pairwise([0, *store.source_ends]), strict=True):
        kept = int(is_kept[first:end].sum())
        name = source.path + "".join(f", {part}" for part in (source.config, source.split) if part)
        prompts.sources.append(SourceRows(name, kept, int(is_wanted[first:end].sum()) - kept))
    if len(store.sources) > 1 and any(source.weight for source in store.sources):
        if empty := next((source for source in prompts.sources if not source.rows), None):
            raise BadInput(f"{empty.name} cannot have its weight: {encoder.nothing_fits(empty.dropped)}")
        weights = [source.weight or 1 for source in store.sources]
        prompts.mixture = Mixture([source.rows for source in prompts.sources], weights)
    keys = store.row_keys()[is_kept]
    prompts.duplicates = int((np.diff(np.sort(keys)) == 0).sum())
    marks = np.frombuffer(store.marks, bool)
    return _Encoded(prompts, keys, marks[is_kept] if store.kind else marks)


def _row_budget(job: JobSpec, limit: int) -> int:
    """A row of up to this many tokens fits every role's `token_budget`."""
    budgets = [engine.token_budget for engine in job.engines().values() if engine.token_budget]
    if not budgets:
        return limit
    if job.algorithm.is_online:
        return min(budgets) - max(job.rollout.max_new_tokens, job.eval_new_tokens)
    # KTO joins the longest prompt to the longest completion, which may come from two rows.
    return 0 if job.algorithm.row_kind == "labelled" and min(budgets) < limit else min(budgets)


def _warnings(job: JobSpec, train: _Encoded) -> Iterator[str]:
    rows = len(train.keys)
    if rows < job.prompts_per_step:
        yield (
            f"data.train has {rows} rows, fewer than prompts_per_step: {job.prompts_per_step}; "
            "each step wraps around and repeats rows"
        )
    marked = int(train.marks.sum())
    if job.algorithm.row_kind == "pair" and marked:
        yield f"in {marked:,} of the {rows:,} pairs of data.train, both answers are the same"
    if job.algorithm.row_kind == "labelled" and marked in (0, rows):
        yield f"every label of data.train is {str(bool(marked)).lower()}"
