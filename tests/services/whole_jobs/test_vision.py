"""Images through the real controller. All prompts have the same text, so only the picture tells."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.services.pictures import data_uri, shade

pytestmark = pytest.mark.usefixtures("warm_cluster")
DATA = {"train": "train-shades.jsonl", "eval": "test-shades.jsonl"}
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}]


@pytest.fixture(autouse=True)
def shades(tmp_path):
    draw = random.Random(0)

    def row(number):
        right, wrong = ("L", "D") if number % 2 else ("D", "L")
        image = shade(draw.randrange(80) + 176 * (number % 2), draw.choice([(32, 32), (64, 32)]))
        shown = {"prompt": QUESTION, "images": [data_uri(image)]}
        shown["completion"] = right if draw.random() < 0.25 else right.lower()  # GRPO wants the capital.
        return json.dumps(shown | {"answer": right, "chosen": right, "rejected": wrong}) + "\n"

    for split, count in (("train", 64), ("test", 16)):
        (tmp_path / f"{split}-shades.jsonl").write_text("".join(map(row, range(count))))


def answers(folder):
    """By transformers alone."""
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    text = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    images = [[shade(level, (32, 32))] for level in (3, 250)]
    inputs = processor(text=[text] * 2, images=images, add_special_tokens=False, return_tensors="pt")
    return processor.batch_decode(model(**inputs).logits[:, -1:].argmax(2))


def changed_in_the_tower(base, trained):
    before, after = (load_file(folder / "model.safetensors") for folder in (base, trained))
    return {not torch.equal(after[name], before[name]) for name in before if "visual" in name}


def test_sft_learns_from_pictures_and_grpo_goes_on_from_its_export(tiny, tmp_path):
    base, tuned = tiny("qwen3_5"), tmp_path / "run/model"
    run_job(offline_job(tmp_path, base, "sft", data=DATA, steps=20, optimizer={"lr": 1e-3}))
    assert answers(base) != answers(tuned) == ["d", "l"]
    assert changed_in_the_tower(base, tuned) == {True}

    settings = {"algorithm": {"kl_coef": 0.01}, "vision": {"train_tower": False}, "optimizer": {"lr": 3e-4}}
    settings |= {"steps": 12, "prompts_per_step": 8, "rollout": {"max_new_tokens": 2}}
    run_job(tiny_job(tmp_path, tuned, data=DATA, reward="exact", output="grpo", **settings))
    steps = records(tmp_path / "grpo", "metrics")
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert steps[0]["kl"] < 1e-8 < steps[-1]["kl"]
    before, after = (record["reward_mean"] for record in records(tmp_path / "grpo", "evals"))
    assert before < 0.6 < 0.9 < after
    assert changed_in_the_tower(tuned, tmp_path / "grpo/model") == {False}


def test_a_random_model_samples_no_placeholder(tiny, tmp_path):
    """Two of its 104 tokens are placeholders, and it draws about 1,000."""
    settings = {"steps": 1, "prompts_per_step": 16, "rollout": {"max_new_tokens": 20}}
    run_job(tiny_job(tmp_path, tiny("qwen3_vl"), data=DATA | {"eval": []}, **settings))
    (step,) = records(tmp_path / "run", "metrics")
    assert step["logprob_gap"] < 1e-4


@pytest.mark.vllm
@pytest.mark.vllm_cpu
@pytest.mark.full
def test_vllm_takes_a_video_beyond_its_processors_own_limit(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 16_384
    (model / "config.json").write_text(json.dumps(config))
    shade(40, (768, 768)).save(tmp_path / "frame.png")
    (tmp_path / "video.jsonl").write_text(json.dumps({"prompt": "?", "video": ["frame.png"] * 32}))
    settings = {"steps": 1, "prompts_per_step": 1, "rollout": {"engine": "vllm"}}
    data, vision = {"train": "video.jsonl", "eval": []}, {"max_pixels": 768 * 768}  # 9,216 placeholders
    run_job(tiny_job(tmp_path, model, data=data, vision=vision, **settings))
    (step,) = records(tmp_path / "run", "metrics")
    assert step["logprob_gap"] < 1e-4


def test_dpo_under_lora_ranks_held_out_pictures(tiny, tmp_path):
    run_job(offline_job(tmp_path, tiny("idefics3"), "dpo", data=DATA, lora={"rank": 4}, steps=12))
    before, after = (record["metrics"]["accuracy"] for record in records(tmp_path / "run", "evals"))
    assert before < 0.9 < after
    assert (tmp_path / "run/model/processor_config.json").exists()
