"""Opening the model that a job starts from, and refusing one that cannot be trained, before any actor."""

import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.spec import guessed
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.messages import ModelSource
from paceline.workers.hf.config import ROPE_KEYS, config_json, read_config
from paceline.workers.hf.file_digests import file_digests, sum_of
from paceline.workers.hf.files import ADAPTER_WEIGHTS, loaded_files, model_folder
from paceline.workers.hf.shape import SCORE, ModelShape
from paceline.workers.hf.stored_tensors import Stored, first_rows, stored_tensors

_COMPARED_ROWS = 4  # of a tied head
_ROPE_SETTINGS = (
    *("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    *("mscale", "mscale_all_dim", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
)
_TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*", "generation_config.json", "*processor_config.json"),
)


@dataclass(frozen=True)
class Pretrained:
    source: ModelSource
    folder: Path
    shape: ModelShape
    tokenizer: Any
    stop_ids: list[int]
    settings: dict[str, bytes]  # the JSON files that the export copies, which may be gone by then
    stored: list[Stored] = field(default_factory=list, repr=False)  # empty if the weights were not read
    has_new_head: bool = False  # a scalar one that the files lack
    pad_id: int | None = None  # which a sequence classifier looks past
    config: Any = field(default=None, repr=False)  # transformers'; like `stored`, it comes with the weights

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.source)


def policy_source(job: JobSpec, commit: str | None) -> ModelSource:
    """`commit` is the one that a run began with."""
    if job.model_revision and Path(job.model).is_absolute():
        raise BadInput(f"model_revision has no effect, as '{job.model}' is a folder; null removes it")
    overrides = guessed(job.model_overrides)
    return ModelSource(name=job.model, revision=commit or job.model_revision, overrides=overrides)


def open_pretrained(
    source: ModelSource, *, with_weights: bool = True, scalar_head: bool = False
) -> Pretrained:
    """The digests in `source` only save reading files again."""
    known, source = source.files, source.model_copy(update={"files": {}})
    # The settings come first: an unsupported model should not cost its download.
    name, folder = source.name, fetch("model", source, "config.json", with_weights=False)
    config, shape, tokenizer, stop_ids = _read_settings(source, folder, scalar_head)
    source = _at_commit(source, folder)
    paths = (
        folder / "config.json",
        folder / "generation_config.json",
        *folder.glob("*processor_config.json"),
    )
    settings = {path.name: path.read_bytes() for path in paths if path.exists()}
    settings["config.json"] = config_json(source, folder)
    if not with_weights:
        return Pretrained(source, folder, shape, tokenizer, stop_ids, settings)
    folder = fetch("model", source, "config.json", with_weights=True)
    try:
        stored = stored_tensors(folder, config, scalar_head=scalar_head)
    except BadInput as error:
        raise BadInput(f"model '{name}' {error}") from None
    embedding = next(part.name for part in stored if part.tensor == shape.embedding)
    heads = {shape.head, f"language_model.{shape.head}"}  # Multimodal checkpoints keep the second name.
    rows = first_rows(folder, {embedding, *heads, SCORE}, _COMPARED_ROWS)
    if shape.tied and any(rows.get(head, rows[embedding]) != rows[embedding] for head in heads):
        raise BadInput(
            f"model '{name}' stores its own {shape.head}, but its config says tie_word_embeddings: true"
        )
    others = (path for pattern in _TOKENIZER_FILES for path in sorted(folder.glob(pattern)) if path.is_file())
    names = [*loaded_files(folder), *(str(path.relative_to(folder)) for path in others)]
    source = source.model_copy(update={"files": file_digests(folder, names, known)})
    # A multimodal classifier has it in its text config, but format 1 exported it only beside that.
    pad_ids = (getattr(part, "pad_token_id", None) for part in (config, config.get_text_config()))
    is_new, pad_id = scalar_head and SCORE not in rows, next((i for i in pad_ids if i is not None), None)
    return Pretrained(source, folder, shape, tokenizer, stop_ids, settings, stored, is_new, pad_id, config)


def fingerprint_of(source: ModelSource) -> str:
    """Covers all weights and, for a model, its whole config. It is empty if those were not read."""
    names = [name for name in source.files if name == "config.json" or name.endswith(".safetensors")]
    digests = [source.files[name].digest for name in names]
    if source.overrides:
        digests.append(xxhash.xxh3_128_hexdigest(json.dumps(source.overrides, sort_keys=True).encode()))
    return sum_of(digests) if names else ""


def pinned(adapter: ModelSource, folder: Path) -> ModelSource:
    """Adds the Hub commit and the weights that `folder` holds."""
    files = file_digests(folder, [ADAPTER_WEIGHTS], {})
    return _at_commit(adapter, folder).model_copy(update={"files": files})


def _at_commit(source: ModelSource, folder: Path) -> ModelSource:
    return source if Path(source.name).is_absolute() else source.model_copy(update={"revision": folder.name})


