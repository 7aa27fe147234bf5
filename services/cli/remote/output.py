"""Printing what the control plane says. It is users' and models' text, so none of it may steer a terminal."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.table import Column, Table

from paceline.protocol.records import Event, StepMetrics
from paceline.services.cli.text import plain

if TYPE_CHECKING:
    from paceline.protocol.rest import Job
    from paceline.services.client import Client

_LEVEL_STYLES = {"info": "dim", "warning": "yellow", "error": "red"}


def connect(server: str) -> "Client":
    from paceline.services.client import Client

    return Client(server, say=lambda text: print_line(text, "dim", stderr=True))


def print_json(record: BaseModel) -> None:
    print(json.dumps(record.model_dump(mode="json")), flush=True)  # It escapes all but ASCII.


def print_line(text: str, style: str = "", *, stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text, style, keep_lines=True), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(name, overflow="fold", no_wrap=name == "id") for name in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(plain("" if cell is None else str(cell), limit=300) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)  # A pipe wants whole lines.


def state_of(job: "Job") -> str:
    return job.state + (f" ({', '.join(job.pending)} pending)" if job.pending else "")


def progress_of(job: "Job") -> str:
    return f"{job.step}/{job.steps or '?'}"


def newest_metric(job: "Job") -> str:
    name, value = ("loss", job.loss) if job.reward_mean is None else ("reward", job.reward_mean)
    return "" if value is None else f"{name} {value:.3f}"


def print_update(update: "Job | Event | StepMetrics", as_json: bool) -> None:
    from paceline.services.cli.display import step_line

    if as_json:
        print_json(update)
    elif isinstance(update, StepMetrics):
        Console().print(step_line(update), soft_wrap=True)
        held_out = {"reward": update.eval_reward, "loss": update.eval_loss, "accuracy": update.eval_accuracy}
        if shown := ", ".join(f"{name} {value:.3f}" for name, value in held_out.items() if value is not None):
            print_line(f"held out: {shown}", "bold green")
    elif isinstance(update, Event):
        when = update.time.astimezone().strftime("%m-%d %H:%M:%S")
        print_line(
            f"{when}  step {update.step}  {update.kind}: {update.message}", _LEVEL_STYLES[update.level]
        )
    else:
        print_line(f"{update.id} {state_of(update)} at step {progress_of(update)}", "bold")
