"""Running a language model on tokens of which some stand for visuals."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from paceline.protocol.visuals import Visual
from paceline.workers.hf.vision.architectures import VlmArchitecture
from paceline.workers.hf.vision.positions import TokenPositions
from paceline.workers.runtime.device import to_device


class MultimodalInputs(NamedTuple):
    """For ids [B, L] that hold N placeholders. A visual that they show several times is encoded once."""

    visuals: list[Visual]
    places: torch.Tensor  # [N] in the flattened ids, rising
    features: torch.Tensor  # [N] which of the visuals' features belongs there
    positions: torch.Tensor  # [3, B, L]

    @classmethod
    def of(cls, runs: Sequence[tuple[int, TokenPositions]], like: torch.Tensor) -> Self:
        """Each run with its start in the flattened ids, in that order."""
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
    """The output of the language model within `model`, before the head."""
    embeddings = model.get_input_embeddings()(ids)
    if multimodal_inputs.visuals:
        first, *deeper = (
            each[multimodal_inputs.features]
            for each in architecture.features(model, multimodal_inputs.visuals)
        )
        embeddings = (
            embeddings.flatten(0, 1).index_copy(0, multimodal_inputs.places, first).view_as(embeddings)
        )
        if deeper:
            is_visual = (
                torch.zeros_like(ids, dtype=torch.bool)
                .flatten()
                .index_fill(0, multimodal_inputs.places, True)
            )
            inputs |= {"visual_pos_masks": is_visual.view_as(ids), "deepstack_visual_embeds": deeper}
    positions = multimodal_inputs.positions if architecture.has_axes else multimodal_inputs.positions[0]
    return model.get_submodule(architecture.language_model)(
        inputs_embeds=embeddings, position_ids=positions, **inputs
    )
