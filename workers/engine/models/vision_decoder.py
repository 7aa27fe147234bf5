"""A VLM runs on its transformers implementation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from paceline.protocol.messages import EngineSetup
from paceline.protocol.visuals import CPU_CHUNK_TOKENS, Visual
from paceline.workers.engine.models.compiling import checkpointed
from paceline.workers.engine.models.decoder import ReadoutFn, Result
from paceline.workers.engine.models.transformers_decoder import RowMetadata, TransformersDecoder
from paceline.workers.engine.packing.micro_batches import MicroBatch
from paceline.workers.hf.shape import ModelShape, blocks_of
from paceline.workers.hf.vision.architectures import VlmArchitecture
from paceline.workers.hf.vision.inputs import MultimodalInputs, last_states
from paceline.workers.hf.vision.positions import TokenPositions, require_all_used


class VisionDecoder(TransformersDecoder):
    """The vision encoder is in the outermost FSDP unit, so ranks make the same calls on any row."""

    def __init__(
        self, config: Any, shape: ModelShape, setup: EngineSetup, architecture: VlmArchitecture
    ) -> None:
        super().__init__(config, shape, setup)
        self._architecture, self._keeps_activations = architecture, False
        self._recomputes_chunks = architecture.is_tiled and setup.device == "cpu"
        if not self._recomputes_chunks:
            for block in blocks_of(self.model.get_submodule(architecture.vision_encoder[0])):
                block.forward = self._checkpointed_unless_kept(block.forward, setup)

    def layout_of(self, micro: MicroBatch) -> RowMetadata:
        ids, group_visuals = micro.row.ids.numpy(), iter(micro.group_visuals)
        runs: list[tuple[int, TokenPositions]] = []
        rest: dict[int, list] = {}  # by segment, the visuals that come after it
        parents = {segment.parent for segment in micro.row.segments}
        for index, (start, end, parent) in enumerate(micro.row.segments):
            remaining = iter(next(group_visuals, ()) if parent is None else rest[parent])
            first = 0 if parent is None else runs[parent][1].next_position
            runs.append((start, TokenPositions.of(self._architecture, ids[start:end], remaining, first)))
            if parent is None or index in parents:
                rest[index] = list(remaining)
            else:
                require_all_used(remaining)
        return super().layout_of(micro)._replace(multimodal_inputs=MultimodalInputs.of(runs, micro.ids[None]))

    def forward(
        self, inputs: torch.Tensor, layout: RowMetadata, sources: torch.Tensor, readout: ReadoutFn[Result]
    ) -> Result:
        assert layout.multimodal_inputs is not None
        self._keeps_activations = self._activations_fit(layout.multimodal_inputs, len(inputs))
        packing = {"row": layout} if self.packs else {}
        output = last_states(
            self.model,
            self._architecture,
            inputs[None],
            layout.multimodal_inputs,
            self._encode,
            use_cache=False,
            **packing,
        )
        hidden = output.last_hidden_state
        if not layout.multimodal_inputs.visuals and torch.is_grad_enabled():
            hidden = hidden + self._zero_from_encoder()
        return self._read(hidden, sources, readout)

    def _encode(self, chunk: list[Visual]) -> Sequence[torch.Tensor]:
        """On a CPU, tiles are computed again whole, so that any number of them take the memory of one.

        The reentrant kind of checkpoint keeps no graph, whose small nodes would break up the host's heap.
        """

        def features(*_anchor: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(self._architecture.features(self.model, chunk))

        if not (self._recomputes_chunks and torch.is_grad_enabled() and self._trained_in_encoder()):
            return features()
        # Its backward pass runs only if an input needs a gradient.
        return checkpoint(features, torch.empty(0, requires_grad=True), use_reentrant=True)

    def _activations_fit(self, multimodal_inputs: MultimodalInputs, tokens: int) -> bool:
        """Says whether all the vision encoder's activations fit in what the memory plan allows it.

        The plan takes every token of a row for a placeholder, and every block to be computed again.
        """
        shape, placeholders = self._shape, sum(visual.tokens for visual in multimodal_inputs.visuals)
        at_once = min(tokens, CPU_CHUNK_TOKENS) if multimodal_inputs.places.is_cpu else tokens
        return shape.encoder_values(0, shape.encoder_layers * placeholders) <= shape.encoder_values(
            tokens, at_once
        )

    def _checkpointed_unless_kept(
        self, forward: Callable[..., Any], setup: EngineSetup
    ) -> Callable[..., Any]:
        recomputed = checkpointed(forward, "full", setup)
        return lambda *args, **kwargs: (forward if self._keeps_activations else recomputed)(*args, **kwargs)

    def _zero_from_encoder(self) -> torch.Tensor | float:
        """FSDP sums only the gradients that exist, so every rank must have the same ones."""
        trained = [weight.flatten()[0] for weight in self._trained_in_encoder()]
        return 0 * torch.stack(trained).sum() if trained else 0.0

    def _trained_in_encoder(self) -> list[torch.Tensor]:
        modules = map(self.model.get_submodule, self._architecture.vision_encoder)
        return [weight for module in modules for weight in module.parameters() if weight.requires_grad]
