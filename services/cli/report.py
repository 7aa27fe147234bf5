"""`paceline report`"""

from pathlib import Path
from typing import Annotated

import typer


def report(
    run: Annotated[Path, typer.Argument(help="A run folder.", metavar="RUN", show_default=False)],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Unset, report.html in the run folder.")
    ] = None,
) -> None:
    """Write a run's charts to one HTML file, which needs no server and no network."""
    from paceline.services.dashboard.report import write_report

    typer.echo(write_report(run, out))
