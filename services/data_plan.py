"""Reading and encoding a job's rows, with what its user should know of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from protocol.errors import BadInput
from protocol.job import JobSpec
from services.data.examples import read_examples
from services.data.passages import encode_examples
from services.data.prompts import PromptSet, encode_prompts
from services.data.rows import read_rows
from services.reward_plan import check_rewards


class Rows(NamedTuple):
    """Each with its place. Examples, for an offline algorithm."""

    train: list[tuple[str, Any]]
    held_out: list[tuple[str, Any]]
    warnings: list[str]


class Data(NamedTuple):
    train: PromptSet
    held_out: PromptSet
    warnings: list[str]


def read_job_rows(job: JobSpec) -> Rows:
    """It needs no model, so it comes first."""
    kind = job.algorithm.row_kind

    def read(sources: list[str]) -> Iterator[tuple[str, Any]]:
        return read_rows(sources) if kind is None else read_examples(sources, kind, chat=job.data.chat)

    train, held_out = list(read(job.data.train)), list(islice(read(job.data.eval), job.eval.prompts))
    return Rows(train, held_out, check_rewards(job, train + held_out))


def encode_job_rows(
    job: JobSpec, rows: Rows, tokenizer: Any, context: int, tools: list[dict[str, Any]] | None = None
) -> Data:
    """`context` is the shortest among the models that read these tokens. `tools` are JSON schemas."""
    if (kind := job.algorithm.row_kind) is None:
        limit = _prompt_limit(job, context)
        train, held_out = (encode_prompts(part, tokenizer, job.data, limit, tools) for part in rows[:2])
        too_long = f"with prompts over {limit:,} tokens"
    else:
        if (limit := job.data.max_tokens or context) > context:
            raise BadInput(f"data.max_tokens: {limit} exceeds the model's context of {context}")
        train, held_out = (encode_examples(part, kind, tokenizer, job.data, limit) for part in rows[:2])
        too_long = f"of over {limit:,} tokens" + " or past data.max_prompt_tokens" * bool(
            job.data.max_prompt_tokens
        )
    warnings = [
        f"dropped {prompts.dropped:,} rows of data.{name} {too_long}"
        for name, prompts in (("train", train), ("eval", held_out))
        if prompts.dropped
    ]
    return Data(train, held_out, [*rows.warnings, *warnings, *_warnings(job, train, held_out)])


def _prompt_limit(job: JobSpec, context: int) -> int:
    wanted, new_tokens = job.data.max_prompt_tokens, job.rollout.max_new_tokens
    if (wanted or 1) + new_tokens > context:
        prompt = f"data.max_prompt_tokens: {wanted}" if wanted else "a prompt"
        raise BadInput(
            f"rollout.max_new_tokens: {new_tokens} and {prompt} exceed the model's context of {context}"
        )
    return wanted or context - new_tokens


def _warnings(job: JobSpec, train: PromptSet, held_out: PromptSet) -> Iterator[str]:
    rows = len(train.prompts)
    if rows < job.prompts_per_step:
        yield (
            f"data.train has {rows} rows, fewer than prompts_per_step: {job.prompts_per_step}; "
            "each step wraps around and repeats rows"
        )
    trained = {prompt.as_bytes() for prompt in train.prompts} if held_out.prompts else set()
    if leaked := sum(prompt.as_bytes() in trained for prompt in held_out.prompts):
        what = "prompts" if job.algorithm.is_online else "rows"
        yield f"{leaked:,} of the {len(held_out.prompts):,} {what} of data.eval are in data.train too"
    if job.algorithm.row_kind == "pair":
        sides = (prompt.passages[0].completions for prompt in train.prompts)
        if ties := sum(chosen.tobytes() == rejected.tobytes() for chosen, rejected in sides):
            yield f"in {ties:,} of the {rows:,} pairs of data.train, both answers are the same"
    if len(labels := {prompt.label for prompt in train.prompts}) == 1 and None not in labels:
        yield f"every label of data.train is {str(labels.pop()).lower()}"
