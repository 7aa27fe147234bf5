"""The commands. Each imports what it needs when it runs, so that `--help` and bad input answer at once."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import ERROR_FILE, BadInput, JobFailed
from paceline.services.cli.arguments import ApplyChanges, JobFile, Overrides
from paceline.services.cli.checkpoints import export, fork
from paceline.services.cli.data import data
from paceline.services.cli.eval import evaluate
from paceline.services.cli.pre_stop import pre_stop
from paceline.services.cli.remote.control import CONTROL_COMMANDS
from paceline.services.cli.remote.records import RECORD_COMMANDS
from paceline.services.cli.running import run_in_terminal
from paceline.services.cli.score import score
from paceline.services.cli.terminal import print_traceback, redact_streams, redacted_output
from paceline.services.cli.text import plain
from paceline.workers.runtime.importing import collection_paused

QUICKSTART = Path(__file__).with_name("quickstart.yaml")
app = typer.Typer(
    help="Post-train language models on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"paceline {version('paceline')}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand == "eval":  # It loads the user's code, which may print.
        redact_streams()


@app.command()
def demo(overrides: Overrides = None, apply_changes: ApplyChanges = False) -> None:
    """Run the built-in quickstart, into runs/ages under the current folder."""
    run_in_terminal(load_job(QUICKSTART, overrides or (), base=Path.cwd()), apply_changes=apply_changes)


@app.command()
def run(
    job: JobFile,
    overrides: Overrides = None,
    patient: Annotated[
        bool, typer.Option("--patient", help="Wait for resources without a deadline.")
    ] = False,
    apply_changes: ApplyChanges = False,
) -> None:
    """Run a job, or resume it if its output holds a checkpoint.

    It joins the Ray cluster at RAY_ADDRESS if that is set, and starts its own otherwise.
    """
    run_in_terminal(load_job(job, overrides or ()), is_patient=patient, apply_changes=apply_changes)


@app.command()
def check(
    job: JobFile,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="The cluster's GPUs, 8 to a node. Unset, the fewest that fit."),
    ] = None,
    gpu_gib: Annotated[
        float | None, typer.Option(help="Free GiB on each of them. Unset, those of an 80 GB GPU.")
    ] = None,
    apply_changes: ApplyChanges = False,
) -> None:
    """Validate a job, its data, reward and model, and print the plan with each role's memory.

    With --gpus or --gpu-gib it plans for that cluster, not this machine, and refuses a job that does not fit.
    It then needs no weights.
    """
    if gpu_gib is not None and not 0 < gpu_gib <= 10**6:
        raise BadInput(f"--gpu-gib must be above 0 and at most 1,000,000, not {gpu_gib:g}")
    spec = load_job(job, overrides or ())
    with collection_paused():
        from paceline.services.jobs import plan_job
    with redacted_output():  # The user's code is loaded, and called once.
        plan = plan_job(spec, with_weights=not (gpus or gpu_gib), apply_changes=apply_changes)
        from paceline.services.cli.summary import plan_summary

        summary = plan_summary(plan, gpus, gpu_gib)
    Console().print(summary)


app.command("eval")(evaluate)
app.command()(export)
app.command()(fork)
app.command()(data)
app.command()(score)
app.command()(pre_stop)


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8700,
    state: Annotated[Path, typer.Option(help="For the job database and run folders.")] = Path("runs/service"),
    max_jobs: Annotated[int, typer.Option(min=0, help="The most to run at once. 0 holds the queue.")] = 8,
    max_upload_mib: Annotated[int, typer.Option(min=1, help="The largest file that a job may ship.")] = 4096,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Let every user of this machine in. Only on loopback.")
    ] = False,
) -> None:
    """Serve the REST control plane and the dashboard."""
    from paceline.services.api.server import serve_api

    serve_api(
        host,
        port,
        state.absolute(),
        max_jobs=max_jobs,
        max_upload_bytes=max_upload_mib * 2**20,
        no_token=no_token,
    )


for command in (*CONTROL_COMMANDS, *RECORD_COMMANDS):
    app.command(rich_help_panel="Clients of the control plane")(command)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.excepthook = print_traceback
    atexit.register(gc.freeze)  # Python's exit would search all that torch and its kin hold for cycles.
    error_file = os.environ.pop(ERROR_FILE, None)  # A command that the job's code starts must not write it.
    try:
        app(prog_name="paceline")
    except (BadInput, JobFailed, OSError) as error:
        Console(stderr=True).print(
            plain("error: ", "bold red") + plain(str(error), keep_lines=True), soft_wrap=True
        )
        if error_file:
            with suppress(OSError):  # A full disk may be the very error.
                Path(error_file).write_text(plain(str(error), keep_lines=True).plain, encoding="utf-8")
        sys.exit(2 if isinstance(error, BadInput) else 1)
    finally:  # A signal from here on would only print a traceback out of some library's exit handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A run folder.", metavar="RUN", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Unset, report.html in the run folder.")
    ] = None,
) -> None:
    """Write a run's charts to one HTML file, which needs no server and no network."""
    from paceline.services.dashboard.report import write_report

    typer.echo(write_report(run, out))
