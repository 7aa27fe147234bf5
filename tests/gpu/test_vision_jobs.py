"""Jobs with pictures on one GPU, in bfloat16, with CUDA vLLM."""

import copy
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.engine.vision_workloads import CONFIG
from paceline.protocol.config.job_file import load_job
from tests.gpu.jobs import held_out, run_on_gpu
from tests.services.jobs import records
from tests.services.pictures import data_uri
from tests.tiny_vision import make_processor, picture, qwen_marks

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def assert_vllm_follows_the_trainer(folder, model, sizes, **settings):
    def row(number):
        """With none, one or two images."""
        images = [data_uri(picture((number, n), *sizes[n])) for n in range(number % 3)]
        return json.dumps({"prompt": f"row {number}:", "images": images}) + "\n"

    (folder / "pictures.jsonl").write_text("".join(map(row, range(12))))
    data = {"train": "pictures.jsonl", "eval": []}
    timeouts = {"call": 600}  # flash-linear-attention compiles for minutes.
    # Rows come again after the tower has changed, when features left in vLLM's cache would be stale.
    metrics = run_on_gpu(folder, model, data=data, prompts_per_step=6, timeouts=timeouts, **settings)
    print({key: [step[key] for step in metrics] for key in ("logprob_gap", "kl")})
    assert max(step["logprob_gap"] for step in metrics) < 0.05 < metrics[-1]["kl"]


def test_qwen3_5_samples_from_images_as_its_trainer_scores_them(tmp_path, tiny):
    assert_vllm_follows_the_trainer(tmp_path, tiny("qwen3_5"), [(64, 96), (96, 96)])


def save_in_the_benchmarks_shape(folder):
    """Qwen3.5-0.8B's, with the character tokenizer."""
    processor, config = make_processor("qwen3_5"), copy.deepcopy(CONFIG)
    config.update(qwen_marks(processor))
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def test_a_qwen3_5_of_real_size_does_so_too(tmp_path):
    (tmp_path / "parity.py").write_text("def parity(completion_ids):\n    return sum(completion_ids) % 2\n")
    model = save_in_the_benchmarks_shape(tmp_path / "model")
    settings = {"reward": "parity.py:parity", "rollout": {"max_new_tokens": 128}, "optimizer": {"lr": 3e-4}}
    assert_vllm_follows_the_trainer(tmp_path, model, [(512, 512), (384, 640)], **settings)


def circles_counted(model, drawn):
    """Greedy accuracy on the held-out pictures, by transformers alone."""
    processor = AutoProcessor.from_pretrained(model, size={"longest_edge": 512})
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.bfloat16).cuda()
    rows = records(drawn, "test")

    def turn(row):
        image = {"type": "image", "path": str(drawn / row["images"][0])}
        text = {"type": "text", "text": row["prompt"].removeprefix("<image>")}
        return [{"role": "user", "content": [image, text]}]

    inputs = processor.apply_chat_template(
        list(map(turn, rows)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to("cuda", torch.bfloat16)
    ids = network.generate(**inputs, max_new_tokens=4, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    replies = processor.batch_decode(ids, skip_special_tokens=True)
    right = [reply.strip(" .") == str(row["answer"]) for reply, row in zip(replies, rows, strict=True)]
    return sum(right) / len(right)


def test_smolvlm_learns_to_count_circles(tmp_path):
    example = shutil.copytree(Path(__file__).parents[2] / "examples/shapes", tmp_path / "shapes")
    runpy.run_path(example / "draw.py", run_name="__main__")
    job = load_job(example / "job.yaml", [f"output={tmp_path / 'run'}"])
    before, after = (each["reward_mean"] for each in held_out(job))
    gaps = [step["logprob_gap"] for step in records(tmp_path / "run", "metrics")]
    print(
        f"held out: {before:.3f}, {after:.3f}; gap: mean {sum(gaps) / len(gaps):.4f}, worst {max(gaps):.4f}"
    )
    models = job.model, tmp_path / "run/model"
    base, trained = (circles_counted(model, example / "drawn") for model in models)
    print(f"by transformers: {base:.3f}, {trained:.3f}")
    assert after - before >= 0.15 <= trained - base
    assert sum(gaps) / len(gaps) < 0.05