def fetch(kind: str, source: ModelSource, settings: str, *, with_weights: bool) -> Path:
    try:
        folder = model_folder(source, with_weights=with_weights)
    except Exception as error:  # The Hub's client raises many unrelated kinds.
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise BadInput(
            f"{kind} '{source.name}' is no folder, and the Hugging Face Hub says: {cause}"
        ) from None
    if not (folder / settings).is_file():
        problem = "is not a folder" if folder.exists() else "does not exist"
        if folder.is_dir():
            problem = f"has no {settings}"
        if (folder / kind / settings).is_file():  # a run folder
            problem += f"; did you mean {folder / kind}?"
        if kind == "model" and (folder / "adapter_config.json").is_file():
            problem = "is an adapter: name its base as 'model', and the adapter as 'lora.adapter'"
        raise BadInput(f"{kind} '{source.name}' {problem}")
    return folder


def _read_settings(
    source: ModelSource, folder: Path, scalar_head: bool
) -> tuple[Any, ModelShape, Any, list[int]]:
    from transformers import CONFIG_MAPPING, AutoTokenizer

    name = source.name
    logging.getLogger("transformers.configuration_utils").addFilter(_concerns_the_model)
    try:
        architecture = json.loads((folder / "config.json").read_bytes()).get("model_type")
        if architecture not in CONFIG_MAPPING:
            raise BadInput(
                f"model '{name}' is of type '{architecture}', which transformers does not have; "
                "Paceline runs no code from a model's folder"
            )
        if not any(folder.glob("tokenizer*")):  # transformers would make an empty one without a word.
            raise BadInput(f"model '{name}' has no tokenizer files")
        config = read_config(source, folder)
        _check_overrides(source, config, folder)
        shape, tokenizer = (
            ModelShape.of(config, scalar_head=scalar_head),
            # With vLLM installed, a folder with tekken.json would get a tokenizer without its chat template.
            AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False),
        )
        generation = folder / "generation_config.json"
        stops = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
    except BadInput:
        raise
    except Exception as error:  # So do transformers and tokenizers.
        overridden = " under model_overrides" if source.overrides else ""
        raise BadInput(
            f"cannot read the config or tokenizer of model '{name}'{overridden}: {error}"
        ) from None
    if not tokenizer.decode(tokenizer.encode("a 1"), skip_special_tokens=True).strip():
        raise BadInput(f"model '{name}' has a tokenizer without a vocabulary; is tokenizer.json missing?")
    if len(tokenizer) > shape.vocabulary:
        raise BadInput(f"model '{name}' has {shape.vocabulary} embeddings for {len(tokenizer)} tokens")
    stops = getattr(config.get_text_config(), "eos_token_id", None) if stops is None else stops
    stop_ids = {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id}
    # transformers allows ids outside the vocabulary, and vLLM refuses every request that names one.
    known = (token for token in stop_ids if token is not None and 0 <= token < shape.vocabulary)
    return config, shape, tokenizer, sorted(known)


def _check_overrides(source: ModelSource, config: Any, folder: Path) -> None:
    if not source.overrides:
        return
    if "model_type" in source.overrides:
        raise BadInput("model_overrides cannot change 'model_type'")
    _refuse_unknown(source.overrides, read_config(ModelSource(name=source.name), folder), "model_overrides")
    text = config.get_text_config()
    if (rope := getattr(text, "rope_parameters", None) or {}).get("rope_type") == "yarn":
        reach = int(rope["factor"] * rope["original_max_position_embeddings"])
        if reach < text.max_position_embeddings:  # vLLM's table of angles ends there.
            raise BadInput(
                f"model_overrides: YaRN reaches {reach:,} positions, its factor times the original length; "
                f"set max_position_embeddings to that, as it is {text.max_position_embeddings:,}"
            )
    elif rope.get("rope_type") == "default" and "factor" in rope:
        raise BadInput("model_overrides: RoPE's 'factor' has no effect without a 'rope_type', such as yarn")


def _refuse_unknown(overrides: dict[str, Any], config: Any, place: str) -> None:
    """transformers keeps any key, so a misspelt one would change nothing."""
    known = {*config.to_dict(), *config.attribute_map}
    if "rope_parameters" in known:
        known.update(ROPE_KEYS)
    for key, value in overrides.items():
        if key not in known:
            raise BadInput(f"{place}: the model's config has no key '{key}'; {suggestion(key, known):.400}")
        if key in config.sub_configs and isinstance(value, dict):
            _refuse_unknown(value, getattr(config, key), f"{place}.{key}")
        if key in ROPE_KEYS and isinstance(value, dict):
            names = {"type", *_ROPE_SETTINGS, *config.rope_parameters}
            if unknown := min(value.keys() - names, default=None):
                raise BadInput(f"{place}.{key}: RoPE has no key '{unknown}'; {suggestion(unknown, names)}")


def _concerns_the_model(record: logging.LogRecord) -> bool:
    """transformers builds a default Idefics3 config to compare SmolVLM's with, and warns about that one."""
    return not re.search(r"pad_token_id .* and 31999\), got 128002\.", record.getMessage())
