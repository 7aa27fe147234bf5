"""`paceline export` and `paceline fork` take a checkpoint of a run folder, or of a control plane's job."""

import os
import shutil
from enum import StrEnum
from pathlib import Path
from typing import Annotated, cast, get_args

import typer
from rich.console import Console

from paceline.protocol.config.engines import Precision
from paceline.protocol.config.moved_runs import RUN_INFO
from paceline.protocol.errors import BadInput
from paceline.protocol.rest import LOCAL_SERVER, StepChoice
from paceline.services.cli.arguments import Overrides, Server
from paceline.services.cli.remote.control import watch
from paceline.services.cli.remote.output import connect, print_line
from paceline.services.cli.running import run_in_terminal
from paceline.services.cli.terminal import outlive_terminal
from paceline.services.run.checkpoints import chosen_checkpoint, step_of
from paceline.services.run.folder import RunFolder
from paceline.services.run.fork import lay_out_fork
from paceline.workers.runtime.importing import collection_paused

PrecisionName = StrEnum("PrecisionName", get_args(Precision))  # type: ignore[misc]
Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, or else the id or name of a control plane's job.")
]
Step = Annotated[str | None, typer.Option(metavar="N|best", help="Of a kept checkpoint. Unset, the newest.")]


def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.", show_default=False)],
    step: Step = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="LoRA's adapter, not the merged model.")] = False,
    precision: Annotated[
        PrecisionName | None, typer.Option(help="Of the model's weights. Unset, as the job exports them.")
    ] = None,
    server: Server = LOCAL_SERVER,
) -> None:
    """Write a Hugging Face folder, or a PEFT adapter, from a checkpoint. It needs no GPU, Ray or data."""
    folder, choice, out = _run_folder(run), _step_choice(step), _new_folder(out)
    if precision and (adapter or not folder):
        raise BadInput("--precision applies only to a whole model from a run folder")
    outlive_terminal()
    if folder:
        checkpoint = chosen_checkpoint(folder, choice)
        # Each tensor goes to new memory, and faults on small pages would take a fifth of the time.
        # torch reads this at its first allocation.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        with Console(stderr=True).status(f"exporting {checkpoint.name}"):
            with collection_paused():
                from paceline.services.run.export.from_checkpoint import export_checkpoint

            wanted = cast(Precision, str(precision)) if precision else None
            export_checkpoint(folder, checkpoint, out, adapter=adapter, precision=wanted, warn=_warn)
        exported = step_of(checkpoint.name)
    else:
        exported = connect(server).export(run, out, step=choice, adapter=adapter)
    print_line(f"exported step {exported}", "dim", stderr=True)
    print_line(str(out))


def fork(
    run: Run,
    overrides: Overrides = None,
    step: Step = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="For a run folder: the new one.")] = None,
    extras: Annotated[
        list[Path] | None, typer.Option("--with", help="For a job: a file or folder to ship with the fork.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="For a job: then watch the fork.")] = False,
    server: Server = LOCAL_SERVER,
) -> None:
    """Start a new run from a checkpoint, with its optimizer and its position in the data."""
    folder, choice = _run_folder(run), _step_choice(step)
    if folder is None:
        if out:
            raise BadInput(f"{run} is no run folder, and a control plane's job takes no --out")
        queued = connect(server).fork(run, overrides or (), step=choice, extras=extras or ())
        print_line(queued.id)
        if follow:
            watch(queued.id, server)
    elif out is None or extras:
        raise BadInput("a run folder's fork needs --out, and takes no --with")
    else:
        _fork_here(folder, choice, out, overrides or [])


def _fork_here(run: RunFolder, step: StepChoice, out: Path, overrides: list[str]) -> None:
    if (out / RUN_INFO).exists():
        raise BadInput(f"--out: {out} holds a run already; `paceline run {out}/job.yaml` goes on with that")
    new, checkpoint = RunFolder(_new_folder(out)), chosen_checkpoint(run, step)
    if new.path.resolve().is_relative_to(run.path.resolve()):
        raise BadInput(f"--out: {out} lies within the run that is forked")
    try:
        run_in_terminal(lay_out_fork(run, checkpoint, new, overrides, base=Path.cwd()), apply_changes=True)
    finally:
        if not new.applied_job.exists():  # It never started, so the mended command may have the same folder.
            shutil.rmtree(new.path, ignore_errors=True)


def _run_folder(name: str) -> RunFolder | None:
    """Returns None for what may be a job's id or name."""
    folder = RunFolder(Path(name).absolute())
    if folder.info.is_file():
        return folder
    if "/" in name or name.startswith("."):
        raise BadInput(f"{name} is no run folder, as it has no {RUN_INFO}")
    return None


def _step_choice(text: str | None) -> StepChoice:
    if text is None:
        return None
    if text == "best":
        return "best"
    if not (text.isascii() and text.isdecimal() and len(text) <= 10):
        raise BadInput(f"--step takes a step's number or best, not {text!r:.80}")
    return int(text)


def _new_folder(path: Path) -> Path:
    if path.is_symlink() or path.exists():
        raise BadInput(f"--out: {path} exists; name a new folder")
    within = next(parent for parent in path.absolute().parents if parent.exists())
    if not (within.is_dir() and os.access(within, os.W_OK)):
        raise BadInput(f"--out: cannot make a folder in {within}")
    return path.resolve() if ".." in path.parts else path.absolute()


def _warn(text: str) -> None:
    print_line(f"warning: {text}", "yellow", stderr=True)
