"""Each class holds what is special to one VLM architecture."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from paceline.protocol.visuals import Kind, Visual
from paceline.workers.runtime.device import to_device

OTHER_POSITIONS = "vLLM gives this architecture's videos other positions than transformers does"


class VlmArchitecture:
    vision_encoder: ClassVar[tuple[str, ...]]  # the modules between pixels and the language model
    language_model: ClassVar[str]
    has_mrope: ClassVar[bool] = False  # M-RoPE: rotary positions in time, height and width
    splits_video: ClassVar[bool] = False  # into frames, with text between them
    is_tiled: ClassVar[bool] = False  # Its processor cuts squares of one size, and not a grid of patches.
    vllm_misplaces_video: ClassVar[bool] = False

    def __init__(self, config: Any) -> None:
        self.config = config
        self.placeholders: dict[Kind, int] = {"image": config.image_token_id}

    def features(self, model: Any, visuals: Sequence[Visual]) -> list[torch.Tensor]:
        """Returns tensors [placeholders, D]. The first replaces embeddings; others are added after early
        layers.
        """
        raise NotImplementedError

    def time_step(self, visual: Visual) -> int:
        """Returns how many positions lie between a video's frames."""
        return 1

    @property
    def pieces_per_token(self) -> int:
        """Counts the vision encoder's patches behind one placeholder."""
        raise NotImplementedError


class SmolVlm(VlmArchitecture):
    vision_encoder = ("model.vision_model", "model.connector")
    language_model = "model.text_model"
    is_tiled = True

    def features(self, model: Any, visuals: Sequence[Visual]) -> list[torch.Tensor]:
        tiles = normalised(visuals, model.get_input_embeddings().weight)
        return [model.model.connector(model.model.vision_model(tiles).last_hidden_state).flatten(0, 1)]

    @property
    def pieces_per_token(self) -> int:
        return self.config.scale_factor**2


class Qwen(VlmArchitecture):
    vision_encoder = ("model.visual",)
    language_model = "model.language_model"
    has_mrope = True
    splits_video = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.placeholders["video"] = config.video_token_id

    def features(self, model: Any, visuals: Sequence[Visual]) -> list[torch.Tensor]:
        patches = normalised(visuals, model.get_input_embeddings().weight)
        # The grids stay on the host. Each block reads its images' lengths, and would wait for the device.
        vision_encoder = model.model.visual
        grids = torch.tensor([self.patch_grid(visual) for visual in visuals])
        tables = {
            name: to_device(table, patches.device)
            for name, table in self._tables(vision_encoder, grids).items()
        }
        output = vision_encoder(patches, grid_thw=grids, **tables)
        return [output.pooler_output, *getattr(output, "deepstack_features", ())]

    def _tables(self, vision_encoder: Any, grids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Precomputes the position tables that the vision encoder needs on the device, by argument name."""
        from transformers import vision_utils

        merge = vision_encoder.spatial_merge_size
        tables = {"position_ids": vision_utils.get_vision_position_ids(grids, merge)}
        if side := getattr(vision_encoder, "num_grid_per_side", None):  # of its learned positions
            indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
                grids,
                side,
                vision_encoder.interpolation_mode,
                vision_encoder.interpolation_align_corners,
                merge,
            )
            tables |= {"interp_indices": indices, "interp_weights": weights}
        return tables

    def patch_grid(self, visual: Visual) -> tuple[int, int, int]:
        (time, height, width), merge = visual.grid, self.config.vision_config.spatial_merge_size
        return time, height * merge, width * merge

    @property
    def pieces_per_token(self) -> int:
        return self.config.vision_config.spatial_merge_size**2


class Qwen25(Qwen):
    splits_video = False
    vllm_misplaces_video = True

    def time_step(self, visual: Visual) -> int:
        return self.config.vision_config.tokens_per_second * int(visual.seconds)


VLM_ARCHITECTURES: dict[str, type[VlmArchitecture]] = {
    "idefics3": SmolVlm,
    "qwen2_5_vl": Qwen25,
    "qwen3_vl": Qwen,
    "qwen3_vl_moe": Qwen,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
}


def vlm_architecture_of(config: Any) -> VlmArchitecture | None:
    return VLM_ARCHITECTURES[config.model_type](config) if config.model_type in VLM_ARCHITECTURES else None


def normalised(visuals: Sequence[Visual], like: torch.Tensor) -> torch.Tensor:
    """Returns all their patches end to end, as the processor would have given them."""

    def values(visual: Visual) -> torch.Tensor:
        pixels = to_device(visual.pixels, like.device)
        mean, deviation = 255 * to_device([visual.mean, visual.deviation], like.device)[:, :, None]
        return ((pixels.view(len(pixels), len(mean), -1) - mean) / deviation).view_as(pixels).to(like.dtype)

    return torch.cat([values(visual) for visual in visuals])
