"""A VLM's language model takes the vision encoder's features in place of its placeholder tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from paceline.protocol.visuals import Visual
from paceline.workers.hf.vision.architectures import VlmArchitecture
from paceline.workers.hf.vision.positions import TokenPositions
from paceline.workers.runtime.device import to_device


class MultimodalInputs(NamedTuple):
    """They belong to ids [B, L] that hold N placeholders. A repeated visual is encoded once."""

    visuals: list[Visual]
    places: torch.Tensor  # [N] in the flattened ids, rising
    features: torch.Tensor  # [N] which of the visuals' features belongs there
    positions: torch.Tensor  # [3, B, L]

    @classmethod
    def of(cls, runs: Sequence[tuple[int, TokenPositions]], like: torch.Tensor) -> Self:
        """`runs` holds each run of tokens with its start in the flattened ids, in that order."""
        visuals: list[Visual] = []
        firsts: dict[str, int] = {}
        places, features = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        positions = np.zeros((3, like.numel()), np.int64)
        for start, run in runs:
            positions[:, start : start + run.positions.shape[1]] = run.positions
            for visual, own in run.spans:
                if visual.key not in firsts:
                    firsts[visual.key] = sum(each.tokens for each in visuals)
                    visuals.append(visual)
                places.append(start + own)
                features.append(firsts[visual.key] + np.arange(len(own)))
        arrays = np.concatenate(places), np.concatenate(features), positions.reshape(3, *like.shape)
        return cls(visuals, *(to_device(array, like.device) for array in arrays))


def last_states(
    model: Any,
    architecture: VlmArchitecture,
    ids: torch.Tensor,
    multimodal_inputs: MultimodalInputs,
    **inputs: Any,
) -> Any:
    """Returns the output of the language model within `model`, before the head."""
    visuals, places, features, positions = multimodal_inputs
    embeddings = model.get_input_embeddings()(ids)
    if visuals:
        first, *deeper = (each[features] for each in architecture.features(model, visuals))
        embeddings = embeddings.flatten(0, 1).index_copy(0, places, first).view_as(embeddings)
        if deeper:
            is_visual = torch.zeros_like(ids, dtype=torch.bool).flatten().index_fill(0, places, True)
            inputs |= {"visual_pos_masks": is_visual.view_as(ids), "deepstack_visual_embeds": deeper}
    language_model = model.get_submodule(architecture.language_model)
    position_ids = positions if architecture.has_mrope else positions[0]
    return language_model(inputs_embeds=embeddings, position_ids=position_ids, **inputs)
