"""Datasets of the Hugging Face Hub, and those that `datasets` saved to disk."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import httpx
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

from paceline.protocol.config.data import HUB_DATA, SourceSpec
from paceline.protocol.errors import BadInput
from paceline.services.data.readers.arrow import ARROW_FAULTS, BATCH_ROWS, read_batches
from paceline.services.data.readers.blocks import Blocks
from paceline.services.data.readers.splits import chosen_split

_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_SECONDS = 30


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """The switch is the whole process's, which may be a user's notebook."""
    were_shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            datasets.enable_progress_bars()


def read_saved(source: SourceSpec, folder: Path, longest: int, *, held_out: bool) -> Blocks:
    try:
        with without_progress_bars():
            loaded = datasets.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # It raises many unrelated kinds.
        raise BadInput(f"{folder} is not a readable saved dataset: {_cause(error)}") from None
    if isinstance(loaded, datasets.DatasetDict):
        return _read_split(source, loaded, longest, held_out)
    if source.split is not None:
        return _read_split(source, {str(loaded.split or "train"): loaded}, longest, held_out)
    return _read(loaded, str(folder), longest)


def hub_commit(source: SourceSpec) -> str | None:
    """Returns None if the Hub does not say. Reading then takes the cached rows, or names the cause."""
    if _COMMIT.fullmatch(source.revision or ""):
        return source.revision
    try:
        return HfApi().dataset_info(_hub_id(source), revision=source.revision, timeout=_HUB_SECONDS).sha
    except (OfflineModeIsEnabled, httpx.TransportError, HfHubHTTPError, HFValidationError):
        return None


def _hub_id(source: SourceSpec) -> str:
    name = source.path.removeprefix(HUB_DATA).removeprefix("//datasets/")
    if name.count("/") != 1:  # `datasets` would take `json` for an order to read the current folder.
        raise BadInput(
            f"{source.path}: a Hub dataset is named as owner/name; 'config' and 'split' choose in it"
        )
    return name


def read_hub(source: SourceSpec, longest: int, *, held_out: bool) -> Blocks:
    name = _hub_id(source)
    if Path(name).exists():  # `datasets` would read it in place of the Hub's.
        raise BadInput(f"'{name}' is both a Hub dataset's id and a path here; name the path as ./{name}")
    try:
        with without_progress_bars():
            loaded = datasets.load_dataset(name, source.config, revision=source.revision)
    except Exception as error:
        raise BadInput(
            f"data '{name}' is no file or folder, and the Hugging Face Hub says: {_cause(error)}"
        ) from None
    if _COMMIT.fullmatch(source.revision or ""):
        _require_commit(source, loaded)
    return _read_split(source, loaded, longest, held_out)


def _require_commit(source: SourceSpec, loaded: Any) -> None:
    """Without the Hub, `datasets` gives the commit that it cached last, whichever was asked for."""
    for files in loaded.cache_files.values():
        for commit in (Path(file["filename"]).parent.name for file in files):
            if _COMMIT.fullmatch(commit) and commit != source.revision:
                raise BadInput(
                    f"{source.path}: the Hub cannot be reached, and the cache gives commit {commit}, "
                    f"not {source.revision}"
                )


def _cause(error: Exception) -> str:
    text = " ".join(str(error.__cause__ or error).partition("Example of usage")[0].split())
    return f"{text:.400}" or type(error).__name__


def _read_split(source: SourceSpec, splits: dict[Any, Any], longest: int, held_out: bool) -> Blocks:
    splits = {str(name): dataset for name, dataset in splits.items()}
    if not splits:
        raise BadInput(f"{source.path} has no rows")
    split = chosen_split(source, splits, held_out=held_out)
    dataset, name = splits[split], f"{source.path}, split {split}"
    if source.split in (None, split):
        return _read(dataset, name, longest)
    try:
        (part,) = datasets.ReadInstruction.from_spec(source.split).to_absolute({split: len(dataset)})
        start, stop, _ = slice(part.from_, part.to).indices(len(dataset))
    except ValueError:
        raise BadInput(
            f"{source.path}: cannot read the split '{source.split}'; slice it as train[:100] or train[90%:]"
        ) from None
    return _read(dataset.select(range(start, stop) if start < stop else []), name, longest, start + 1)


def _read(dataset: Any, name: str, longest: int, first: int = 1) -> Blocks:
    tables = dataset.with_format("arrow").iter(BATCH_ROWS)
    try:
        yield from read_batches(
            (part for table in tables for part in table.to_batches()), name, longest, first
        )
    except ARROW_FAULTS as error:
        raise BadInput(f"{name} is not a readable dataset: {error}") from None
