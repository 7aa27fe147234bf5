"""A random model of Qwen3.5-0.8B's shape, and batches whose prompts each show an image."""

from dataclasses import dataclass

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, Qwen3_5Config

from benchmarks.workloads import DEVICE, SCRATCH, Workload
from paceline.protocol.visuals import Visual

_TEXT = {
    "num_hidden_layers": 24,  # Every fourth has full attention.
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
_ENCODER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_PATCH_BYTES, _PATCHES_PER_TOKEN = 3 * 2 * 16 * 16, 4


@dataclass(frozen=True)
class PictureWorkload(Workload):
    side: int  # of the image, in tokens of 32 x 32 pixels. `prompt_tokens` of text follow it.

    def prompt_ids(self, count):
        image = [CONFIG.vision_start_token_id, *[CONFIG.image_token_id] * self.side**2]
        return [[*image, CONFIG.vision_end_token_id, *text] for text in super().prompt_ids(count)]

    def group(self, number, prompt, completions):
        shape = (_PATCHES_PER_TOKEN * self.side**2, _PATCH_BYTES)
        pixels = np.random.default_rng(number).integers(0, 256, shape, np.uint8)
        group = super().group(number, prompt, completions)
        group.attach_visuals(
            [Visual("image", str(number), pixels, (0.5,) * 3, (0.5,) * 3, (1, self.side, self.side))]
        )
        return group


WORKLOADS = [
    PictureWorkload("picture", 16, 64, 400, 1024, side=16),
    PictureWorkload("page", 16, 64, 200, 512, side=32),
]
if DEVICE == "cpu":  # A miniature, which shows only that both sides compute the same.
    _TEXT |= {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 516}
    _TEXT |= {"num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    _ENCODER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    WORKLOADS = [PictureWorkload("miniature", 2, 8, 20, 32, side=2)]
# The last four ids, which a workload's random text never reaches.
_MARKS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
CONFIG = Qwen3_5Config(
    text_config=_TEXT,
    vision_config=_ENCODER | {"out_hidden_size": _TEXT["hidden_size"]},
    tie_word_embeddings=True,
    **{name: _TEXT["vocab_size"] - place for place, name in enumerate(_MARKS, 1)},
)


def prepared():
    """The model's folder."""
    folder = SCRATCH / f"vision-{DEVICE}"
    if not (folder / "model.safetensors").exists():
        torch.manual_seed(0)
        with torch.device(DEVICE):
            AutoModelForImageTextToText.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
