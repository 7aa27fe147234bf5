"""One rank's weights are loaded, kept current and gathered here, by their Hugging Face names."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open

from paceline.protocol.messages import EngineSetup, LoraSetup
from paceline.workers.engine.models.decoder import Decoder
from paceline.workers.engine.models.lora import initial_factor, merged_weight
from paceline.workers.engine.parallel import shards
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.engine.state import storage
from paceline.workers.hf.files import ADAPTER_WEIGHTS, model_folder, require_unchanged
from paceline.workers.hf.lora_tensors import (
    FACTORS,
    factor_names,
    from_peft,
    peft_names,
    to_peft,
    trained_shapes,
)
from paceline.workers.hf.shape import SCORE, ModelShape
from paceline.workers.hf.splitting import stage_layers
from paceline.workers.hf.stored_tensors import Stored

Add = Callable[[torch.Tensor, torch.Tensor], object]
NamedTensors = Iterator[tuple[str, torch.Tensor]]


class Weights:
    def __init__(
        self,
        decoder: Decoder,
        shape: ModelShape,
        stored: list[Stored],
        mesh: Mesh,
        setup: EngineSetup,
        float32_names: set[str],
    ) -> None:
        self._shape, self._stored, self._mesh, self._lora = shape, stored, mesh, setup.lora
        self._device = torch.device(setup.device)
        self._shapes = shape.shapes | (trained_shapes(shape, setup.lora) if setup.lora else {})
        named = (*decoder.named_parameters(), *decoder.named_buffers())
        working = {decoder.hugging_face_name(path): tensor for path, tensor in named}
        self._working = {name: working[name] for name in self._shapes if name in working}
        rounded = {
            name: t for name, t in self._working.items() if name in float32_names and t.dtype != torch.float32
        }
        self._masters = MasterWeights(rounded, triton=setup.kernels == "triton")
        self._full_precision = self._working | self._masters.parameters
        self._load(setup)

        trained = {name: tensor for name, tensor in self._full_precision.items() if tensor.requires_grad}
        # A pipeline's last stage computes a tied head with a copy, which the first stage trains and saves.
        self._tied = trained.get(shape.embedding) if shape.tied and mesh.pipeline.size > 1 else None
        self.trained = {name: t for name, t in trained.items() if t is not self._tied or mesh.is_first_stage}
        self._initial = (
            [shards.local(t).detach().clone() for t in self.trained.values()] if setup.lora else []
        )

    def tensors(self) -> list[torch.Tensor]:
        """Lists every tensor that takes memory."""
        return [*self._working.values(), *self._masters.parameters.values(), *self._initial]

    def refresh(self) -> None:
        """This runs before each pass, so that no writer of `trained` has to remember the copies."""
        self._masters.refresh()
        if self._tied is not None:
            self._send_between_ends(shards.local(self._tied).detach(), from_first=True)

    def sum_tied_gradient(self) -> None:
        """This runs after each backward pass."""
        if self._tied is None:
            return
        assert self._tied.grad is not None
        own = shards.local(self._tied.grad)
        if self._mesh.is_first_stage:
            own += self._send_between_ends(torch.empty_like(own), from_first=False)
        else:
            self._send_between_ends(own, from_first=False)
            self._tied.grad = None

    @contextmanager
    def initial_weights(self) -> Iterator[None]:
        """Swaps in the reference's weights. Under LoRA, what is trained is small enough to keep twice."""
        assert self._lora is not None
        live = [shards.local(tensor).detach() for tensor in self.trained.values()]
        current = [tensor.clone() for tensor in live]
        try:
            _copy(live, self._initial)
            yield
        finally:
            _copy(live, current)

    def load_reference(self, folder: Path) -> None:
        """Takes a policy's trained weights as the reference's. All ranks must call it together."""
        if self._lora is None:
            names = storage.saved_names(folder) & self._full_precision.keys()
            storage.load_state({name: self._full_precision[name] for name in sorted(names)}, folder)
            return
        with self.initial_weights():
            storage.load_state(self.trained, folder)
            _copy(self._initial, [shards.local(tensor).detach() for tensor in self.trained.values()])

    def merged(self, dtype: torch.dtype) -> NamedTensors:
        """Yields each stored tensor, with any adapter merged in. All ranks must iterate together."""
        self._masters.refresh()
        for name, group in groupby(self._stored, lambda part: part.tensor):
            parts = list(group)
            tensor = self._whole(name, torch.float32 if parts[0].keeps_float32 else dtype, merge=True)
            for part in parts:
                yield part.name, part.of(tensor)

    def adapter(self) -> NamedTensors:
        """Yields the tensors of a PEFT adapter. All ranks must iterate together."""
        assert self._lora is not None
        for key, name in peft_names(self._shape, self._lora).items():
            yield key, to_peft(name, self._whole(name, torch.float32, merge=False))

    def head(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Gathers the head's weight and bias to the host. All ranks must call it together."""
        shape = self._shape
        weight = self._whole(shape.embedding if shape.tied else shape.head, dtype, merge=False).cpu()
        bias = shape.head.removesuffix("weight") + "bias"
        return weight, self._whole(bias, dtype, merge=False).cpu() if bias in shape.shapes else None

    def _whole(self, name: str, dtype: torch.dtype, *, merge: bool) -> torch.Tensor:
        pipeline = self._mesh.pipeline
        owner = self._stage_of(name) if pipeline.size > 1 else 0
        if owner != pipeline.rank:
            tensor = torch.empty(self._shapes[name], dtype=dtype, device=self._device)
        elif merge and self._lora and factor_names(name)[0] in self._full_precision:
            tensor = merged_weight(name, self._gathered, self._shape, self._lora, dtype)
        else:
            is_cast = self._working[name].dtype == dtype
            tensor = shards.whole(
                (self._working if is_cast else self._full_precision)[name], self._device, dtype
            )
        if pipeline.size > 1:
            dist.broadcast(tensor := tensor.contiguous(), group=pipeline.group, group_src=owner)
        return tensor

    def _gathered(self, name: str) -> torch.Tensor:
        tensor = self._full_precision[name]
        return shards.whole(tensor, self._device, tensor.dtype)

    def _stage_of(self, name: str) -> int:
        stages = stage_layers(self._shape.layers, self._mesh.pipeline.size)
        for stage, layers in enumerate(stages):
            if name.startswith(tuple(f"{self._shape.blocks[layer]}." for layer in layers)):
                return stage
        return 0 if name == self._shape.embedding else len(stages) - 1

    def _send_between_ends(self, tensor: torch.Tensor, *, from_first: bool) -> torch.Tensor:
        """Sends between the first and the last stage, whose shards have the same shape."""
        pipeline = self._mesh.pipeline
        peer = pipeline.size - 1 - pipeline.rank
        if self._mesh.is_first_stage == from_first:
            dist.send(tensor, group=pipeline.group, group_dst=peer)
        else:
            dist.recv(tensor, group=pipeline.group, group_src=peer)
        return tensor

    @torch.no_grad()
    def _load(self, setup: EngineSetup) -> None:
        if (
            score := self._full_precision.get(SCORE)
        ) is not None:  # It is small, so that values start near 0.
            shards.local(score).copy_(
                initial_factor(SCORE, score.shape, setup.seed)[shards.region(score)] / 4
            )
        storage.load_stored(self._full_precision, self._stored, may_lack=self._shape.scalar_head)
        require_unchanged(setup.model, self._stored[0].file.parent)  # A load may take minutes.
        if setup.lora is None:
            return
        for name, tensor in self._full_precision.items():
            if name.endswith(FACTORS):
                shards.local(tensor).copy_(
                    initial_factor(name, tensor.shape, setup.seed)[shards.region(tensor)]
                )
        load_starting_adapter(self._full_precision, self._shape, setup.lora)


@torch.no_grad()
def load_starting_adapter(tensors: Mapping[str, torch.Tensor], shape: ModelShape, lora: LoraSetup) -> None:
    """Fills this rank's shards of those `tensors` that the adapter's file holds."""
    if lora.adapter is None:
        return
    folder = model_folder(lora.adapter)
    with safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        held = set(file.keys())
        for key, name in peft_names(shape, lora).items():
            if key in held and (tensor := tensors.get(name)) is not None:
                whole = from_peft(name, file.get_tensor(key), tuple(tensor.shape))
                shards.local(tensor).copy_(whole[shards.region(tensor)])
    require_unchanged(lora.adapter, folder)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class MasterWeights:
    """Keeps float32 weights and gradients behind a model's `working` ones, on a rank without FSDP.

    FSDP could do it, but its hooks take the host longer than a small model's kernels take the GPU.
    """

    def __init__(self, working: Mapping[str, torch.Tensor], *, triton: bool) -> None:
        add_: Add = torch.Tensor.add_
        if triton:
            from paceline.workers.engine.kernels import gradient_sum

            add_ = gradient_sum.add_
        self._working = list(working.values())
        self.parameters = {
            name: torch.empty_like(weight, dtype=torch.float32, requires_grad=weight.requires_grad)
            for name, weight in working.items()
        }
        for name, weight in working.items():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(partial(_collect, self.parameters[name], add_))

    @torch.no_grad()
    def refresh(self) -> None:
        if self._working:
            torch._foreach_copy_(self._working, list(self.parameters.values()))


def _collect(master: torch.Tensor, add_: Add, working: torch.Tensor) -> None:
    """Takes each gradient as it appears, so that it is summed in float32 and freed at once."""
    gradient, working.grad = working.grad, None
    assert gradient is not None
    if master.grad is None:
        master.grad = gradient.float()
    else:
        add_(master.grad, gradient)
