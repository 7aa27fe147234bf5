"""`paceline eval` reports accuracy and pass@k."""

import json
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError
from rich import box
from rich.console import Console
from rich.table import Column, Table

from paceline.protocol.config.evaluation import EvalSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import describe_problems, load_job
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.records import EvalFigures, EvalRecord
from paceline.protocol.redaction import redact
from paceline.services.cli.arguments import AsJson, JobFile, Overrides
from paceline.services.cli.text import plain
from paceline.workers.runtime.importing import collection_paused

_AFTER_PASS_RATES = ("reward_mean", "truncated_share", "unparsed", "failed", "unscored")


def evaluate(
    context: typer.Context,
    job: JobFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=1, max=1024, help="Per row.")] = 1,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw only from the likeliest tokens.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest completion.")] = None,
    by: Annotated[str | None, typer.Option(help="A column to break the figures down by.")] = None,
    right: Annotated[str | None, typer.Option(help="The reward that says what is right.")] = None,
    threshold: Annotated[float, typer.Option(help="Its least value that counts as right.")] = 1.0,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A checkpoint of this job, in place of its model.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new JSONL file for every sample.")] = None,
    as_json: AsJson = False,
) -> None:
    """Sample and score a job's held-out rows, or else its training rows. model=... evaluates any model.

    An option that is not given takes its value from the job's eval section.
    """
    errors = Console(stderr=True)
    spec = _with_options(load_job(job, overrides or ()), context)
    if out and (out.exists() or not out.absolute().parent.is_dir()):
        raise BadInput(f"--out: {out} {'exists already' if out.exists() else 'is in no folder that exists'}")
    with collection_paused():
        from paceline.services.controller.evaluation import standalone
        from paceline.services.run.files import append_records

    checkpoint = checkpoint and checkpoint.absolute()
    with errors.status("evaluating"):
        plan = standalone.plan_evaluation(spec, checkpoint)
        for warning in plan.warnings:
            errors.print(plain(f"warning: {warning}", "yellow"))
        evaluation = standalone.evaluate(plan, checkpoint, lambda text: errors.print(plain(text, "yellow")))
    record, right = redact(evaluation.record), spec.right_reward
    if out:
        append_records(out, redact(list(evaluation.samples)))
    if not record.pass_at:  # What a reward logs beside its value shows only now.
        kept = f"; the samples are in {out}" if out else ""
        raise BadInput(
            f"--right: no reward is logged as '{right}'; {suggestion(right, record.rewards)}{kept}"
        )
    rows = "held-out" if record.held_out else "training-set"
    rule = f"a sample is right where '{right}' is at least {spec.eval.threshold:g}"
    errors.print(plain(f"these are {rows} rows; {rule}", "dim"))
    if as_json:
        for name, figures in _slices(record):
            print(json.dumps({"slice": name} | _columns(figures) | figures.by_name()))
    else:
        Console().print(_table(record))


def _with_options(job: JobSpec, context: typer.Context) -> JobSpec:
    """Unlike overrides, the options also apply to a job without held-out rows."""
    sources = {key: context.get_parameter_source(key) for key in EvalSpec.model_fields}
    given = {key: context.params[key] for key, each in sources.items() if each and each.name != "DEFAULT"}
    try:
        job = job.model_copy(update={"eval": EvalSpec.model_validate(job.eval.model_dump() | given)})
    except ValidationError as error:
        raise BadInput(describe_problems(error.errors())) from None
    if problem := job.unknown_reward(job.right_reward):
        raise BadInput(f"--right: {problem}")
    return job


def _slices(record: EvalRecord) -> list[tuple[str | None, EvalFigures]]:
    """The figures of all rows come last, under None."""
    return [*record.slices.items(), (None, record)]


def _columns(figures: EvalFigures) -> dict[str, float | None]:
    named = figures.by_name()
    pass_rates = (name for name in named if name.startswith("pass@"))
    return {name: named.get(name) for name in ("prompts", "accuracy", *pass_rates, *_AFTER_PASS_RATES)}


def _table(record: EvalRecord) -> Table:
    headings = (Column(name, justify="right") for name in _columns(record))
    means = ", ".join(f"{name} {_number(mean)}" for name, mean in record.rewards.items())
    caption = plain(f"± is the standard error over prompts. Each reward's mean: {means}")
    table = Table(Column(plain(record.by or "")), *headings, box=box.SIMPLE_HEAD, caption=caption)
    for name, figures in _slices(record):
        cells = {column: _number(value) for column, value in _columns(figures).items()}
        for column, error in (("accuracy", figures.accuracy_stderr), ("reward_mean", figures.reward_stderr)):
            if error is not None:
                cells[column] += f" ±{error:.3f}"
        table.add_row(plain("all", "bold") if name is None else plain(name, limit=60), *cells.values())
    return table


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"
