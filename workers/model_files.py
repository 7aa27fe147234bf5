"""Finding a model's files on this node."""

import json
from pathlib import Path

from protocol.messages import ModelSource

SETTINGS_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
ADAPTER_WEIGHTS = "adapter_model.safetensors"
WEIGHT_FILES = ["model*.safetensors", ADAPTER_WEIGHTS]


def model_folder(source: ModelSource, *, with_weights: bool = True) -> Path:
    """The folder itself, or the Hub snapshot, downloaded where this node lacks it."""
    if Path(source.name).is_absolute():
        return Path(source.name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    wanted = SETTINGS_FILES + WEIGHT_FILES if with_weights else SETTINGS_FILES
    return Path(
        snapshot_download(
            source.name, revision=source.revision, allow_patterns=wanted, ignore_patterns=["*/*"]
        )
    )


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would read."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    return [folder / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
