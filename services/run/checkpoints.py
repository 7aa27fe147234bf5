"""Checkpoints: each is one commit, and older ones go only after it."""

import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from paceline.protocol.errors import BadInput
from paceline.protocol.records import CheckpointManifest
from paceline.protocol.rest import StepChoice
from paceline.services.run.files import (
    NewerFormat,
    read_record,
    remove_leftovers,
    remove_written,
    replacing_folder,
    set_aside,
)
from paceline.services.run.folder import RunFolder
from paceline.services.run.retention import Keep, best_of_run, kept_steps, ranking_figure
from paceline.workers.runtime.checkpoint_files import file_digest

MANIFEST = "manifest.json"


class Newest(NamedTuple):
    path: Path
    manifest: CheckpointManifest
    damaged: dict[Path, str]  # newer ones, each with what is wrong with it


def path_of(root: Path, step: int) -> Path:
    return root / f"step-{step:06}"


def step_of(name: str) -> int:
    return int(name.removeprefix("step-"))


def list_checkpoints(root: Path) -> list[Path]:
    """Lists the committed checkpoints, oldest first."""
    named = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(named, key=lambda path: step_of(path.name))


def saved_steps(folder: RunFolder) -> list[int]:
    return [step_of(path.name) for path in list_checkpoints(folder.checkpoints)]


def chosen_checkpoint(folder: RunFolder, step: StepChoice) -> Path:
    """Returns the checkpoint of a step, the best one, or else the newest."""
    if not (kept := {step_of(path.name): path for path in list_checkpoints(folder.checkpoints)}):
        raise BadInput(f"{folder.path} has no checkpoint")
    if step == "best":
        step = _best_of(folder, list(kept), ranking_figure(read_manifest(kept[max(kept)])))
    if step is not None and step not in kept:
        raise BadInput(f"{folder.path} has no checkpoint of step {step}; it has kept {_listed(list(kept))}")
    return kept[max(kept) if step is None else step]


def _best_of(folder: RunFolder, steps: list[int], figure: str | None) -> int:
    """Without `checkpoint.best`, the held-out reward decides, or else the held-out loss."""
    for name in [figure] if figure else ["reward_mean", "loss"]:
        if (step := best_of_run(folder, name, max(steps))) is None:
            continue
        if step not in steps:
            remedy = "checkpoint.url may have it" if figure else "checkpoint.best would have kept it"
            raise BadInput(
                f"step {step} has the best held-out {name}, but {folder.path} has no checkpoint of it "
                f"({remedy}); choose among {_listed(steps)}"
            )
        return step
    raise BadInput(f"{folder.path} has no held-out {figure or 'result'}; choose among {_listed(steps)}")


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps if len(steps) <= 20 else [*steps[:10], "...", *steps[-10:]]))


def read_manifest(path: Path) -> CheckpointManifest:
    return read_record(path / MANIFEST, CheckpointManifest)


@contextmanager
def saving(
    root: Path, manifest: CheckpointManifest, keep: Keep, hashed: Mapping[str, str] = {}
) -> Iterator[Path]:
    """Each role writes into the yielded folder. Files that are in `hashed` by then are not read again."""
    remove_leftovers(root)
    with replacing_folder(path_of(root, manifest.step)) as folder:
        yield folder
        sizes = {
            str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()
        }
        digests = {**hashed, **_digests(folder, sizes.keys() - hashed.keys())}
        contents = {"file_sizes": sizes, "file_digests": dict(sorted(digests.items()))}
        (folder / MANIFEST).write_text(manifest.model_copy(update=contents).model_dump_json(indent=2))
    present = {step_of(path.name): path for path in list_checkpoints(root)}
    kept = kept_steps(RunFolder(root.parent), list(present), keep, ranking_figure(manifest))
    for old in (path for step, path in present.items() if step not in kept):
        try:
            written = [MANIFEST, *read_manifest(old).file_sizes]
        except (BadInput, OSError):  # Nothing then tells our files from others'.
            set_aside(old, "damaged")
        else:
            remove_written(old, written)


def newest_usable(root: Path) -> Newest | None:
    """Returns None only if there is no checkpoint at all: a fresh start must never overwrite a run."""
    damaged: dict[Path, str] = {}
    for path in reversed(list_checkpoints(root)):
        try:
            return Newest(path, verified(path), damaged)
        except NewerFormat:
            raise
        except (BadInput, OSError) as error:
            damaged[path] = str(error)
    if damaged:
        raise BadInput(
            f"no checkpoint in {root} is usable ({'; '.join(damaged.values())}); "
            "restore one, or choose another output to start over"
        )
    return None


def verified(path: Path, unread: Collection[str] = ()) -> CheckpointManifest:
    """The files in `unread` are not checked."""
    manifest = read_manifest(path)
    for name in sorted(manifest.file_sizes.keys() - set(unread)):
        if not (path / name).exists():
            raise BadInput(f"{path / name} is missing")
        if (found := (path / name).stat().st_size) != (size := manifest.file_sizes[name]):
            raise BadInput(f"{path / name} has {found:,} bytes, not {size:,}")
    for name, digest in _digests(path, manifest.file_digests.keys() - set(unread)).items():
        if digest != manifest.file_digests[name]:
            raise BadInput(f"{path / name} has changed since it was saved")
    return manifest


def _digests(folder: Path, names: Collection[str]) -> dict[str, str]:
    def of(name: str) -> str:
        found = (folder / name).stat()
        return _digest(folder / name, found.st_ino, found.st_ctime_ns)

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(of, names), strict=True))


@lru_cache(maxsize=8192)
def _digest(path: Path, *version: int) -> str:
    """This is cached, as a start asks several times, and a checkpoint may be of many GiB."""
    return file_digest(path)
