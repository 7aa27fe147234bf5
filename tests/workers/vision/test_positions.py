import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from paceline.protocol.visuals import Visual
from paceline.workers.hf.modeling import skeleton
from paceline.workers.hf.vision.architectures import normalised
from paceline.workers.hf.vision.positions import sample_positions
from tests.tiny_vision import VLMS
from tests.workers.vision.prompts import mixed_prompts, processor_of, visual_prompt

SIDES = st.sampled_from([32, 64, 96, 160])
PARTS = st.text("ab ", min_size=1, max_size=5) | st.tuples(SIDES, SIDES)
PARTS |= st.tuples(st.sampled_from([2, 4, 6]), SIDES, SIDES)


def blank(kind, *grid):
    return Visual(kind, "", np.zeros(0), (), (), grid)


def test_an_image_takes_its_grid_and_the_text_goes_on_past_its_longer_side(tiny):
    architecture = processor_of(tiny("qwen3_5")).architecture
    found = sample_positions(
        architecture, [5, 6, *[architecture.placeholders["image"]] * 4, 7, 8], [blank("image", 1, 2, 2)]
    )
    assert found.positions.tolist() == [
        [0, 1, 2, 2, 2, 2, 4, 5],
        [0, 1, 2, 2, 3, 3, 4, 5],
        [0, 1, 2, 3, 2, 3, 4, 5],
    ]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "qwen2_5_vl"])
@settings(max_examples=20)
@given(parts=st.lists(PARTS, min_size=1, max_size=5))
def test_ids_and_positions_equal_transformers_own(tiny, name, parts):
    ours = visual_prompt(tiny(name), *parts)
    expected, _ = skeleton(AutoConfig.from_pretrained(tiny(name))).model.get_rope_index(**ours.theirs)
    assert ours.ids == ours.theirs["input_ids"][0].tolist()
    assert sample_positions(
        processor_of(tiny(name)).architecture, ours.ids, ours.visuals
    ).positions.tolist() == (expected[:, 0].tolist())


@pytest.mark.parametrize("name", VLMS)
def test_pixels_travel_as_bytes_and_arrive_as_the_processor_has_them(tiny, name):
    for ours in mixed_prompts(tiny(name)):
        assert ours.ids == ours.theirs["input_ids"][0].tolist()
        for kind, key in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if visuals := [visual for visual in ours.visuals if visual.kind == kind]:
                torch.testing.assert_close(normalised(visuals, torch.empty(0)), ours.theirs[key].squeeze(0))
                assert visuals[0].pixels.dtype == np.uint8


def test_images_of_64_by_64_and_64_by_128_take_4_and_8_placeholders(tiny):
    image = processor_of(tiny("qwen3_5")).architecture.placeholders["image"]
    assert [visual_prompt(tiny("qwen3_5"), size).ids.count(image) for size in ((64, 64), (64, 128))] == [4, 8]


@pytest.mark.parametrize(
    ("count", "visuals", "message"),
    [
        (3, [blank("image", 1, 2, 2)], "3 placeholders for the 4 features of one image"),
        (5, [blank("image", 1, 2, 2)], "1 more placeholders than"),
        (4, [blank("video", 1, 2, 2)], "0 placeholders for the 4 features of one video"),
        (0, [blank("image", 1, 2, 2)], "no placeholders for the 4 features"),
    ],
)
def test_counts_that_differ_are_an_error(tiny, count, visuals, message):
    architecture = processor_of(tiny("qwen3_5")).architecture
    with pytest.raises(ValueError, match=message):
        sample_positions(architecture, [5, *[architecture.placeholders["image"]] * count, 6], visuals)
