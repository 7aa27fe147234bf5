"""Which files of `model/` and `adapter/` are Paceline's, and replacing those without losing any."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from paceline.protocol.records import ExportRecord
from paceline.services.run.files import (
    read_record,
    replace_text,
    scratch_folder,
    unused_name,
)
from paceline.services.run.folder import RunFolder
from paceline.workers.runtime.flushing import flush_folder, flush_to_disk

_CONFIGS = ("config.json", "adapter_config.json")  # No loader takes a folder without its config.


def read_export(folder: RunFolder) -> ExportRecord | None:
    return read_record(folder.export_record, ExportRecord) if folder.export_record.exists() else None


def exported_files(folder: RunFolder) -> list[Path]:
    """Leaves out the files that others have put beside the export, if the folder has a record of it."""
    paths = [*sorted(folder.model.rglob("*")), *sorted(folder.adapter.rglob("*"))]
    if record := read_export(folder):
        paths = [folder.path / name for name in record.file_sizes]
    return list(filter(Path.is_file, paths))


def is_exported(folder: RunFolder, record: ExportRecord) -> bool:
    """People may edit an export's card and settings, so only its weights must still have their size."""
    for name, size in record.file_sizes.items():
        path = folder.path / name
        if path.suffix != ".md" and not path.is_file():
            return False
        if path.suffix == ".safetensors" and path.stat().st_size != size:
            return False
    return True


@contextmanager
def replacing_export(folder: RunFolder, step: int) -> Iterator[tuple[Path, list[Path]]]:
    """Gives a folder to write `model/` and any `adapter/` in, and a list.

    After the block, the list holds where the earlier export now is. Other people's files stay where they are.
    """
    kept: list[Path] = []
    with scratch_folder(folder.path / "export") as staging:
        yield staging, kept
        flush_folder(staging)
        new = [str(path.relative_to(staging)) for path in sorted(staging.rglob("*")) if path.is_file()]
        record = ExportRecord(step=step, file_sizes={name: (staging / name).stat().st_size for name in new})
        earlier = read_export(folder)
        old = [
            name for name in {*new, *(earlier.file_sizes if earlier else ())} if (folder.path / name).exists()
        ]
        if not all(name in new and filecmp.cmp(folder.path / name, staging / name, False) for name in old):
            kept += _keep(folder, old, earlier.step if earlier else step)
        for name in sorted(new, key=_is_config):
            if not (folder.path / name).exists():
                _move(staging / name, folder.path / name)
        replace_text(folder.export_record, record.model_dump_json(indent=2))


def _keep(folder: RunFolder, names: list[str], step: int) -> list[Path]:
    """Other jobs may build on an earlier export. They find it by this name: see `workers.hf.files`."""
    kinds = sorted({Path(name).parts[0] for name in names}, reverse=True)
    places = {kind: unused_name(folder.path / f"{kind}-step-{step:06}") for kind in kinds}
    for name in sorted(names, key=_is_config, reverse=True):
        kind, *within = Path(name).parts
        _move(folder.path / name, places[kind].joinpath(*within))
    return list(places.values())


def _is_config(name: str) -> bool:
    """A config leaves first and comes last, so that a crash in between leaves no mix that would load."""
    return Path(name).name in _CONFIGS


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(source, target)  # `model` may be a link to another disk.
    flush_to_disk(target.parent)
