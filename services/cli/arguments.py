"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=10 or optimizer.lr=1e-5.")
]
JobId = Annotated[
    str, typer.Argument(metavar="ID", help="As `paceline submit` and `paceline jobs` print it.")
]
Server = Annotated[str, typer.Option(envvar="PACELINE_SERVER", help="Its token comes from PACELINE_TOKEN.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
LOCAL_SERVER = "http://127.0.0.1:8700"
