"""Packed rows with images and video are held against each sample run alone through transformers."""

import pickle
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionBlock

from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.engines import ParallelSpec
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.hf.modeling import auto_model
from paceline.workers.hf.vision.architectures import Qwen, SmolVlm, vlm_architecture_of
from tests.tiny_vision import ENCODER, VLMS, picture
from tests.workers import reference
from tests.workers.batches import batch_of, engine_setup, gradients
from tests.workers.vision.prompts import batch_of_prompts, logprobs_alone, mixed_prompts, visual_prompt

pytestmark = pytest.mark.usefixtures("one_rank")


def backward(folder, batch, settings, parallel):
    engine = Engine(engine_setup(folder, parallel=parallel, **settings), trainable=True)
    return engine.backward(batch, PolicyGradientLoss(GrpoSpec(), 0)).scores.logprob, gradients(engine)


def assert_as_alone(results, folder, group_visuals, batch, tolerance=1e-4):
    model = reference.load(folder)
    expected = logprobs_alone(model, group_visuals, batch)
    (-expected * batch.tokens.advantage).mean().backward()
    for logprobs, found in results:
        assert_close(logprobs, expected.detach(), atol=tolerance, rtol=0)
        wanted = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        # No softmax feels the bias of its keys, and an unused vision encoder gets zeros.
        wanted = {
            name: grad for name, grad in wanted.items() if not name.endswith("k_proj.bias") or "lang" in name
        }
        assert all(found[name].abs().max() < tolerance / 100 for name in found.keys() - wanted.keys())
        reference.assert_same_tensors({name: found[name] for name in wanted}, wanted, 3 * tolerance)


@pytest.mark.gpu
def test_flash_linear_attention_and_the_triton_kernels_give_the_same(tiny):
    """Its products round float32 to TF32."""
    folder, group_visuals = tiny("qwen3_5"), mixed_prompts(tiny("qwen3_5"))
    batch, settings = batch_of_prompts(group_visuals), {"token_budget": 1024, "kernels": "triton"}
    with patch("paceline.workers.engine.models.delta_net._plain_rule", side_effect=AssertionError):
        result = backward(folder, batch, settings, ParallelSpec())
    assert_as_alone([result], folder, group_visuals, batch, tolerance=1e-2)


@pytest.mark.parametrize("architecture", VLMS)
def test_logprobs_and_gradients_equal_each_sample_alone(tiny, two_ranks, architecture):
    folder, group_visuals = tiny(architecture), mixed_prompts(tiny(architecture))
    batch = batch_of_prompts(group_visuals)
    tight = {"token_budget": batch.longest, "checkpointing": "full"}
    results = [
        backward(folder, batch, {"token_budget": 1024}, ParallelSpec()),
        backward(folder, batch, {"token_budget": 1024, "share_prompts": False}, ParallelSpec()),
        *two_ranks.run(backward, folder, batch, tight, ParallelSpec(fsdp=2)),
    ]
    assert_as_alone(results, folder, group_visuals, batch)


