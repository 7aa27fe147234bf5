"""transformers scores a text with an exported reward model at the token that the job trained."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from paceline.services.plan.plan import make_plan
from paceline.services.run.export.contents import Trained, write_model_settings
from paceline.services.run.folder import RunFolder
from tests.services.jobs import offline_job, tiny_job
from tests.tiny import EOS
from tests.tiny_published import save_published


def exported(folder, model):
    plan, export = make_plan(offline_job(folder, model, "reward_model")), folder / "export"
    write_model_settings(Trained.of(plan), "float32", RunFolder.of(plan.job), export)
    score = torch.randn(1, plan.model.shape.hidden, generator=torch.Generator().manual_seed(0))
    save_file(load_file(model / "model.safetensors") | {"score.weight": score}, export / "model.safetensors")
    return export, plan.warnings


def test_a_multimodal_model_that_pads_with_eos_is_scored_at_eos(tmp_path, tiny):
    file = save_published(tmp_path / "base", "gemma3") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"]["pad_token_id"] = EOS
    file.write_text(json.dumps(config))
    export, warnings = exported(tmp_path, file.parent)
    assert not any("classifier" in warning for warning in warnings)
    model, ids = AutoModelForSequenceClassification.from_pretrained(export), torch.tensor([[5, 6, 7, EOS]])
    assert_close(model(ids).logits, model.score(model.model(ids).last_hidden_state[:, -1]))

    config = json.loads((export / "config.json").read_text())
    del config["pad_token_id"]  # Other tools' classifiers have it in the text config alone.
    (export / "config.json").write_text(json.dumps(config))
    judge = make_plan(tiny_job(tmp_path, tiny(), reward=str(export))).others["reward_model"]
    assert judge.pretrained.pad_id == model.config.text_config.pad_token_id

    config["pad_token_id"], config["text_config"]["pad_token_id"] = judge.pretrained.pad_id, EOS  # format 1
    (export / "config.json").write_text(json.dumps(config))
    assert (
        make_plan(tiny_job(tmp_path, tiny(), reward=str(export))).others["reward_model"].pretrained.pad_id
        != EOS
    )


def test_an_export_that_transformers_cannot_load_is_announced_and_still_a_reward(tmp_path, tiny):
    export, warnings = exported(tmp_path, save_published(tmp_path / "base", "mistral3"))
    assert any("no sequence classifier for a 'mistral3' model" in warning for warning in warnings)
    assert make_plan(tiny_job(tmp_path, tiny(), reward=str(export))).others["reward_model"]
