"""FP8 and MXFP4 checkpoints are widened as they are read, so nothing else meets a quantized tensor."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from paceline.protocol.errors import BadInput

CONFIG_KEY = "quantization_config"
Block = tuple[int, int]
Shape = tuple[int, ...]
# These scale activations and the KV cache, which are not quantized here.
_UNUSED_SCALES = re.compile(r"[._](input_scale(_ub)?|activation_scale|(q|k|v|kv)_scale)$")
_MXFP4_GROUP = 32  # values that share a scale, in 16 bytes


class TensorHeader(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors names it
    file: Path
    quantized: "Quantized | None" = None


class Quantized(NamedTuple):
    scheme: Literal["fp8", "mxfp4"]
    values: str  # the name of the tensor in the file
    scales: str
    scales_file: Path
    block: Block  # the rows and columns that share a scale
    has_transposed_scales: bool = False


def check_scheme(settings: dict[str, Any]) -> None:
    method = name = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # Older configs name no method.
        name = "bitsandbytes"
    elif method == "compressed-tensors":
        name = f"compressed-tensors ({settings.get('format')})"
        if settings.get("transform_config"):
            name += " with transforms"
    if name not in ("fp8", "fbgemm_fp8", "mxfp4", "compressed-tensors (float-quantized)"):
        raise BadInput(
            f"the model is quantized with {name or 'an unnamed scheme'}; Paceline reads FP8 and MXFP4 "
            "checkpoints, so take one of those, or the unquantized model"
        )


def without_scheme(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a config.json for widened weights. A multimodal one nests its parts'."""
    return {
        key: without_scheme(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != CONFIG_KEY
    }


def widened_headers(headers: dict[str, TensorHeader], folder: Path) -> dict[str, TensorHeader]:
    """Returns the headers that the same checkpoint would have in bfloat16."""
    config = json.loads((folder / "config.json").read_bytes())
    settings = config.get(CONFIG_KEY) or (config.get("text_config") or {}).get(CONFIG_KEY)
    if not settings:
        return headers
    widened = {}
    for name, header in headers.items():
        if header.dtype.startswith("F8_E") and header.dtype != "F8_E8M0":
            widened[name] = _fp8_header(name, headers, settings)
        elif name.endswith("_blocks") and header.dtype == "U8":
            widened[name.removesuffix("_blocks")] = _mxfp4_header(name, headers)
        elif not _UNUSED_SCALES.search(name):
            widened[name] = header
    scales = {header.quantized.scales for header in widened.values() if header.quantized}
    return {name: header for name, header in widened.items() if name not in scales}


def read_widened(
    quantized: Quantized, read: Callable[[slice], torch.Tensor], scales: torch.Tensor, part: slice
) -> torch.Tensor:
    """Returns `part` of the tensor's first axis in float32. `read` gives a part of the stored values."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    if quantized.scheme == "mxfp4":
        return convert_moe_packed_tensors(read(part), scales[part], dtype=torch.float32)
    values, (height, width) = read(part).float(), quantized.block
    if scales.dtype != torch.uint8:  # Bytes are exponents.
        scales = scales.float()
    if quantized.has_transposed_scales:
        scales = scales.mT
    if values.ndim == 2:  # Each row gets its own copy of its block's scales, so a part may start anywhere.
        scales, height = torch.atleast_2d(scales)[torch.arange(part.start, part.stop) // height], 1
    else:
        scales = _by_expert(scales, part)
    # The library takes whole blocks only, and DeepSeek-V3 has matrices that end within one.
    rows, columns = values.shape[-2:]
    padded = F.pad(values, (0, -columns % width, 0, -rows % height))
    widened = Fp8Dequantize(None).convert({"weight$": padded, "weight_scale_inv": scales})["weight"]
    return widened[..., :rows, :columns].float()


def _by_expert(scales: torch.Tensor, experts: slice) -> torch.Tensor:
    if scales.numel() == 1:
        return scales.reshape(1, 1, 1).expand(experts.stop - experts.start, 1, 1)
    return (scales if scales.ndim == 3 else scales[:, None, None])[experts]


def _declared_blocks(settings: dict[str, Any]) -> list[Block]:
    groups = (settings.get("config_groups") or {}).values()
    sizes = [
        settings.get("weight_block_size"),
        *(group["weights"].get("block_structure") for group in groups),
    ]
    return [(size[0], size[1]) for size in sizes if size]


def _fp8_header(name: str, headers: dict[str, TensorHeader], settings: dict[str, Any]) -> TensorHeader:
    scales = next((each for each in (f"{name}_scale_inv", f"{name}_scale") if each in headers), None)
    if scales is None:
        raise BadInput(f"stores {name} in FP8, but has no scales for it")
    header, grid = headers[name], headers[scales].shape
    *experts, rows, columns = header.shape
    # FBGEMM stores Llama 4's `down_proj` as [experts, inputs, outputs], with scales of [experts, outputs, 1].
    is_transposed = settings["quant_method"] == "fbgemm_fp8" and name.endswith("down_proj") and len(grid) == 3
    if is_transposed:
        grid = (grid[0], grid[2], grid[1])
    if math.prod(grid) == 1 or grid == tuple(experts):
        grid = (*experts, 1, 1)
    for height, width in (*_declared_blocks(settings), (rows, columns), (1, columns), (rows, 1)):
        if grid == (*experts, math.ceil(rows / height), math.ceil(columns / width)):
            quantized = Quantized("fp8", name, scales, headers[scales].file, (height, width), is_transposed)
            return header._replace(dtype="BF16", quantized=quantized)
    raise BadInput(f"has scales of shape {grid} for {name}, which fit no block size in its config")


def _mxfp4_header(name: str, headers: dict[str, TensorHeader]) -> TensorHeader:
    """GPT-OSS stores [experts, outputs, groups, 16], which widens to [experts, inputs, outputs]."""
    header, scales = headers[name], name.removesuffix("blocks") + "scales"
    if len(header.shape) != 4 or scales not in headers or headers[scales].shape != header.shape[:3]:
        raise BadInput(f"stores {name} in MXFP4, but has no scales that fit it")
    experts, outputs, groups, _ = header.shape
    quantized = Quantized("mxfp4", name, scales, headers[scales].file, (1, _MXFP4_GROUP))
    return TensorHeader((experts, groups * _MXFP4_GROUP, outputs), "BF16", header.file, quantized)
