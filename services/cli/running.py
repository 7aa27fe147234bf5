"""A job runs in this process, and reports to the terminal."""

import typer
from rich.console import Console

from paceline.protocol.config.job import JobSpec
from paceline.services.cli.terminal import outlive_terminal
from paceline.workers.runtime.importing import collection_paused


def run_in_terminal(job: JobSpec, *, apply_changes: bool, is_patient: bool = False) -> None:
    outlive_terminal()
    console = Console()
    try:
        with console.status("checking the job"):
            with collection_paused():
                from paceline.services.jobs import plan_run
            plan = plan_run(job, apply_changes=apply_changes)
            with collection_paused():
                from paceline.services.cli.display import Display
                from paceline.services.controller.job import run_plan
        with Display(console) as display:
            status = run_plan(plan, display, is_patient=is_patient)
    except (KeyboardInterrupt, SystemExit):  # typer would exit with 130, and Ray on SIGTERM with 15
        raise typer.Exit(1) from None
    if status.state != "succeeded":
        raise typer.Exit(1)
