"""This estimates the bytes of tensors on the fullest rank of an engine, in each phase of a step."""

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from paceline.protocol.config.engines import Checkpointing, EngineSpec, LearnerSpec, Offload, Precision
from paceline.protocol.config.job import Device
from paceline.services.plan.layout import compiles
from paceline.services.plan.limits.cluster import GIB
from paceline.services.plan.memory.inputs import Counts, MemoryInputs
from paceline.workers.engine.head.chunked import CHUNK_BYTES, SLICE_LOGITS
from paceline.workers.hf.splitting import fsdp_axis, reshards, stage_layers, uses_fsdp

_WORKSPACES = 0.5 * GIB  # cuBLAS's, the batch, and the allocator's rounding
_PROBE_TOKENS = 32
_SLICE_COPIES = 16  # float32 temporaries of a divergence and its gradient
_UNFUSED = 1.3  # Eager layers keep float32 copies and intermediate results.
_HEAP_GAPS = 0.25  # This much of what a recomputed block frees is left as gaps in a host's heap.


def value_bytes(precision: Precision) -> int:
    return 4 if precision == "float32" else 2


class _Share(NamedTuple):
    """This counts one rank's part of some parameters."""

    trained: float  # stored, like `frozen`
    frozen: float
    gathered: float  # while FSDP has them unsharded
    gathered_trained: float


class _Stage(NamedTuple):
    layers: int
    in_flight: int  # micro-batches whose activations it holds at once
    everything: _Share
    root: _Share
    block: _Share  # the largest
    head: _Share | None


