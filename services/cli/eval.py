"""`paceline eval` reports accuracy and pass@k."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from paceline.protocol.config.job import ENVIRONMENT_REWARD, MODEL_REWARD, JobSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.redaction import redact
from paceline.services.cli.arguments import JobFile, Overrides
from paceline.services.cli.text import plain
from paceline.services.controller.scoring.reward_failures import floor_of, mean_over_all

if TYPE_CHECKING:
    from paceline.services.controller.evaluation.standalone import EvalRollout

Figures = dict[str, float | None]


def evaluate(
    job: JobFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=1, max=1024, help="Per row. One is greedy.")] = 1,
    by: Annotated[str | None, typer.Option(help="A column to break the figures down by.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="A checkpoint of this job, in place of its model.")
    ] = None,
    right: Annotated[
        str | None, typer.Option(help="The reward that says what is right. Unset, the first.")
    ] = None,
    threshold: Annotated[float, typer.Option(help="The least value of it that counts as right.")] = 1.0,
    out: Annotated[Path | None, typer.Option(help="A new JSONL file for every sample.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Sample and score a job's held-out rows, or else its training rows. model=... evaluates any model."""
    spec, errors = load_job(job, overrides or ()), Console(stderr=True)
    if out and (out.exists() or not out.absolute().parent.is_dir()):
        raise BadInput(f"--out: {out} {'exists already' if out.exists() else 'is in no folder that exists'}")
    right = _chosen_reward(spec, right)
    from paceline.services.controller.evaluation import standalone as evaluation
    from paceline.services.run.files import append_records

    checkpoint = checkpoint and checkpoint.absolute()
    with errors.status("evaluating"):
        plan = evaluation.plan_evaluation(spec, samples, checkpoint)
        if by is not None:
            known = {
                name for p in plan.held_out.prompts or plan.train.prompts for name in p.row.column_names()
            }
            if by not in known:
                raise BadInput(f"--by: no row has the column '{by}'; {suggestion(by, known)}")
        for warning in plan.warnings:
            errors.print(plain(f"warning: {warning}", "yellow"))
        results = evaluation.evaluate(
            plan, samples, checkpoint, lambda text: errors.print(plain(text, "yellow"))
        )
    if out:
        append_records(out, redact([sample for result in results for sample in result.samples]))
    if right not in (parts := _parts(results)):  # What a reward logs beside its value shows only now.
        kept = f"; the samples are in {out}" if out else ""
        raise BadInput(f"--right: no reward is logged as '{right}'; {suggestion(right, parts)}{kept}")
    rows = "held-out" if plan.held_out.prompts and plan.eval_is_held_out else "training-set"
    errors.print(
        plain(f"these are {rows} rows; a sample is right where '{right}' is at least {threshold:g}", "dim")
    )
    slices = breakdown(results, by, right, threshold)
    if as_json:
        for value, each in slices:
            print(json.dumps({"slice": redact(value)} | each))
    else:
        Console().print(_table(slices, by or ""))


def pass_at(k: int, samples: int, right: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def breakdown(
    results: Sequence["EvalRollout"], column: str | None, name: str, threshold: float
) -> list[tuple[str | None, Figures]]:
    """Return the figures for each value of the column, and last, under None, those of all rows."""
    slices: dict[str, list[EvalRollout]] = {}
    for result in results:
        if column is not None:
            slices.setdefault(_as_text(result.row.column(column)), []).append(result)
    ordered = sorted(
        slices.items(), key=lambda item: (len(item[0]) if item[0].isdecimal() else math.inf, item[0])
    )
    floor = floor_of(sample.reward for result in results for sample in result.samples)
    return [(value, _figures(part, name, threshold, floor)) for value, part in (*ordered, (None, results))]


def _figures(results: Sequence["EvalRollout"], name: str, threshold: float, floor: float) -> Figures:
    """A sample without a value of that reward counts as wrong, and an unscored one as `floor`."""
    samples, count = [sample for result in results for sample in result.samples], len(results[0].samples)
    values = ([sample.rewards.get(name) for sample in result.samples] for result in results)
    right = [sum(value is not None and value >= threshold for value in row) for row in values]
    totals = [sample.reward for sample in samples]
    figures: Figures = {"prompts": len(results)}
    for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
        figures["accuracy" if k == 1 else f"pass@{k}"] = fmean(pass_at(k, count, each) for each in right)
    return figures | {
        "reward_mean": mean_over_all(totals, floor),
        "truncated_share": fmean(sample.truncated for sample in samples),
        "unparsed": sum(sample.unparsed for sample in samples),
        "failed": sum(sample.error is not None for sample in samples),
        "unscored": totals.count(None),
    }


def _chosen_reward(job: JobSpec, wanted: str | None) -> str:
    names = [MODEL_REWARD if each.is_model else each.logged_as for each in job.reward]
    if job.rollout.environment or not names:
        names.append(ENVIRONMENT_REWARD)
    if wanted is not None and not any(f"{wanted}/".startswith(f"{name}/") for name in names):
        raise BadInput(f"--right: no reward is logged as '{wanted}'; {suggestion(wanted, names)}")
    return wanted or names[0]


def _parts(results: Sequence["EvalRollout"]) -> list[str]:
    return list({name: None for result in results for sample in result.samples for name in sample.rewards})


def _table(slices: list[tuple[str | None, Figures]], column: str) -> Table:
    headings = (Column(name, justify="right") for name in slices[0][1])
    table = Table(Column(plain(column)), *headings, box=box.SIMPLE_HEAD)
    for value, figures in slices:
        cells = (
            "" if f is None else f"{f:,}" if isinstance(f, int) else f"{f:.3f}" for f in figures.values()
        )
        table.add_row(plain("all", "bold") if value is None else plain(value, limit=60), *cells)
    return table


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
