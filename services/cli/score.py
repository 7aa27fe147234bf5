"""`paceline score`: the rewards of given completions."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError
from rich.console import Console

from paceline.protocol.config.functions import module_within, with_place
from paceline.protocol.config.job_file import YamlParser, describe_problems
from paceline.protocol.config.rewards import RewardSpec, ScoringSpec
from paceline.protocol.config.secret_options import with_secret_values
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Reward, RewardRequest, RewardSetup
from paceline.protocol.redaction import redact
from paceline.services.cli.arguments import Columns, source_of
from paceline.services.cli.terminal import redacted_output
from paceline.services.cli.text import plain

if TYPE_CHECKING:
    from paceline.services.data.rows.scored_rows import CompletionRow
    from paceline.workers.rewards.function import RewardFunction
    from paceline.workers.rewards.pool import RewardPool

_DEFAULTS = ScoringSpec()
_ROWS_AT_ONCE = 1024
_LARGEST_GROUP = 4096  # as in a job


def score(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Rows that hold a 'completion'.")],
    reward: Annotated[
        list[str],
        typer.Option(
            help="A built-in name, file.py:function or {name: ..., options: ...}. Repeat it to sum."
        ),
    ],
    column: Columns = None,
    chat: Annotated[bool, typer.Option("--chat", help="As data.chat in a job.")] = False,
    tokenizer: Annotated[
        str | None, typer.Option(help="A model folder or Hub id, for rewards that count tokens.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="For each sample of a reward's call.")] = _DEFAULTS.seconds,
    memory_gib: Annotated[float, typer.Option(help="For one reward process.")] = _DEFAULTS.memory_gib,
    processes: Annotated[int, typer.Option(help="Plain calls at once.")] = _DEFAULTS.processes,
    concurrency: Annotated[int, typer.Option(help="Async calls at once.")] = _DEFAULTS.concurrency,
    on_failure: Annotated[
        str, typer.Option(help="penalize: a failed row gets its group's lowest reward, or 0. skip: null.")
    ] = _DEFAULTS.on_failure,
) -> None:
    """Score rows that hold a completion. Prints one JSON object a line, with 'reward'."""
    import asyncio

    from paceline.services.data.rows.scored_rows import read_completions, tokenized
    from paceline.services.plan.rewards import load_checked

    limits = {
        "seconds": seconds,
        "memory_gib": memory_gib,
        "processes": processes,
        "concurrency": concurrency,
        "on_failure": on_failure,
    }
    try:
        scoring = ScoringSpec.model_validate(limits)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInput(f"--{str(problem['loc'][0]).replace('_', '-')}: {problem['msg'].lower()}") from None
    setup = RewardSetup(rewards=[with_secret_values(_reward_spec(text)) for text in reward], scoring=scoring)
    given = read_completions(source_of(file, column), chat=chat)
    if tokenizer is not None:
        given = tokenized(given, tokenizer)
    chunks = _chunks(given)
    first = next(chunks)
    with redacted_output(), redirect_stdout(sys.stderr):  # A reward's file may print as it loads.
        functions = load_checked(setup, [(each.where, each.row) for each in first])
    _check_tokens(functions, first)
    try:
        with redacted_output(with_stdout=False):  # Reward processes print to stderr.
            asyncio.run(_score_all(setup, functions, chain([first], chunks)))
    except BrokenPipeError:  # The reader has seen enough. Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _chunks(given: Iterator["CompletionRow"]) -> Iterator[list["CompletionRow"]]:
    """Each chunk ends with a group, whose samples a reward may compare, unless that group is very large."""
    chunk: list[CompletionRow] = []
    for each in given:
        if len(chunk) >= _LARGEST_GROUP + _ROWS_AT_ONCE or (
            len(chunk) >= _ROWS_AT_ONCE and each.row != chunk[-1].row
        ):
            yield chunk
            chunk = []
        chunk.append(each)
    yield chunk


def _reward_spec(text: str) -> RewardSpec:
    try:
        spec = RewardSpec.model_validate(
            YamlParser().parse(text, "--reward") if text.startswith("{") else text
        )
    except ValidationError as error:
        raise BadInput(f"--reward: {describe_problems(error.errors())}") from None
    if spec.is_model:
        raise BadInput(f"--reward: '{spec.name}' names a reward model, which runs only in a job")

    def absolute(file: str) -> str:
        return os.path.abspath(os.path.expanduser(file))  # noqa: PTH100, PTH111

    return spec.with_functions(partial(with_place, file=absolute, module=partial(module_within, Path())))


def _check_tokens(functions: list["RewardFunction"], given: list["CompletionRow"]) -> None:
    if lacking := next((each for each in given if each.ids is None), None):
        for function in functions:
            if function.reads("completion_ids"):
                raise BadInput(
                    f"{lacking.where}: reward '{function.name}' reads completion_ids; "
                    "give --tokenizer, or a 'completion_ids' column"
                )


async def _score_all(
    setup: RewardSetup, functions: list["RewardFunction"], chunks: Iterator[list["CompletionRow"]]
) -> None:
    from paceline.services.controller.scoring.reward_failures import NO_VALUE, WINDOW, failure
    from paceline.services.plan.rewards import check_rows
    from paceline.workers.rewards.pool import RewardPool

    count, scored, failures, example = 0, 0, 0, None
    strict = [function for function in functions if not function.convention.fills_gaps]
    async with RewardPool(setup) as pool:
        for chunk in chunks:
            _check_tokens(functions, chunk)
            check_rows(strict, [(each.where, each.row) for each in chunk])
            for reward in await _score_chunk(pool, chunk, setup.scoring):
                sys.stdout.write(json.dumps(_record(count, reward)) + "\n")
                count, scored = count + 1, scored + (reward.total is not None)
                if reward.error:
                    failures, example = failures + 1, example or reward
            sys.stdout.flush()
    if example is None:
        if not scored:
            _warn(NO_VALUE)
        return
    summary = f"{failures:,} of {count:,} rows failed to score"
    if failures == count or (count >= WINDOW and failures >= setup.scoring.max_failure_share * count):
        raise failure(summary, example)
    _warn(f"{summary}: {example.error}")


async def _score_chunk(
    pool: "RewardPool", chunk: list["CompletionRow"], scoring: ScoringSpec
) -> list[Reward]:
    """Neighbours that differ only in their completions are a group, as in a job."""
    import asyncio

    from paceline.services.controller.scoring.reward_failures import penalized

    requests = []
    for (row, is_text), members in groupby(chunk, lambda each: (each.row, each.turns is None)):
        group = list(members)
        request = RewardRequest(
            row=row,
            completions=[each.completion for each in group],
            completion_ids=[each.ids or [] for each in group],
            truncated=[each.truncated for each in group],
            turns=None if is_text else [each.turns or [] for each in group],
        )
        requests.append(request)
    groups = await asyncio.gather(*map(pool.score, requests))
    return [reward for group in groups for reward in penalized(group, scoring.on_failure)]


def _record(number: int, reward: Reward) -> dict[str, Any]:
    record = {"row": number, "reward": reward.total, "rewards": reward.parts, "unparsed": reward.unparsed}
    return record | ({"error": redact(reward.error)} if reward.error else {})


def _warn(text: str) -> None:
    Console(stderr=True).print(plain("warning: ", "yellow") + plain(text), soft_wrap=True)
