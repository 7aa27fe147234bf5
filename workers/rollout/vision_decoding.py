"""Batched decoding on a vision-language model."""

from collections.abc import Collection, Hashable
from typing import Any

import torch

from paceline.protocol.messages import SampleRequest
from paceline.workers.hf.vision.architectures import VlmArchitecture
from paceline.workers.hf.vision.inputs import MultimodalInputs, last_states
from paceline.workers.hf.vision.positions import sample_positions
from paceline.workers.rollout.decoding import Decoding
from paceline.workers.rollout.stop_strings import StopStrings


class VisionDecoding(Decoding):
    def __init__(
        self,
        model: Any,
        request: SampleRequest,
        stop_ids: Collection[int],
        stop_strings: StopStrings,
        banned_ids: list[int],
        architecture: VlmArchitecture,
    ) -> None:
        super().__init__(model, request, stop_ids, stop_strings, banned_ids)
        self._architecture = architecture
        self._visuals = [group.visuals for group in request.groups for _ in group.seeds]

    def _identity(self, sample: int) -> Hashable:
        return super()._identity(sample), *(visual.key for visual in self._visuals[sample])

    def _begin(self, ids: torch.Tensor, samples: list[int]) -> torch.Tensor:
        runs = []
        for row, sample in enumerate(samples, 1):
            tokens = self._tokens(sample)
            placed = sample_positions(self._architecture, tokens, self._visuals[sample])
            runs.append((row * ids.shape[1] - len(tokens), placed))
        self._positions = self._tensor([placed.next_position for _, placed in runs])
        return self._logits(ids, MultimodalInputs.of(runs, ids))

    def _forward(self, ids: torch.Tensor) -> torch.Tensor:
        positions, self._positions = self._positions[None, :, None].expand(3, -1, 1), self._positions + 1
        return self._logits(ids, MultimodalInputs([], ids[:0], ids[:0], positions))

    def _logits(self, ids: torch.Tensor, multimodal_inputs: MultimodalInputs) -> torch.Tensor:
        inputs = {"attention_mask": self._mask, "past_key_values": self._cache, "use_cache": True}
        output = last_states(self._model, self._architecture, ids, multimodal_inputs, **inputs)
        self._cache = output.past_key_values
        return self._model.get_output_embeddings()(output.last_hidden_state[:, -1]).float()

    def _keep(self, rows: list[int]) -> None:
        super()._keep(rows)
        self._positions = self._positions[rows]
