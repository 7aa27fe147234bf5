import shutil
from itertools import combinations
from statistics import fmean

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.cli.eval import breakdown, pass_at
from paceline.services.controller.evaluation.standalone import EvalRollout, plan_evaluation
from paceline.services.run.export.contents import _model_card
from tests.services.jobs import tiny_job
from tests.services.records import sample


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_sample(right):
    outcomes = [True] * right + [False] * (6 - right)
    for k in range(1, 7):
        assert pass_at(k, 6, right) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


def test_rows_are_broken_down_by_a_nested_column_and_unscored_samples_count_as_wrong():
    rewards = [(10, [1, 0.5]), (9, [None, 0]), (10, [1, 1])]
    results = [
        EvalRollout(
            Row(prompt="?", columns={"info": {"level": level}}),
            [sample(reward=r and r - 0.1, rewards={"exact": r}) for r in own],
        )
        for level, own in rewards
    ]
    slices = breakdown(results, "info.level", "exact", 1.0)
    assert [(name, each["accuracy"], each["pass@2"], each["unscored"]) for name, each in slices] == [
        ("9", 0, 0, 1),
        ("10", 0.75, 1, 0),
        (None, 0.5, 2 / 3, 1),
    ]
    assert [each["reward_mean"] for _, each in slices] == pytest.approx([0, 3.1 / 4, 3.1 / 6])


@pytest.mark.parametrize("name", ["model", "model-step-000002"])
def test_an_export_does_not_get_the_starting_adapter_a_second_time(tiny, tmp_path, name):
    base, lora = AutoModelForCausalLM.from_pretrained(tiny()), {"adapter": str(tmp_path / "adapter")}
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(lora["adapter"])
    job = tiny_job(tmp_path, tiny(), lora=lora)
    export = shutil.copytree(tiny(), f"{job.output}/{name}")
    assert plan_evaluation(job.model_copy(update={"model": export}), 1, None).lora is None
    plan = plan_evaluation(job, 1, None)
    assert plan.lora.adapter
    assert "set lora=null" in plan.warnings[-1]
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    (copy / "README.md").write_text(_model_card(plan, "float32", [], []))
    with pytest.raises(BadInput, match=r"holds lora\.adapter already; set lora=null"):
        plan_evaluation(job.model_copy(update={"model": str(copy)}), 1, None)
    base = AutoModelForCausalLM.from_pretrained(copy)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(lora["adapter"])
    assert plan_evaluation(job.model_copy(update={"model": str(copy)}), 1, None).lora.adapter
