"""examples/recipes/, on rows in the form of their datasets."""

import datasets
import pytest
from transformers import Qwen2Config
from typer.testing import CliRunner

from paceline import Observer, load_job, run_job
from paceline.services.cli.main import app
from tests.manual import ROOT
from tests.services.jobs import records
from tests.tiny import make_tokenizer

RECIPES = ROOT / "examples" / "recipes"
QWEN = {"vocab_size": 152064, "max_position_embeddings": 32768}
SIZES = {
    "verl_dapo": (5120, 27648, 64, 40, 8),
    "open_r1_grpo": (1536, 8960, 28, 12, 2),
}
GPUS = {"verl_dapo": 128, "open_r1_grpo": 8}
TINY = [
    "device=cpu",
    "model_revision=null",
    "trainer=null",
    "rollout.replicas=1",
    "data.epochs=null",
    "steps=1",
]
TINY += ["data.max_prompt_tokens=400", "rollout.max_new_tokens=8"]
SHRUNK = {
    "verl_dapo": [
        *("prompts_per_step=2", "algorithm.minibatches=2", "algorithm.overlong_tokens=4"),
        *("optimizer.warmup_steps=1", "rollout.tensor=1", "rollout.vllm=null"),
    ],
    "open_r1_grpo": ["prompts_per_step=2", "reference=null"],
}


def data_of(recipe, folder):
    def row(number):
        problem, answer = f"What is {number} - {number - 1}?", "1"
        turns = [{"role": "user", "content": problem}]
        if recipe == "verl_dapo":
            return {"data_source": "math_dapo", "prompt": turns, "reward_model": {"ground_truth": answer}}
        solution = rf"It is $\boxed{{{answer}}}$."
        messages = [*turns, {"role": "assistant", "content": solution}]
        return {"problem": problem, "solution": solution, "messages": messages}

    for split, numbers in (("train", range(1, 65)), ("eval", range(100, 103))):
        datasets.Dataset.from_list(list(map(row, numbers))).to_parquet(folder / f"{split}.parquet")
    return [f"data.{split}={folder}/{split}.parquet" for split in ("train", "eval")] + [
        f"output={folder}/run"
    ]


@pytest.mark.parametrize("recipe", SIZES)
def test_a_recipe_passes_check_at_its_own_size(recipe, tmp_path):
    keys = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    Qwen2Config(**QWEN, **dict(zip(keys, SIZES[recipe], strict=True))).save_pretrained(tmp_path / "model")
    make_tokenizer().save_pretrained(tmp_path / "model")
    overrides = [
        *data_of(recipe, tmp_path),
        f"model={tmp_path}/model",
        "model_revision=null",
        "data.epochs=100",
    ]
    result = CliRunner().invoke(
        app, ["check", str(RECIPES / f"{recipe}.yaml"), *overrides, f"--gpus={GPUS[recipe]}"]
    )
    assert result.exit_code == 0, (result.output, result.exception)


@pytest.mark.parametrize("recipe", SIZES)
def test_a_recipe_takes_a_step_on_a_tiny_model(recipe, tiny, tmp_path, warm_cluster):
    overrides = [*data_of(recipe, tmp_path), f"model={tiny()}", *TINY, *SHRUNK[recipe]]
    assert run_job(load_job(RECIPES / f"{recipe}.yaml", overrides), Observer()).state == "succeeded"
    (step,), sample = records(tmp_path / "run", "metrics"), records(tmp_path / "run", "samples")[0]
    if recipe == "verl_dapo":
        assert step["updates"] == 2
        assert step["grad_norm"] > 0
    else:
        assert step["updates"] == 1
        assert [turn["role"] for turn in sample["prompt"]] == ["system", "user"]
        assert {"accuracy_reward", "format"} <= sample["rewards"].keys()
