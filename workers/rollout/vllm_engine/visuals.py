"""Prompts with visuals, in the form that vLLM's own processors would give. They are not run."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItem, PlaceholderRange

from paceline.protocol.visuals import Visual
from paceline.workers.hf.vision.architectures import OTHER_POSITIONS, Qwen, VlmArchitecture, normalised
from paceline.workers.hf.vision.positions import Span, sample_positions


def multimodal_prompts(
    architecture: VlmArchitecture, ids: list[int], visuals: Sequence[Visual], dtype: torch.dtype
) -> tuple:
    """Returns the prompt with its pixels, and without: vLLM then takes them from its cache."""
    items, keys, ranges = ({kind: list[Any]() for kind in {v.kind for v in visuals}} for _ in range(3))
    for span in sample_positions(architecture, ids, visuals).spans:
        kind = span.visual.kind
        items[kind].append(_item(architecture, span.visual, dtype))
        keys[kind].append(span.visual.key)
        ranges[kind].append(_range(architecture, span))
    bare = {kind: [None] * len(own) for kind, own in items.items()}
    return mm_input(ids, items, keys, ranges), mm_input(ids, bare, keys, ranges)


def _range(architecture: VlmArchitecture, span: Span) -> PlaceholderRange:
    # vLLM looks for each frame's opening token from the range's start.
    first = int(span.places[0]) - (span.visual.kind == "video" and architecture.splits_video)
    is_placeholder = torch.zeros(int(span.places[-1]) + 1 - first, dtype=torch.bool)
    is_placeholder[span.places - first] = True
    return PlaceholderRange(first, len(is_placeholder), None if is_placeholder.all() else is_placeholder)


def _item(architecture: VlmArchitecture, visual: Visual, dtype: torch.dtype) -> MultiModalKwargsItem:
    pixels, kind = normalised([visual], torch.empty(0, dtype=dtype)), visual.kind
    if isinstance(architecture, Qwen):
        if kind == "video" and architecture.vllm_misplaces_video:
            raise ValueError(f"{OTHER_POSITIONS}; set rollout.engine: transformers")
        by_piece = {"pixel_values_videos" if kind == "video" else "pixel_values": pixels}
        by_item = {f"{kind}_grid_thw": torch.tensor([architecture.patch_grid(visual)])}
    else:
        mask = torch.ones_like(pixels[:, 0], dtype=torch.bool)
        by_piece = {"pixel_values": pixels, "pixel_attention_mask": mask}
        by_item = {"num_patches": torch.tensor([len(pixels)])}
    pieces = MultiModalFieldConfig.flat_from_sizes(kind, torch.tensor([len(pixels)]))
    whole = MultiModalFieldConfig.batched(kind, keep_on_cpu=True)
    fields = ((pieces, by_piece), (whole, by_item))
    return MultiModalKwargsItem(
        {name: field.build_elems(name, data)[0] for field, named in fields for name, data in named.items()}
    )
