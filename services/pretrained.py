"""Opening the model that a job starts from, and refusing one that cannot be trained, before any actor."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from protocol.errors import BadInput
from protocol.messages import ModelSource
from workers.model_files import model_folder, weight_files
from workers.model_shape import EMBEDDING, FAMILIES, HEAD, ModelShape

_FINGERPRINT_ROWS = 4


@dataclass(frozen=True)
class Pretrained:
    source: ModelSource
    folder: Path
    shape: ModelShape
    tokenizer: Any
    stop_ids: list[int]
    fingerprint: str  # of the first rows of every tensor


def open_pretrained(source: ModelSource) -> Pretrained:
    # The settings come first: an unsupported model should not cost its download.
    folder = _fetch(source, with_weights=False)
    shape, tokenizer, stop_ids = _read_settings(source.name, folder)
    if not Path(source.name).is_absolute():
        source = ModelSource(name=source.name, revision=folder.name)
    folder = _fetch(source, with_weights=True)
    return Pretrained(source, folder, shape, tokenizer, stop_ids, _check_weights(source.name, folder, shape))


def _fetch(source: ModelSource, *, with_weights: bool) -> Path:
    try:
        folder = model_folder(source, with_weights=with_weights)
    except Exception as error:  # The Hub's client raises many unrelated kinds.
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise BadInput(
            f"model '{source.name}' is no folder, and the Hugging Face Hub says: {cause}"
        ) from None
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise BadInput(f"model '{source.name}' {problem}")
    return folder


def _read_settings(name: str, folder: Path) -> tuple[ModelShape, Any, list[int]]:
    try:
        family = json.loads((folder / "config.json").read_bytes()).get("model_type")
        if family not in FAMILIES:
            raise BadInput(f"model '{name}' is of type '{family}'; Paceline trains {' and '.join(FAMILIES)}")
        if not any(folder.glob("tokenizer*")):  # transformers would make an empty one without a word.
            raise BadInput(f"model '{name}' has no tokenizer files")
        from transformers import AutoConfig, AutoTokenizer

        config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        generation = folder / "generation_config.json"
        stops = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    except BadInput:
        raise
    except Exception as error:  # So do transformers and tokenizers.
        raise BadInput(f"cannot read the config or tokenizer of model '{name}': {error}") from None
    if not tokenizer.decode(tokenizer.encode("a 1"), skip_special_tokens=True).strip():
        raise BadInput(f"model '{name}' has a tokenizer without a vocabulary; is tokenizer.json missing?")
    shape = ModelShape.of(config)
    if len(tokenizer) > shape.vocabulary:
        raise BadInput(f"model '{name}' has {shape.vocabulary} embeddings for {len(tokenizer)} tokens")
    stops = config.eos_token_id if stops is None else stops
    stop_ids = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id}
    return shape, tokenizer, sorted(token for token in stop_ids if token is not None)


def _check_weights(name: str, folder: Path, shape: ModelShape) -> str:
    """Compare the files' headers with the config; returns the fingerprint."""
    import torch

    shapes: dict[str, tuple[int, ...]] = {}
    first_rows: dict[str, bytes] = {}
    try:
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 - not a dict
                    tensor = file.get_slice(key)
                    shapes[key] = tuple(tensor.get_shape())
                    rows = tensor[: min(_FINGERPRINT_ROWS, shapes[key][0])] if shapes[key] else torch.empty(0)
                    first_rows[key] = hashlib.sha256(rows.float().numpy().tobytes()).digest()
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise BadInput(f"model '{name}' has no readable safetensors weights: {error}") from None
    expected = shape.tensors()
    if shape.tied and HEAD in shapes and first_rows[HEAD] != first_rows.get(EMBEDDING):
        raise BadInput(f"model '{name}' stores its own {HEAD}, but its config says tie_word_embeddings: true")
    for key in {**expected, **shapes}:
        is_harmless = key.endswith("rotary_emb.inv_freq") or (shape.tied and key == HEAD)
        if shapes.get(key) != expected.get(key) and not is_harmless:
            raise BadInput(
                f"model '{name}' does not match its config: {key} is {shapes.get(key, 'absent')} "
                f"in the weights, and should be {expected.get(key, 'absent')}"
            )
    return hashlib.sha256(b"".join(first_rows[key] for key in expected)).hexdigest()
