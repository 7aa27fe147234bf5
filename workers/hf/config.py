"""Every role reads a model's config here, with the job's overrides written into its JSON.

So transformers, vLLM and whoever loads the export all start from the same file.
"""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from paceline.protocol.messages import ModelSource

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")


def read_config(source: ModelSource, folder: Path) -> Any:
    """`folder` is where this node has the model."""
    from transformers import AutoConfig  # It is slow to import.

    if not source.overrides:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with _written(config_json(source, folder)) as overridden:
        return AutoConfig.from_pretrained(overridden, trust_remote_code=False)


def config_folder(source: ModelSource, folder: Path) -> str:
    """Returns a folder whose config.json has the overrides. It lasts as long as this process."""
    return _kept(config_json(source, folder)).name if source.overrides else str(folder)


def config_json(source: ModelSource, folder: Path) -> bytes:
    stored = (folder / "config.json").read_bytes()
    if not source.overrides:
        return stored
    return json.dumps(_merged(json.loads(stored), source.overrides), indent=2).encode()


def _merged(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A dict changes only the keys that it names."""
    merged = dict(settings)
    for key, value in overrides.items():
        if key not in ROPE_KEYS:
            has_keys = isinstance(value, dict) and isinstance(settings.get(key), dict)
            merged[key] = _merged(settings[key], value) if has_keys else value
    return _with_rope(merged, overrides) if overrides.keys() & ROPE_KEYS else merged


def _with_rope(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE has an older spelling and a newer one. Either may be overridden, and the file keeps its own.

    If a file had both, transformers would drop one of them without a word, `rope_theta` included.
    """
    rope = _rope_of(settings)
    if any(overrides.get(key, {}) is None for key in ("rope_parameters", "rope_scaling")):
        rope = {"rope_type": "default"} | {key: rope[key] for key in rope.keys() & {"rope_theta"}}
    for key, value in _rope_of(overrides).items():  # Some models have a dict for each type of layer.
        rope[key] = rope.get(key, {}) | value if isinstance(value, dict) else value
    others = {key: value for key, value in settings.items() if key not in ROPE_KEYS}
    if settings.get("rope_parameters"):
        return others | {"rope_parameters": rope}
    theta = {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
    return others | theta | {"rope_scaling": rope or None}


def _rope_of(settings: dict[str, Any]) -> dict[str, Any]:
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    if settings.get("rope_theta") is not None:
        rope.setdefault("rope_theta", settings["rope_theta"])
    return rope


def _written(config: bytes) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory(prefix="paceline-config-")
    Path(folder.name, "config.json").write_bytes(config)
    return folder


_kept = cache(_written)
