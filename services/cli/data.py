"""`paceline data`: rows as a job reads them."""

import os
import re
import sys
from collections.abc import Iterable
from enum import StrEnum
from itertools import islice
from typing import Annotated, Any

import typer

from paceline.services.cli.arguments import Columns, source_of

# JSON leaves these as they are, but they would end a line for some readers, or steer a terminal.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


class RowKind(StrEnum):
    AUTO = "auto"
    PROMPT = "prompt"
    COMPLETION = "completion"
    PAIR = "pair"
    LABELLED = "labelled"


def data(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, globs, folders, Hub ids or built-in tasks.")
    ],
    limit: Annotated[int | None, typer.Option(min=0, max=10**12, help="Print only the first rows.")] = None,
    kind: Annotated[
        RowKind,
        typer.Option(
            help="prompt for online algorithms, completion for sft, pair for dpo, labelled for kto."
        ),
    ] = RowKind.AUTO,
    column: Columns = None,
    template: Annotated[str | None, typer.Option(help="Makes each prompt, as in 'Solve: {problem}'.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Make turns of text, as data.chat does.")] = False,
    split: Annotated[str | None, typer.Option(help="Of a Hub dataset or a folder.")] = None,
    config: Annotated[str | None, typer.Option(help="Of a Hub dataset.")] = None,
) -> None:
    """Print rows as Paceline reads them, one JSON object a line."""
    from paceline.services.data.rows.preview import preview

    sources = [source_of(name, column, template=template, split=split, config=config) for name in files]
    _print_lines(islice(preview(sources, kind.value, chat=chat), limit))


def _print_lines(rows: Iterable[dict[str, Any]]) -> None:
    from pydantic_core import to_json

    try:
        for row in rows:
            line = to_json(row, inf_nan_mode="null", bytes_mode="hex", fallback=str).decode()
            sys.stdout.buffer.write(_UNSAFE.sub(lambda sign: f"\\u{ord(sign[0]):04x}", line).encode() + b"\n")
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has seen enough. Python would flush, and fail, once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
