"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.config.job_file import describe_problems
from paceline.protocol.errors import BadInput

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as steps=10 or optimizer.lr=1e-5.")
]
ApplyChanges = Annotated[
    bool, typer.Option("--apply-changes", help="Let a run that resumes change what it learns.")
]
JobId = Annotated[str, typer.Argument(metavar="ID", help="A job's id, the start of it, or its name.")]
Server = Annotated[
    str,
    typer.Option(
        envvar="PACELINE_SERVER", help="The token of one on another machine comes from PACELINE_TOKEN."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]
Columns = Annotated[
    list[str] | None, typer.Option(metavar="OURS=YOURS", help="Such as prompt=problem. May be repeated.")
]


def source_of(name: str, pairs: list[str] | None, **settings: str | None) -> SourceSpec:
    columns: dict[str, str | None] = {}
    for pair in pairs or ():
        ours, equals, yours = pair.partition("=")
        if not (ours and equals) or ours in columns:
            raise BadInput(f"--column {pair}: name each column once, as in --column prompt=problem")
        columns[ours] = yours or None
    path = str(Path.home() / name[2:]) if name.startswith("~/") else name  # A quoted glob keeps its tilde.
    try:
        return SourceSpec.model_validate({"path": path, "columns": columns} | settings)
    except ValidationError as error:
        raise BadInput(describe_problems(error.errors())) from None
