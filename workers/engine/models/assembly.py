"""One rank's decoder gets its LoRA and is split, compiled and sharded before it takes any memory."""

from collections.abc import Collection
from typing import Any

import torch

from paceline.protocol.config.engines import Checkpointing
from paceline.protocol.messages import EngineSetup, LoraSetup
from paceline.workers.engine.models.compiling import checkpointed, compiled
from paceline.workers.engine.models.decoder import Decoder
from paceline.workers.engine.models.lora import AdaptedLinear, adapt_experts
from paceline.workers.engine.models.torchtitan_decoder import TorchtitanDecoder
from paceline.workers.engine.models.transformers_decoder import TransformersDecoder
from paceline.workers.engine.models.vision_decoder import VisionDecoder
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.engine.parallel.sharding import (
    apply_fsdp,
    fsdp_units,
    split_parameters,
    with_local_shards,
)
from paceline.workers.hf.lora_tensors import trained_shapes
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.vision.architectures import vlm_architecture_of


def assemble(
    config: Any,
    shape: ModelShape,
    mesh: Mesh,
    setup: EngineSetup,
    trained: Collection[str],
    float32_names: Collection[str],
) -> Decoder:
    """The weights are left empty. FSDP stores `float32_names` in float32, and casts as it gathers."""
    if setup.kernels == "triton":
        from paceline.workers.engine.kernels import rotary  # noqa: F401 - It registers the operators.
    device, dtype = torch.device(setup.device), getattr(torch, setup.precision)
    decoder: Decoder
    if shape.on_torchtitan:
        decoder = TorchtitanDecoder(config, shape, mesh, device)
    elif architecture := vlm_architecture_of(config):
        decoder = VisionDecoder(config, shape, setup, architecture)
    else:
        decoder = TransformersDecoder(config, shape, setup)
    if setup.lora:
        _add_adapters(decoder, shape, setup.lora)
    for path, parameter in decoder.named_parameters():
        name = decoder.hugging_face_name(path)
        parameter.data = parameter.data.to(torch.float32 if mesh.fsdp and name in float32_names else dtype)
        parameter.requires_grad_(name in trained)
    split_parameters(decoder, mesh)
    units = fsdp_units(decoder, mesh)
    _wrap_forwards(decoder, units, mesh, setup)
    if mesh.fsdp:
        apply_fsdp(units, mesh, setup)
    home = torch.device("cpu") if setup.cpu_offload else device
    decoder._apply(
        lambda tensor: torch.empty_like(tensor, device=home) if tensor.is_meta else tensor.to(device)
    )
    return decoder.eval()  # A model's own dropout would make the trainer differ from the rollout.


def _add_adapters(decoder: Decoder, shape: ModelShape, lora: LoraSetup) -> None:
    targets, shapes = set(lora.targets), trained_shapes(shape, lora)
    for path, module in list(decoder.named_modules()):
        if (name := decoder.hugging_face_name(path)) not in targets:
            continue
        if name in shape.routed_experts:
            adapt_experts(module, lora, {key.removeprefix(f"{name}."): size for key, size in shapes.items()})
        else:
            decoder.set_submodule(path, AdaptedLinear(module, lora))


def _wrap_forwards(decoder: Decoder, units: list[torch.nn.Module], mesh: Mesh, setup: EngineSetup) -> None:
    # Plain attention has loops that depend on the row, and so breaks a graph.
    in_graph, mode = setup.compile and setup.kernels == "triton", setup.checkpointing
    outer: dict[torch.nn.Module, Checkpointing] = {}
    for block in decoder.blocks():
        # Routing has sizes that depend on the data, so a block with experts compiles its attention alone.
        is_moe = isinstance(decoder, TorchtitanDecoder) and block.moe_enabled
        part = block.get_submodule("attention") if is_moe else block
        if in_graph and not (is_moe and mode == "full"):
            part.forward = checkpointed(part.forward, mode, setup, in_graph=True)
        if setup.compile:
            part.forward = compiled(part.forward, setup)
        if is_moe and mode == "selective":  # The experts' own FSDP hooks would upset a selective policy.
            experts = block.get_submodule("moe.routed_experts")
            experts.forward = checkpointed(experts.forward, "full", setup)
        elif is_moe or not in_graph:
            outer[block] = mode
    for unit in units:
        if mesh.tensor.size > 1 or mesh.expert.size > 1:
            unit.forward = with_local_shards(unit, units, unit.forward)
        # This goes outermost, so that the second forward pass finds the shards in place too.
        unit.forward = checkpointed(unit.forward, outer.get(unit, "none"), setup)
