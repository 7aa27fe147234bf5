"""A model's files are found on this node, and must be those that the job started with."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ModelSource
from paceline.workers.hf.file_digests import file_digests

SETTINGS_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHT_FILES = ["model*.safetensors", ADAPTER_WEIGHTS]
KEPT_EXPORT = r"-step-\d+(-\d+)?"  # A run that goes on adds this to the name of its earlier export.
_INDEX = "model.safetensors.index.json"
# Chat templates are not listed: a tokenizer keeps all but its default one in a subfolder.
_IN_SUBFOLDERS = ["*/*.json", "*/*.txt", "*/*.model", "*/*.safetensors"]


def model_folder(source: ModelSource, *, with_weights: bool = True) -> Path:
    """Returns the folder itself, or the Hub snapshot, which is downloaded if this node lacks it."""
    if Path(source.name).is_absolute():
        return _unchanged_folder(source, with_weights)
    if not with_weights:
        return _snapshot(source, SETTINGS_FILES)
    folder = _snapshot(source, SETTINGS_FILES + WEIGHT_FILES)
    if (folder / _INDEX).exists() and (shards := [p.name for p in weight_files(folder) if not p.exists()]):
        _snapshot(ModelSource(name=source.name, revision=folder.name), shards)  # An index may use any names.
    return folder


def is_loaded(name: str) -> bool:
    """Says whether actors read this file of a model. Its tokenizer stays with the controller."""
    return name.endswith(("safetensors", _INDEX)) or name == "config.json"


def loaded_files(folder: Path) -> list[str]:
    weights = [str(path.relative_to(folder)) for path in weight_files(folder)]
    return ["config.json", *weights, *([] if weights == ["model.safetensors"] else [_INDEX])]


def require_unchanged(source: ModelSource, folder: Path, *, with_weights: bool = True) -> None:
    """A Hub commit needs no check."""
    if source.revision is None and (name := _changed_file(source, folder, with_weights)):
        raise BadInput(
            f"{folder / name} is not the file that the job started with; "
            "put that back, and the same command goes on"
        )


def _unchanged_folder(source: ModelSource, with_weights: bool) -> Path:
    """Returns the named folder, or the place to which a continued run has moved it."""
    folder = Path(source.name)
    if _changed_file(source, folder, with_weights):
        for kept in sorted(folder.parent.glob("*-step-*"), reverse=True):
            is_kept = re.fullmatch(re.escape(folder.name) + KEPT_EXPORT, kept.name)
            if is_kept and not _changed_file(source, kept, with_weights):
                return kept
        require_unchanged(source, folder, with_weights=with_weights)
    return folder


def _changed_file(source: ModelSource, folder: Path, with_weights: bool) -> str | None:
    names = [name for name in source.files if is_loaded(name) and (with_weights or name == "config.json")]
    if _INDEX in names and (folder / "model.safetensors").exists():
        return "model.safetensors"  # It would be read in place of the shards.
    if missing := next((name for name in names if not (folder / name).is_file()), None):
        return missing
    found = file_digests(folder, names, source.files)
    return next((name for name in names if found[name].digest != source.files[name].digest), None)


def _snapshot(source: ModelSource, patterns: list[str]) -> Path:
    import httpx
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    download = partial(
        snapshot_download, source.name, allow_patterns=patterns, ignore_patterns=_IN_SUBFOLDERS
    )
    try:
        return Path(download(revision=source.revision))
    except (OfflineModeIsEnabled, httpx.TransportError, HfHubHTTPError) as error:
        # A mirror that lags may name a newer commit for a branch than the one whose files it has.
        is_unlisted = isinstance(error, HfHubHTTPError) and error.response.status_code == 404
        if is_unlisted and (commit := _served_commit(source)) not in (None, source.revision):
            return Path(download(revision=commit))
        # The client falls back on its cache for a branch, but not for a commit that transformers put there.
        with suppress(LocalEntryNotFoundError):
            folder = Path(download(revision=source.revision, local_files_only=True))
            if patterns == SETTINGS_FILES or _has_weights(folder):
                return folder
        raise


def _served_commit(source: ModelSource) -> str | None:
    """Returns the commit that the config comes from when asked for by name, as transformers and PEFT do."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    for settings in ("config.json", "adapter_config.json"):
        with suppress(EntryNotFoundError, HfHubHTTPError):
            return Path(hf_hub_download(source.name, settings, revision=source.revision)).parent.name
    return None


def _has_weights(folder: Path) -> bool:
    return (folder / ADAPTER_WEIGHTS).exists() or all(path.exists() for path in weight_files(folder))


def weight_files(folder: Path) -> list[Path]:
    """Lists the files that transformers would read."""
    single, index = folder / "model.safetensors", folder / _INDEX
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