@pytest.mark.parametrize(
    "sides",
    [([(64, 64)], ["text"]), (["longer text"], [(32, 32)]), (["a"], ["b"]), ([(64, 64)], [(2, 32, 32)])],
    ids=["first", "second", "neither", "image and video"],
)
def test_sharded_ranks_stay_in_step_whatever_images_each_has(tiny, two_ranks, sides):
    folder = tiny("qwen3_5")
    group_visuals = [visual_prompt(folder, *parts) for parts in sides]
    batch = batch_of_prompts(group_visuals)
    assert_as_alone(
        two_ranks.run(backward, folder, batch, {}, ParallelSpec(fsdp=2)), folder, group_visuals, batch
    )


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_5_text"])
def test_attention_state_and_convolution_restart_in_packed_lengths_5_2_and_7(tiny, architecture):
    batch = batch_of(
        ([11, 12], [[13, 14, 15, 16]]), ([21], [[22, 23]]), ([31, 32, 33], [[34, 35, 36, 37, 38]])
    )
    engine = Engine(engine_setup(tiny(architecture)), trainable=False)
    assert engine.why_unpacked is None
    assert_close(
        engine.score(batch).logprob,
        reference.scores(reference.load(tiny(architecture)), batch)[0],
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("share_prompts", [True, False])
def test_a_groups_image_is_encoded_once(tiny, share_prompts):
    batch = batch_of_prompts([visual_prompt(tiny("qwen3_5"), (64, 64))], size=4)
    with patch.object(Qwen, "features", autospec=True, side_effect=Qwen.features) as features:
        backward(tiny("qwen3_5"), batch, {"share_prompts": share_prompts}, ParallelSpec())
    assert [len(call.args[2]) for call in features.call_args_list] == [1]


def test_a_cpu_encodes_equal_tiles_once_and_in_chunks(tiny, monkeypatch):
    def white_but_for_a_corner(seed, height, width):
        image = Image.new("RGB", (width, height), "white")
        image.paste(picture(seed, 8, 8))
        return image

    monkeypatch.setattr("tests.workers.vision.prompts.picture", white_but_for_a_corner)
    monkeypatch.setattr("paceline.workers.hf.vision.inputs.CPU_CHUNK_TOKENS", 8)
    folder = tiny("idefics3")
    group_visuals = [visual_prompt(folder, (128, 128), seed=seed) for seed in (0, 1)]
    batch = batch_of_prompts(group_visuals)
    with patch.object(SmolVlm, "features", autospec=True, side_effect=SmolVlm.features) as features:
        result = backward(folder, batch, {"token_budget": 1024}, ParallelSpec())
    assert [visual.grid for each in group_visuals for visual in each.visuals] == [(5, 2, 2)] * 2
    # Each image has its own corner and its own overview, and they share the white tile.
    forward, again = [2, 2, 1], [1, 2, 2]
    assert [len(call.args[2]) for call in features.call_args_list] == forward + again
    assert_as_alone([result], folder, group_visuals, batch)


@pytest.mark.parametrize(("image_side", "passes"), [(32, 1), (512, 2)])
def test_the_vision_encoder_is_computed_again_only_where_images_fill_the_row(tiny, image_side, passes):
    folder, block = tiny("qwen3_5"), Qwen3_5VisionBlock
    group_visuals = [visual_prompt(folder, (image_side, image_side))]
    batch = batch_of_prompts(group_visuals)
    with patch.object(block, "forward", autospec=True, side_effect=block.forward) as forward:
        result = backward(folder, batch, {"token_budget": 1024}, ParallelSpec())
    assert forward.call_count == passes * ENCODER["depth"]
    assert_as_alone([result], folder, group_visuals, batch)


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_vl", "qwen2_5_vl"])
def test_the_vision_encoder_reads_nothing_back_from_its_device(tiny, architecture):
    """It runs on the meta device, where any such read raises."""
    config, shown = (
        AutoConfig.from_pretrained(tiny(architecture)),
        visual_prompt(tiny(architecture), (64, 96), (4, 32, 32)),
    )
    model = auto_model(config).from_config(config).to("meta")
    first, *_ = vlm_architecture_of(config).features(model, shown.visuals)
    assert len(first) == sum(visual.tokens for visual in shown.visuals)


def test_pictures_stay_with_their_groups_whatever_is_done_to_a_batch(tiny):
    batch = batch_of_prompts(mixed_prompts(tiny("qwen3_5")))
    keys = [[visual.key for visual in visuals] for visuals in batch.visuals_by_group()]
    for other in (
        batch.as_sampled(),
        batch.with_score_token(),
        batch.with_clamped_ids(50),
        pickle.loads(pickle.dumps(batch)),
    ):
        assert [[visual.key for visual in visuals] for visuals in other.visuals_by_group()] == keys
    assert list(map(len, keys)) == [0, 1, 2, 1, 2]


def test_a_frozen_vision_encoder_has_no_gradients_and_banned_ids_no_probability(tiny):
    folder, banned = tiny("qwen3_5"), [101, 102]
    group_visuals = mixed_prompts(folder)
    batch, settings = (
        batch_of_prompts(group_visuals),
        {"trains_vision_encoder": False, "banned_ids": banned, "temperature": 0.7},
    )
    logprobs, found = backward(folder, batch, settings, ParallelSpec())
    with torch.no_grad():
        expected = logprobs_alone(reference.load(folder), group_visuals, batch, banned, 0.7)
    assert_close(logprobs, expected, atol=1e-4, rtol=0)
    assert found
    assert not [name for name in found if "visual" in name]
