"""The commands that read a job's records from a control plane."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.records import FINAL_STATES
from paceline.protocol.rest import LOCAL_SERVER
from paceline.services.cli.arguments import AsJson, JobId, Server
from paceline.services.cli.remote.output import connect, print_json, print_line, print_table, print_update
from paceline.services.cli.terminal import outlive_terminal
from paceline.services.cli.text import plain

After = Annotated[int, typer.Option(min=-1, max=10**9, show_default=False, help="Only later steps.")]


def metrics(job_id: JobId, after: After = -1, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Print a job's steps."""
    for step in connect(server).metrics(job_id, after):
        print_update(step, as_json)


def evals(job_id: JobId, after: After = -1, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Print a job's held-out results."""
    for record in connect(server).evals(job_id, after):
        figures = {"reward": record.reward_mean, "±": record.reward_stderr, "loss": record.loss}
        figures |= {f"pass@{k}": share for k, share in record.pass_at.items()} | record.metrics
        shown = "  ".join(f"{name} {value:.3f}" for name, value in figures.items() if value is not None)
        if as_json:
            print_json(record)
        else:
            print_line(f"step {record.step}  {shown}")


def samples(
    job_id: JobId,
    step: Annotated[int | None, typer.Option(min=0, max=10**9, help="Unset, the newest.")] = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="Those of the step's evaluation.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: AsJson = False,
) -> None:
    """Show the best and worst samples of a step; with --json, all of them."""
    from paceline.services.cli.display import sample_table

    client = connect(server)
    if not (found := list(client.samples(job_id, step, held_out=held_out))):
        newest = next((sample.step for sample in client.samples(job_id, held_out=held_out)), "yet to come")
        print_line(f"no samples; the newest step with any is {newest}", stderr=True)
    elif as_json:
        for sample in found:
            print_json(sample)
    else:
        Console().print(sample_table(found))


def events(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Print a job's warnings, checkpoints and other events."""
    for event in connect(server).events(job_id):
        print_update(event, as_json)


def logs(
    job_id: JobId,
    name: Annotated[str, typer.Argument(help="Such as trainer-0 or rollout-1.")] = "controller",
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    as_list: Annotated[bool, typer.Option("--list", help="Name the job's logs.")] = False,
    server: Server = LOCAL_SERVER,
) -> None:
    """Print what a job's controller, or one of its actors, printed."""
    client, offset = connect(server), 0
    job_id = client.status(job_id).id  # Another job may get its name meanwhile.
    while True:
        is_over, known = client.status(job_id).state in FINAL_STATES, client.log_sizes(job_id)
        if as_list:
            return print_table(("log", "bytes"), known.items())
        if name not in known and (is_over or not follow):
            if not known and not is_over:
                return print_line("the job has printed nothing yet", "dim", stderr=True)
            raise BadInput(f"the job has no log '{name}'; {suggestion(name, known)}")
        more = name in known
        while more:
            page = client.log(job_id, name, offset)
            print(plain(page.text.expandtabs(), keep_lines=True).plain, end="", flush=True)
            offset, more = page.next, page.more
        if is_over or not follow:
            return None
        time.sleep(1)


def checkpoints(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """List a job's checkpoints."""
    found = connect(server).checkpoints(job_id)
    if as_json:
        for each in found:
            print_json(each)
        return
    rows = (
        (
            f"{each.step} (best)" if each.is_best else each.step,
            f"{each.bytes / 2**20:,.1f}",
            f"{each.saved_at.astimezone():%m-%d %H:%M}",
            each.path,
        )
        for each in found
    )
    print_table(("step", "MiB", "saved", "path"), rows)


def download(
    job_id: JobId,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new one.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="LoRA's adapter, not the merged model.")] = False,
    server: Server = LOCAL_SERVER,
) -> None:
    """Fetch the model that a job exported."""
    outlive_terminal()
    connect(server).download(job_id, folder, adapter=adapter)
    print_line(str(folder))


def actors(job_id: JobId, server: Server = LOCAL_SERVER, as_json: AsJson = False) -> None:
    """Show each of a job's actors, and the call that it is in."""
    groups = connect(server).actors(job_id)
    if as_json:
        for group in groups:
            print_json(group)
        return
    rows = (
        (group.role, a.rank, a.state, a.node, a.pid, a.call and f"{a.call}, {a.call_seconds:.1f} s")
        for group in groups
        for a in group.actors
    )
    print_table(("role", "rank", "state", "node", "pid", "call"), rows)


RECORD_COMMANDS = (metrics, evals, samples, events, logs, checkpoints, download, actors)
