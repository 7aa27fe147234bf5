"""These functions list the tensors that a job trains, and give their names and forms in PEFT's files."""

import torch

from paceline.protocol.messages import LoraSetup
from paceline.workers.hf.shape import ModelShape, Shape

PEFT_PREFIX = "base_model.model."
FACTORS = ("lora_A", "lora_B")
# PEFT wraps a module of routed experts once for each of its matrices, and the first lies innermost.
EXPERT_MATRICES = {"gate_up_proj": ".base_layer", "down_proj": ""}


def adapted_weights(shape: ModelShape, lora: LoraSetup) -> list[str]:
    """A target is a linear layer, or a module of routed experts."""
    return [
        f"{target}.{kind}"
        for target in lora.targets
        for kind in (EXPERT_MATRICES if target in shape.routed_experts else ["weight"])
    ]


def factor_names(weight: str) -> list[str]:
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return [stem + factor for factor in FACTORS]


def trained_shapes(shape: ModelShape, lora: LoraSetup) -> dict[str, Shape]:
    """Lists each adapted weight's two factors, then the tensors of modules that are trained in full."""
    shapes, trained = shape.shapes, dict[str, Shape]()
    for weight in adapted_weights(shape, lora):
        *experts, outputs, inputs = shapes[weight]
        if experts and shape.has_transposed_experts:
            outputs, inputs = inputs, outputs
        a, b = factor_names(weight)
        trained[a], trained[b] = (*experts, lora.rank, inputs), (*experts, outputs, lora.rank)
    modules = tuple(f"{module}." for module in lora.train_in_full)
    in_full = (name for name in shapes if name.startswith(modules) and name not in shape.buffers)
    return trained | {name: shapes[name] for name in in_full}


def learned_shapes(
    shape: ModelShape, lora: LoraSetup | None, trains_vision_encoder: bool
) -> dict[str, Shape]:
    """Works with or without LoRA, which lists a trained vision encoder in `train_in_full`."""
    if lora:
        return trained_shapes(shape, lora)
    return {
        name: size
        for name, size in shape.shapes.items()
        if trains_vision_encoder or not shape.is_in_vision_encoder(name)
    }


def peft_names(shape: ModelShape, lora: LoraSetup) -> dict[str, str]:
    """Maps each key of the adapter's file to the tensor that it holds.

    PEFT keeps a tied head apart, and saves a module with its buffers.
    """
    modules = tuple(f"{module}." for module in lora.train_in_full)
    held = [*trained_shapes(shape, lora), *sorted(name for name in shape.buffers if name.startswith(modules))]
    names = {PEFT_PREFIX + _peft_name(name): name for name in held}
    if shape.tied and shape.embedding in names.values():
        names[PEFT_PREFIX + shape.head] = shape.embedding
    return names


def to_peft(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """PEFT holds experts' factors as matrices: [experts * rank, inputs] and [outputs, rank * experts]."""
    if tensor.ndim < 3 or not name.endswith(FACTORS):
        return tensor
    return tensor.flatten(0, 1) if name.endswith("lora_A") else tensor.permute(1, 2, 0).flatten(1)


def from_peft(name: str, tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    if len(shape) < 3 or not name.endswith(FACTORS):
        return tensor
    return (
        tensor.view(shape)
        if name.endswith("lora_A")
        else tensor.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
    )


def _peft_name(name: str) -> str:
    if not name.endswith(FACTORS):
        return name
    module, _, kind = name.rpartition(".")
    matrix, _, letter = kind.partition("lora_")
    return f"{module}{EXPERT_MATRICES.get(matrix.removesuffix('_'), '')}.lora_{letter}.weight"
