"""These functions list the tensors that a job trains, and their names in PEFT's files."""

from paceline.protocol.messages import LoraSetup
from paceline.workers.hf.shape import ModelShape, Shape

PEFT_PREFIX = "base_model.model."
FACTORS = ("lora_A", "lora_B")


def trained_shapes(shape: ModelShape, lora: LoraSetup) -> dict[str, Shape]:
    """Lists each target's two factors, then the tensors of modules that are trained in full."""
    shapes, trained = shape.shapes, {}
    for target in lora.targets:
        outputs, inputs = shapes[f"{target}.weight"]
        trained[f"{target}.lora_A"], trained[f"{target}.lora_B"] = (lora.rank, inputs), (outputs, lora.rank)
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
    names = {PEFT_PREFIX + (f"{name}.weight" if name.endswith(FACTORS) else name): name for name in held}
    if shape.tied and shape.embedding in names.values():
        names[PEFT_PREFIX + shape.head] = shape.embedding
    return names
