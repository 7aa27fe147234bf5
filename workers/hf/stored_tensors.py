"""This maps a checkpoint's tensors to the model's, and reads them.

Files hold one tensor per expert and keep older names. Syncs and exports use the files' names too, since
those are what every loader knows.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ModelSource
from paceline.workers.hf.files import model_folder, weight_files
from paceline.workers.hf.modeling import is_language_model_only, skeleton
from paceline.workers.hf.quantization import Quantized, Shape, TensorHeader, read_widened, widened_headers
from paceline.workers.hf.shape import SCORE

# Older releases of transformers saved these caches.
_IGNORED_TENSORS = [r"rotary_emb\.inv_freq$", r"\.position_ids$", r"\.(attn|attention)\.(masked_)?bias$"]


class Stored(NamedTuple):
    name: str  # in the file, and like the shape as it would be without quantization
    shape: Shape
    file: Path
    keeps_float32: bool  # in a model that is otherwise of lower precision
    tensor: str  # the model's tensor that it is part of
    expert: int | None = None  # its place on that tensor's first axis,
    first_row: int = 0  # and on its second
    is_transposed: bool = False  # The model's tensor has the last two axes the other way round.
    quantized: Quantized | None = None
    linears: "tuple[tuple[Stored, ...], ...]" = ()  # each expert's, where the files hold these in its place

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns its view of the model's tensor."""
        if self.expert is None:
            return whole.mT if self.is_transposed else whole
        return whole[self.expert, self.first_row : self.first_row + self.shape[0]]


class TensorReader:
    """It reads parts of stored tensors, and is quickest file by file."""

    def __init__(self) -> None:
        self._open = lru_cache(maxsize=2)(_opened)  # Scales may lie in another file than their values.

    def holds(self, stored: Stored) -> bool:
        return bool(stored.quantized or stored.linears) or stored.name in self._open(stored.file).keys()  # noqa: SIM118

    def read(self, stored: Stored, where: tuple[slice, ...] = ()) -> torch.Tensor:
        """`where` are slices of the first axes. Quantized values come as float32."""
        if stored.linears:
            first, *others = where or (slice(None),)
            experts = [torch.cat([self.read(each) for each in expert]).T for expert in stored.linears[first]]
            return torch.stack([expert[*others] for expert in experts])
        file = self._open(stored.file)
        if not (quantized := stored.quantized):
            return file.get_slice(stored.name)[where] if where else file.get_tensor(stored.name)
        first, *others = where or (slice(0, stored.shape[0]),)
        scales = self._open(quantized.scales_file).get_tensor(quantized.scales)
        values = file.get_slice(quantized.values)
        return read_widened(quantized, values.__getitem__, scales, first)[:, *others]


def file_tensors(folder: Path) -> dict[str, Stored]:
    """Lists all that the files hold, without placing it in a model."""
    headers = widened_headers(dict(_headers(folder)), folder)
    is_mixed = any(header.dtype in ("BF16", "F16") for header in headers.values())
    return {
        name: Stored(name, shape, file, is_mixed and dtype == "F32", tensor="", quantized=quantized)
        for name, (shape, dtype, file, quantized) in headers.items()
    }


def stored_tensors(folder: Path, config: Any, *, scalar_head: bool = False) -> list[Stored]:
    """Lists them in the order of the model's tensors, which they cover exactly. A tied head is left out.

    A scalar head takes the language model's place, and is listed even if the files lack it.
    """
    model, held = skeleton(config), file_tensors(folder)
    if config.get_text_config().model_type == "llama4_text":
        held = _with_llama4_stacks(held, config.get_text_config())
    expected = model.state_dict(keep_vars=True)
    first_names = {tensor: name for name, tensor in reversed(expected.items())}
    ignored = re.compile("|".join([*_IGNORED_TENSORS, *(model._keys_to_ignore_on_load_unexpected or ())]))
    parts: dict[str, list[Stored]] = {name: [] for name in expected if first_names[expected[name]] == name}
    if scalar_head:
        head = model.get_output_embeddings()
        parts = {name: [] for name in parts if not name.startswith(_prefix(model, head))} | {SCORE: []}
        expected[SCORE] = torch.empty(1, head.in_features, device="meta")
        held.setdefault(SCORE, Stored(SCORE, (1, head.in_features), weight_files(folder)[0], False, ""))
    elif SCORE in held:
        raise BadInput("is a reward model or a classifier, and has no head to predict tokens with")
    for stored, converter, pattern in _renamed(held, model, expected):
        if stored.tensor in parts:
            if any(part in stored.tensor for part in model._keep_in_fp32_modules_strict or ()):
                stored = stored._replace(keeps_float32=True)
            if converter:
                stored = _converted(stored, converter, pattern, tuple(expected[stored.tensor].shape))
            parts[stored.tensor].append(stored)
        elif not (stored.tensor in expected or ignored.search(stored.name) or _is_unused(stored, model)):
            raise _mismatch(stored.name, stored.shape, "absent")
    for tensor, stored_parts in parts.items():
        stored_parts.sort(key=lambda part: (part.expert, part.first_row))
        _check_cover(tensor, tuple(expected[tensor].shape), stored_parts)
    return [part for stored_parts in parts.values() for part in stored_parts]