class EngineEstimate:
    def __init__(
        self, inputs: MemoryInputs, spec: EngineSpec, precision: Precision, device: Device = "cuda"
    ) -> None:
        self._device = device
        self._inputs, self._spec, self._parallel = inputs, spec, spec.parallel
        self._value = value_bytes(precision)
        self._trains = isinstance(spec, LearnerSpec)
        self._has_fsdp = uses_fsdp(spec.parallel, cpu_offload=spec.cpu_offload)
        wanted = spec.reshard_after_forward if isinstance(spec, LearnerSpec) else None
        self._reshards = reshards(spec.parallel, wanted)
        runs = stage_layers(inputs.shape.layers, spec.parallel.pipeline)
        self._stages = [self._stage(layers, index) for index, layers in enumerate(runs)]

    def resting(self, offload: Offload = "none") -> float:
        return max(self._state(stage, offload) for stage in self._stages)

    def starting_offloaded(self) -> float:
        """Each moment is on the GPU for an instant, before the host takes it. LoRA's are tiny."""
        parameter_counts = self._inputs.parameter_counts
        return (
            self.resting("optimizer")
            + (not parameter_counts.is_adapted) * 4 * parameter_counts.largest_tensor
        )

    def scoring(self, budget: int, offload: Offload = "none") -> float:
        in_block = max(budget * self._block_bytes + self._mask(budget), self._vision_encoder(budget))
        activations = in_block + budget * self._hidden_bytes
        # LoRA's trained tensors are set aside while their step-0 values score.
        aside = 4 if self._inputs.parameter_counts.is_adapted and not self._spec.cpu_offload else 0
        return activations + max(
            self._state(stage, offload)
            + aside * stage.everything.trained
            + self._gathered(stage)
            + bool(stage.head) * self._logits(budget)
            for stage in self._stages
        )

    def sending(self, offload: Offload) -> float:
        """A sync gathers one tensor at a time, and ends with a short probe. It needs the weights in place."""
        parameter_counts = self._inputs.parameter_counts
        whole = self._has_fsdp * (4 + self._value) * parameter_counts.largest_tensor
        merged = (12 + self._value) * parameter_counts.largest_adapted
        moved: Offload = "optimizer" if offload == "all" else offload
        return max(self.resting(moved) + max(whole, merged), self.scoring(_PROBE_TOKENS, moved))

    def training(self, budget: int, checkpointing: Checkpointing, offload: Offload = "none") -> float:
        is_streamed = offload != "none" and self._inputs.job.algorithm.streams_moments
        moved: Offload = "optimizer" if is_streamed else "none"
        return max(self._training(stage, budget, checkpointing, moved) for stage in self._stages)

    def _training(self, stage: _Stage, budget: int, checkpointing: Checkpointing, moved: Offload) -> float:
        """The peak comes in the head, in the last block's backward pass, or in the embedding's."""
        value, root = self._value, stage.root.gathered_trained
        kept = budget * stage.layers * self._kept_bytes(checkpointing) + self._vision_encoder(budget)
        kept += self._mask(budget) * (stage.layers if checkpointing == "none" else 1)
        gradients = 0 if self._spec.cpu_offload else 4 * stage.everything.trained
        held = self._state(stage, moved) + gradients + self._gathered(stage) + stage.in_flight * kept
        table = stage.head.gathered_trained if stage.head else 0
        in_head = bool(stage.head) * (budget * self._hidden_bytes + max(self._logits(budget), value * table))
        # FSDP sums gradients in float32 buffers, and one block's is in transit while the next is filled.
        block_gradients = (value + 8 * self._has_fsdp) * stage.block.gathered_trained
        recomputed = 1 if checkpointing == "none" else 2
        in_block = value * table + block_gradients + budget * recomputed * self._block_bytes
        in_embedding = (2 * value + 4 * self._has_fsdp) * root - kept
        return held + max(in_head + 4 * table, in_block, in_embedding)

    def _state(self, stage: _Stage, offload: Offload) -> float:
        if self._spec.cpu_offload or offload == "all":
            return _WORKSPACES
        working = self._value if self._value < 4 and not self._has_fsdp else 0
        step_zero = 4 if self._inputs.parameter_counts.is_adapted else 0
        per_trained = 4 + working + step_zero + (8 if offload == "none" else 0)
        return _WORKSPACES + per_trained * stage.everything.trained + self._value * stage.everything.frozen

    def _gathered(self, stage: _Stage) -> float:
        """FSDP holds the block in use, the next one and the buffer that it arrives in, or else all blocks."""
        if not self._has_fsdp:
            return 0
        blocks = min(3, stage.layers + 1) if self._reshards else stage.layers + 1
        return self._value * (stage.root.gathered + blocks * stage.block.gathered)

    def _logits(self, budget: int) -> float:
        row = self._value * self._inputs.shape.outputs / self._parallel.tensor
        temporaries = 5 if self._spec.kernels == "torch" else 1  # two float32 copies
        slices = _SLICE_COPIES * 4 * SLICE_LOGITS[self._device] if self._inputs.job.teacher else 0
        return temporaries * min(CHUNK_BYTES[self._device], budget * row) + slices

    @property
    def _hidden_bytes(self) -> float:
        """Each token has its last hidden state whole, before and after the norm, and its gradient."""
        return 4 * self._value * self._inputs.shape.hidden

    def _vision_encoder(self, budget: int) -> float:
        """Every token is taken for a placeholder. A GPU encodes them all at once, and a CPU in chunks."""
        inputs = self._inputs
        if self._device == "cuda":
            return self._value * inputs.shape.encoder_values(budget, budget)
        shape, chunk = inputs.shape, inputs.cpu_chunk
        if not (chunk and self._trains and inputs.parameter_counts.trains_vision_encoder):
            return self._value * shape.encoder_values(0, chunk)
        if inputs.is_tiled:  # The backward pass computes one chunk again, with all of its blocks.
            return self._value * shape.encoder_values(0, shape.encoder_layers * chunk)
        return self._value * shape.encoder_values(budget, chunk)

    def _mask(self, budget: int) -> float:
        """On a CPU, each layer's attention has a number for every pair of tokens within a group."""
        return (self._device == "cpu") * self._value * budget * min(budget, self._inputs.longest_group)

    @property
    def _block_bytes(self) -> float:
        return self._per_token(self._inputs.block_values)

    def _kept_bytes(self, checkpointing: Checkpointing) -> float:
        """Each token keeps this much in each layer, from the forward pass to the backward."""
        inputs, shape = self._inputs, self._inputs.shape
        is_fused = (
            compiles(self._spec, shape, self._device) and self._spec.kernels == "auto" and not shape.experts
        )
        if checkpointing == "full":
            return self._per_token(shape.hidden) + (self._device == "cpu") * _HEAP_GAPS * self._block_bytes
        if checkpointing == "none":
            return self._block_bytes * (1 if is_fused else _UNFUSED)
        # A compiler sees that the backward pass never reads the block's last product.
        products = (2 if is_fused else 3) * shape.hidden + 2 * inputs.parameter_counts.feed_forward
        # Without the compiler, every adapter's product is kept. Experts are always recomputed.
        adapters = 0 if is_fused else inputs.parameter_counts.adapted_outputs
        return self._per_token(products + 2 * inputs.attention_values + adapters)

    def _per_token(self, values: float) -> float:
        return self._value * values / (self._parallel.tensor * self._parallel.context)

    def _stage(self, layers: range, index: int) -> _Stage:
        parameter_counts, stages = self._inputs.parameter_counts, self._parallel.pipeline
        is_first, is_last = index == 0, index == stages - 1
        root = parameter_counts.rest.copy()
        if is_first:
            root += parameter_counts.embedding
        if is_last and not (is_first and self._inputs.shape.tied):
            root += parameter_counts.head
        blocks = [parameter_counts.blocks[layer] for layer in layers]
        everything: Counts = Counter(root)
        for block in blocks:
            everything.update(block)
        return _Stage(
            layers=len(layers),
            in_flight=stages - index,
            everything=self._share(everything),
            root=self._share(root),
            block=self._share(max(blocks, key=Counter.total)),
            head=self._share(parameter_counts.head) if is_last else None,
        )

    @cached_property
    def _expert_padding(self) -> float:
        """Where FSDP cannot cut the experts evenly, it pads them to the fullest rank's share."""
        parallel, inputs = self._parallel, self._inputs
        experts = inputs.shape.experts // parallel.expert_ranks
        ranks = parallel.shards * parallel.context * parallel.tensor // parallel.expert_ranks
        if not experts or not ranks or fsdp_axis((experts, inputs.parameter_counts.expert_rows, 1), ranks):
            return 1.0
        return math.ceil(experts / ranks) * ranks / experts

    def _share(self, counts: Counts) -> _Share:
        parallel = self._parallel
        ways = {"whole": 1, "tensor": parallel.tensor, "expert": parallel.expert_ranks}
        trained = frozen = gathered = gathered_trained = 0.0
        for kind, exact in counts.items():
            count = exact * (self._expert_padding if kind.split == "expert" else 1)
            stored = count / (
                parallel.shards * parallel.context * (1 if kind.split == "whole" else parallel.tensor)
            )
            gathered += count / ways[kind.split]
            if kind.trained and self._trains:
                trained += stored
                gathered_trained += count / ways[kind.split]
            else:
                frozen += stored
        return _Share(trained, frozen, gathered, gathered_trained)
