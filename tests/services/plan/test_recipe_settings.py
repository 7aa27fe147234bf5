"""A model's revision and overrides, the order of rows, a system prompt and vLLM's arguments."""

import json
import shutil

import huggingface_hub
import pytest
from transformers import AutoConfig

from paceline import BadInput, plan_job
from paceline.protocol.messages import ModelSource
from paceline.services.run.manifest import Position, manifest_at
from paceline.services.run.pins import model_commit
from paceline.workers.hf.config import config_json, read_config

YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
FILES = [
    {"rope_theta": 500.0, "rope_scaling": None},
    {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
]


@pytest.fixture
def keys(tiny, tmp_path):
    return {
        "model": tiny(),
        "data": {"train": [{"prompt": f"row {number}"} for number in range(5)]},
        "reward": "length",
        "rollout": {"max_new_tokens": 4},
        "output": tmp_path / "run",
    }


@pytest.mark.parametrize("stored", FILES)
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": {"type": "yarn", **YARN}}, {"rope_type": "yarn", "rope_theta": 500.0, **YARN}),
        (
            {"rope_parameters": {"rope_type": "yarn", **YARN}},
            {"rope_type": "yarn", "rope_theta": 500.0, **YARN},
        ),
        ({"rope_scaling": None, "rope_theta": 9.0}, {"rope_type": "default", "rope_theta": 9.0}),
    ],
)
def test_either_spelling_of_rope_overrides_either(tmp_path, stored, overrides, rope):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **stored}))
    source = ModelSource(name=str(tmp_path), overrides=overrides)
    assert read_config(source, tmp_path).rope_parameters == rope
    assert json.loads(config_json(source, tmp_path)).keys() == {"model_type", *stored}


def test_overrides_reach_a_nested_config_and_the_fingerprint(keys, tiny):
    plain = plan_job(keys, model=tiny("qwen3_vl"))
    longer = plan_job(
        keys, model=tiny("qwen3_vl"), model_overrides={"text_config": {"max_position_embeddings": 9000}}
    )
    assert longer.model.shape.context == 9000
    assert longer.model.shape.shapes == plain.model.shape.shapes
    assert longer.model.fingerprint != plain.model.fingerprint


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"model_overrides": {"max_positions_embedding": 9}}, "did you mean 'max_position_embeddings'"),
        ({"model_overrides": {"model_type": "qwen3"}}, "cannot change 'model_type'"),
        ({"model_overrides": {"hidden_size": "wide"}}, "under model_overrides"),
        ({"model_overrides": {"intermediate_size": 32}}, "mlp"),
        ({"model_overrides": {"rope_scaling": {"factor": 4}}}, "without a 'rope_type'"),
        ({"model_overrides": {"rope_scaling": {"type": "yarn", "beta_fst": 1, **YARN}}}, "'beta_fast'"),
        (
            {"model_overrides": {"rope_scaling": {"type": "yarn", **YARN}, "max_position_embeddings": 4096}},
            "YaRN reaches 2,048 positions",
        ),
        ({"model_revision": "v2"}, "is a folder"),
        ({"data": {"system": "Be brief.", "chat": False}}, "data.system has no effect"),
        ({"rollout": {"vllm": {"kv_cache_dtype": "fp8"}}}, "another distribution"),
        ({"rollout": {"vllm": {"gpu_memory_utilization": 0.8}}}, "see 'rollout.cache_gib'"),
        ({"rollout": {"vllm": {"worker_cls": "mine"}}}, "is not passed on"),
        ({"rollout": {"vllm": {"block_size": 16}, "engine": "transformers"}}, "need vLLM"),
        ({"algorithm": {"reference_every": 2}}, "no effect while algorithm.kl_coef is 0"),
        ({"algorithm": {"reference_every": 2, "kl_coef": 1}, "rollout": {"max_staleness": 1}}, "run ahead"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, wrong, message):
    with pytest.raises(BadInput, match=message):
        plan_job(keys, **wrong)


def test_a_revision_is_resolved_once_and_kept_while_the_job_names_it(keys, tiny, tmp_path, monkeypatch):
    home = tmp_path / "models--owner--model"
    (home / "refs").mkdir(parents=True)
    for branch, variant, commit in (("main", "llama", "a" * 40), ("v2", "qwen3", "b" * 40)):
        shutil.copytree(tiny(variant), home / "snapshots" / commit)
        (home / "refs" / branch).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    plan = plan_job(keys, model="owner/model", model_revision="v2")
    assert (plan.model.source.revision, AutoConfig.from_pretrained(plan.model.folder).model_type) == (
        "b" * 40,
        "qwen3",
    )
    saved = manifest_at(Position(), plan)
    assert model_commit(saved, plan.job) == "b" * 40
    assert model_commit(saved, plan.job.model_copy(update={"model_revision": None})) is None


def test_unshuffled_sources_keep_their_order_in_a_mixture(keys):
    first, second = ([{"prompt": f"{name} {number}"} for number in range(3)] for name in "ab")
    plan = plan_job(keys, data={"train": [{"path": first, "weight": 2}, second], "shuffle": False})
    rows = [draw.row for draw in plan.train.draws(7, 0, 9, 1)]
    assert [row for row in rows if row < 3] == [0, 1, 2] * 2
    assert [row for row in rows if row >= 3] == [3, 4, 5]


@pytest.mark.parametrize("algorithm", ["grpo", "sft"])
def test_a_system_prompt_opens_the_rows_that_have_none(keys, algorithm):
    own = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "c"}]
    rows = [{"prompt": "a"}, {"prompt": own[1:]}, {"prompt": own}, {"prompt": "d", "system": "Mine."}]
    data = {"train": [row | {"completion": "x"} for row in rows], "system": "Be {brief}."}
    if algorithm == "sft":
        keys = {key: keys[key] for key in ("model", "output")}
    plan = plan_job(keys, data=data, algorithm=algorithm)
    texts = [plan.model.tokenizer.decode(prompt.ids) for prompt in plan.train.prompts]
    assert [("Be {brief}." in text, "Mine." in text) for text in texts] == [(True, False)] * 2 + [
        (False, True)
    ] * 2
