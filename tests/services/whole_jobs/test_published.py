"""Checkpoints in their published forms go through whole jobs."""

import json

import pytest
from transformers import AutoConfig

from paceline.workers.hf.modeling import auto_model
from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.tiny_published import MULTIMODAL, QUANTIZED, save_published

pytestmark = pytest.mark.usefixtures("warm_cluster")


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(form, marks=[pytest.mark.full] * (form != "fp8-multimodal"))
        for form in (*QUANTIZED, *MULTIMODAL)
    ],
)
@pytest.mark.parametrize("algorithm", [pytest.param("sft", marks=pytest.mark.full), "grpo"])
def test_a_job_takes_a_step_and_its_export_loads_as_the_same_class(tmp_path, form, algorithm):
    base, export = save_published(tmp_path / "base", form), tmp_path / "run/model"
    if algorithm == "sft":
        run_job(offline_job(tmp_path, base, {"name": "sft"}, steps=1))
    else:
        run_job(tiny_job(tmp_path, base, steps=1))
        assert records(tmp_path / "run", "metrics")[0]["logprob_gap"] < 1e-4
    assert "quantization_config" not in json.loads((export / "config.json").read_text())
    config = AutoConfig.from_pretrained(base)
    model, problems = auto_model(config).from_pretrained(export, output_loading_info=True)
    assert [type(model).__name__] == config.architectures
    assert not any(problems.values())
    assert (export / "preprocessor_config.json").exists() == (base / "preprocessor_config.json").exists()
