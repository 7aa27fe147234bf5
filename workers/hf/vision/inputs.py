"""A VLM's language model takes the vision encoder's features in place of its placeholder tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from paceline.protocol.visuals import CPU_CHUNK_TOKENS, Visual
from paceline.workers.hf.vision.architectures import VlmArchitecture
from paceline.workers.hf.vision.positions import TokenPositions
from paceline.workers.runtime.device import to_device


class MultimodalInputs(NamedTuple):
    """They belong to ids [B, L] that hold N placeholders. A repeated visual is encoded once.

    On a CPU, each tile or frame is a visual of its own, so that equal ones are encoded once too.
    """

    visuals: list[Visual]
    places: torch.Tensor  # [N] in the flattened ids, rising
    features: torch.Tensor  # [N] which of the visuals' features belongs there
    positions: torch.Tensor  # [3, B, L]

    @classmethod
    def of(cls, runs: Sequence[tuple[int, TokenPositions]], like: torch.Tensor) -> Self:
        """`runs` holds each run of tokens with its start in the flattened ids, in that order."""
        visuals: list[Visual] = []
        firsts: dict[str, int] = {}
        count = 0  # of their features
        places, features = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        positions = np.zeros((3, like.numel()), np.int64)
        for start, run in runs:
            positions[:, start : start + run.positions.shape[1]] = run.positions
            for visual, own in run.spans:
                places.append(start + own)
                for part in visual.tiles if like.is_cpu else [visual]:
                    if part.key not in firsts:
                        firsts[part.key], count = count, count + part.tokens
                        visuals.append(part)
                    features.append(firsts[part.key] + np.arange(part.tokens))
        arrays = np.concatenate(places), np.concatenate(features), positions.reshape(3, *like.shape)
        return cls(visuals, *(to_device(array, like.device) for array in arrays))


def last_states(
    model: Any,
    architecture: VlmArchitecture,
    ids: torch.Tensor,
    multimodal_inputs: MultimodalInputs,
    encode: Callable[[list[Visual]], Sequence[torch.Tensor]] | None = None,
    **inputs: Any,
) -> Any:
    """Returns the output of the language model within `model`, before the head.

    `encode` takes the place of the architecture's `features`.
    """
    visuals, places, features, positions = multimodal_inputs
    embeddings = model.get_input_embeddings()(ids)
    if visuals:
        chunks = _chunks(visuals) if ids.is_cpu else [visuals]
        encoded = map(encode or partial(architecture.features, model), chunks)
        first, *deeper = (torch.cat(parts)[features] for parts in zip(*encoded, strict=True))
        embeddings = embeddings.flatten(0, 1).index_copy(0, places, first).view_as(embeddings)
        if deeper:
            is_visual = torch.zeros_like(ids, dtype=torch.bool).flatten().index_fill(0, places, True)
            inputs |= {"visual_pos_masks": is_visual.view_as(ids), "deepstack_visual_embeds": deeper}
    language_model = model.get_submodule(architecture.language_model)
    position_ids = positions if architecture.has_mrope else positions[0]
    return language_model(inputs_embeds=embeddings, position_ids=position_ids, **inputs)


def _chunks(visuals: list[Visual]) -> Iterator[list[Visual]]:
    """A larger chunk would take more memory, and be no faster on a CPU."""
    chunk: list[Visual] = []
    for visual in visuals:
        if chunk and sum(each.tokens for each in chunk) + visual.tokens > CPU_CHUNK_TOKENS:
            yield chunk
            chunk = []
        chunk.append(visual)
    yield chunk
