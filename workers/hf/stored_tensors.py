"""This maps a checkpoint's tensors to the model's.

Files hold one tensor per expert and keep older names. Syncs and exports use the files' names too, since
those are what every loader knows.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from paceline.protocol.errors import BadInput
from paceline.workers.hf.files import weight_files
from paceline.workers.hf.shape import SCORE, Shape, skeleton

# Older releases of transformers saved these caches.
_IGNORED_TENSORS = [r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(masked_)?bias$"]


class Stored(NamedTuple):
    name: str  # in the file
    shape: Shape
    file: Path
    keeps_float32: bool  # in a model that is otherwise of lower precision
    tensor: str  # the model's tensor that it is part of
    expert: int | None = None  # its place on that tensor's first axis,
    first_row: int = 0  # and on its second

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns its view of the model's tensor."""
        if self.expert is None:
            return whole
        return whole[self.expert, self.first_row : self.first_row + self.shape[0]]


def stored_tensors(folder: Path, config: Any, *, scalar_head: bool = False) -> list[Stored]:
    """Lists them in the order of the model's tensors, which they cover exactly. A tied head is left out.

    A scalar head takes the language model's place, and is listed even if the files lack it.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    model, headers = skeleton(config), dict(_headers(folder))
    expected = model.state_dict(keep_vars=True)
    first_names = {tensor: name for name, tensor in reversed(expected.items())}
    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    ignored = re.compile("|".join([*_IGNORED_TENSORS, *(model._keys_to_ignore_on_load_unexpected or ())]))
    is_mixed = any(kind in ("BF16", "F16") for _, kind, _ in headers.values())

    parts: dict[str, list[Stored]] = {name: [] for name in expected if first_names[expected[name]] == name}
    if scalar_head:
        head = model.get_output_embeddings()
        path = next(name for name, module in model.named_modules() if module is head)
        parts = {name: [] for name in parts if not name.startswith(f"{path}.")} | {SCORE: []}
        expected[SCORE] = torch.empty(1, head.in_features, device="meta")
        headers.setdefault(SCORE, ((1, head.in_features), "", weight_files(folder)[0]))
    elif SCORE in headers:
        raise BadInput("is a reward model or a classifier, and has no head to predict tokens with")
    for name, (shape, kind, file) in headers.items():
        tensor, pattern = name, None
        if name not in expected:
            tensor, pattern = rename_source_key(
                name, renamings, converters, model.base_model_prefix, expected
            )
        if tensor in parts:
            needs_float32 = any(part in tensor for part in model._keep_in_fp32_modules_strict or ())
            stored = Stored(name, shape, file, needs_float32 or (is_mixed and kind == "F32"), tensor)
            parts[tensor].append(_as_expert(stored, pattern, converters) if pattern else stored)
        elif tensor not in expected and not ignored.search(name):
            raise _mismatch(name, shape, "absent")
    for tensor, stored_parts in parts.items():
        stored_parts.sort(key=lambda part: (part.expert, part.first_row))
        _check_cover(tensor, tuple(expected[tensor].shape), stored_parts)
    return [part for stored_parts in parts.values() for part in stored_parts]


def first_rows(files: list[Path], names: set[str], count: int) -> dict[str, bytes]:
    """Returns, as float32 bytes, the first `count` rows of each of `names` that the files hold."""
    rows = {}
    for path in files:
        with _opened(path) as file:
            for name in names.intersection(file.keys()):
                tensor = file.get_slice(name)
                start = tensor[: min(count, tensor.get_shape()[0])] if tensor.get_shape() else torch.empty(0)
                rows[name] = start.float().numpy().tobytes()
    return rows


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except RuntimeError:  # A file larger than the host's memory cannot be mapped.
        return safe_open(path, "pt", backend="pread")


def _headers(folder: Path) -> Iterator[tuple[str, tuple[Shape, str, Path]]]:
    try:
        for path in weight_files(folder):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    tensor = file.get_slice(name)
                    yield name, (tuple(tensor.get_shape()), tensor.get_dtype(), path)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise BadInput(f"has no readable safetensors weights: {error}") from None


def _as_expert(stored: Stored, pattern: str, converters: list[Any]) -> Stored:
    """transformers stacks the experts, and joins each one's gate and up matrices."""
    converter = next(converter for converter in converters if pattern in converter.source_patterns)
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    number = re.findall(r"\.(\d+)\.", stored.name)[-1:]
    if not number or steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        raise BadInput(f"stores {stored.name} in a form that Paceline cannot read in shards")
    first_row = converter.source_patterns.index(pattern) * stored.shape[0]
    return stored._replace(expert=int(number[0]), first_row=first_row)


def _check_cover(tensor: str, shape: Shape, parts: list[Stored]) -> None:
    if not parts or parts[0].expert is None:
        if [part.shape for part in parts] != [shape]:
            raise _mismatch(tensor, parts[0].shape if parts else "absent", shape)
        return
    rows = parts[0].shape[0]
    places = [
        (expert, row, (rows, *shape[2:])) for expert in range(shape[0]) for row in range(0, shape[1], rows)
    ]
    if shape[1] % rows or [(part.expert, part.first_row, part.shape) for part in parts] != places:
        raise _mismatch(tensor, f"{len(parts)} matrices of {parts[0].shape}", shape)


def _mismatch(name: str, found: object, expected: object) -> BadInput:
    return BadInput(f"does not match its config: {name} is {found} in the weights, and should be {expected}")