def unused_parts(source: ModelSource, config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors of a multimodal model that lie outside its language model, for the export."""
    if not is_language_model_only(config):
        return
    folder, model, reader = model_folder(source), skeleton(config), TensorReader()
    for stored, *_ in _renamed(file_tensors(folder), model, model.state_dict()):
        if _is_unused(stored, model):
            tensor = reader.read(stored)
            yield stored.name, tensor.bfloat16() if stored.quantized else tensor


def first_rows(folder: Path, names: set[str], count: int) -> dict[str, bytes]:
    """Returns, as float32 bytes, the first `count` rows of each of `names` that the files hold."""
    reader, rows = TensorReader(), {}
    for name, stored in file_tensors(folder).items():
        if name in names:
            start = (
                reader.read(stored, (slice(0, min(count, stored.shape[0])),))
                if stored.shape
                else torch.empty(0)
            )
            rows[name] = start.float().numpy().tobytes()
    return rows


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except RuntimeError:  # A file larger than the host's memory cannot be mapped.
        return safe_open(path, "pt", backend="pread")


def _headers(folder: Path) -> Iterator[tuple[str, TensorHeader]]:
    try:
        for path in weight_files(folder):
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    tensor = file.get_slice(name)
                    yield name, TensorHeader(tuple(tensor.get_shape()), tensor.get_dtype(), path)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise BadInput(f"has no readable safetensors weights: {error}") from None


def _with_llama4_stacks(held: dict[str, Stored], config: Any) -> dict[str, Stored]:
    """compressed-tensors gives each expert its own linear layers, which transformers reads only while they
    are quantized. So they count as the stacks of [experts, inputs, outputs] that an unquantized file has.
    """
    held, hidden, width = dict(held), config.hidden_size, config.intermediate_size

    def take(name: str, shape: Shape) -> Stored:
        if (found := held[name].shape if name in held else "absent") != shape:
            raise _mismatch(name, found, shape)
        return held.pop(name)

    stacks = {
        "gate_up_proj": (("gate_proj", "up_proj"), hidden, width),
        "down_proj": (("down_proj",), width, hidden),
    }
    for module in [match[1] for name in held if (match := re.fullmatch(r"(.*)\.0\.down_proj\.weight", name))]:
        for stack, (kinds, inputs, outputs) in stacks.items():
            linears = tuple(
                tuple(take(f"{module}.{expert}.{kind}.weight", (outputs, inputs)) for kind in kinds)
                for expert in range(config.num_local_experts)
            )
            name, shape = f"{module}.{stack}", (len(linears), inputs, len(kinds) * outputs)
            held[name] = Stored(name, shape, linears[0][0].file, False, tensor="", linears=linears)
    return held


def _renamed(
    held: dict[str, Stored], model: Any, expected: dict[str, Any]
) -> Iterator[tuple[Stored, Any, str | None]]:
    """Yields each with its name in the model, and any converter that applies, with the pattern that fit."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    for name, stored in held.items():
        tensor, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, expected)
        if name in expected and tensor != name:
            tensor, pattern = name, None
        converter = next((each for each in converters if pattern in each.source_patterns), None)
        yield stored._replace(tensor=tensor), converter, pattern


def _is_unused(stored: Stored, model: Any) -> bool:
    if not is_language_model_only(model.config) or stored.name == SCORE:
        return False
    used = (_prefix(model, model.get_decoder()), _prefix(model, model.get_output_embeddings()))
    return not stored.tensor.startswith(used)


def _prefix(model: Any, part: torch.nn.Module) -> str:
    return next(f"{name}." for name, module in model.named_modules() if module is part)


def _converted(stored: Stored, converter: Any, pattern: str | None, expected: Shape) -> Stored:
    """transformers stacks the experts and joins each one's gate and up matrices, or transposes a stack."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    first = converter.operations[0]
    if steps == [("Transpose", None)] and (first.dim0, first.dim1, len(expected)) == (1, 2, 3):
        return stored._replace(is_transposed=not (first.check_dims and stored.shape == expected))
    number = re.findall(r"\.(\d+)\.", stored.name)[-1:]
    if not number or steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
        raise BadInput(f"stores {stored.name} in a form that Paceline cannot read in shards")
    first_row = converter.source_patterns.index(pattern) * stored.shape[0]
    return stored._replace(expert=int(number[0]), first_row=first_row)


def _check_cover(tensor: str, shape: Shape, parts: list[Stored]) -> None:
    if not parts:
        raise _mismatch(tensor, "absent", shape)
    if parts[0].expert is None:
        if [part.shape for part in parts] != [parts[0].of(torch.empty(shape, device="meta")).shape]:
            raise _mismatch(tensor, parts[0].shape, shape)
        return
    rows = parts[0].shape[0]
    places = [
        (expert, row, (rows, *shape[2:])) for expert in range(shape[0]) for row in range(0, shape[1], rows)
    ]
    if shape[1] % rows or [(part.expert, part.first_row, part.shape) for part in parts] != places:
        raise _mismatch(tensor, f"{len(parts)} matrices of {parts[0].shape}", shape)


def _mismatch(name: str, found: object, expected: object) -> BadInput:
    return BadInput(f"does not match its config: {name} is {found} in the weights, and should be {expected}")
