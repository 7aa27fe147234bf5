"""Which split of a dataset or a folder a source means."""

import re
from collections.abc import Collection
from pathlib import Path

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.errors import BadInput, suggestion

_HELD_OUT = ("test", "validation", "valid", "val", "dev", "eval")


def chosen_split(source: SourceSpec, names: Collection[str], *, held_out: bool) -> str:
    if source.split is not None:
        if (name := source.split.partition("[")[0]) not in names:
            raise BadInput(f"{source.path} has no split '{name}'; {suggestion(name, names)}")
        return name
    if usual := next((name for name in (_HELD_OUT if held_out else ["train"]) if name in names), None):
        return usual
    if len(names) == 1 and "train" not in names:
        return next(iter(names))
    raise BadInput(
        f"{source.path} has the splits {', '.join(sorted(names))}; "
        f"choose one, as in {{path: {source.path}, split: {min(names)}}}"
    )


def files_of_split(source: SourceSpec, folder: Path, files: list[Path], *, held_out: bool) -> list[Path]:
    """A folder with train.parquet and test.parquet must not be trained on whole."""
    by_split: dict[str, list[Path]] = {}
    known = [*filter(None, [source.split]), "train", *_HELD_OUT]
    for file in files:
        name = str(file.relative_to(folder))
        named = (s for s in known if re.search(rf"(?<![a-z]){re.escape(s)}(?![a-z])", name, re.IGNORECASE))
        by_split.setdefault(next(named, ""), []).append(file)
    unnamed = by_split.pop("", [])
    if source.split is None:
        if not by_split or (unnamed and set(by_split) == {"train"} and not held_out):
            return files
        if unnamed:
            raise BadInput(
                f"{folder} has files of the splits {', '.join(sorted(by_split))}, and {unnamed[0].name} of "
                "none; choose a 'split', or name the files with a glob"
            )
    elif "[" in source.split:
        raise BadInput(f"{folder}: only a Hub dataset or a saved one can be sliced, as in '{source.split}'")
    return by_split[chosen_split(source, by_split, held_out=held_out)]
