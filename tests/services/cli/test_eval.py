import shutil
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput
from paceline.services.controller.evaluation.figures import Slice, figures_of, pass_at
from paceline.services.controller.evaluation.standalone import plan_evaluation
from paceline.services.plan.plan import make_plan
from paceline.services.run.export.contents import Trained, _model_card
from tests.services.jobs import tiny_job
from tests.services.records import sample


@pytest.mark.parametrize("right", range(7))
def test_pass_at_k_is_the_share_of_all_draws_that_hold_a_right_sample(right):
    outcomes = [True] * right + [False] * (6 - right)
    for k in range(1, 7):
        assert pass_at(k, 6, right) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


def test_figures_are_by_prompt_and_slice_and_unscored_samples_count_as_wrong():
    def group(*rewards):
        return [sample(reward=r and r - 0.1, rewards={"exact": r}) for r in rewards]

    job = JobSpec(model="m", data={"train": "a", "eval": "b"}, reward="exact", eval={"samples": 2})
    slices = {"9": Slice(1, [group(None, 0)], [0]), "10": Slice(2, [group(1, 0.5), group(1, 1)], [1, 2])}
    whole, parts = figures_of(slices, job)
    figures = [*parts.values(), whole]
    assert [(each.pass_at, each.unscored) for each in figures] == [
        ({1: 0, 2: 0}, 1),
        ({1: 0.75, 2: 1}, 0),
        ({1: 0.5, 2: 2 / 3}, 1),
    ]
    assert [each.reward_mean for each in figures] == pytest.approx([0, 3.1 / 4, 3.1 / 6])
    assert whole.rewards == {"exact": 0.7}
    assert whole.reward_stderr == pytest.approx(np.std([0, 0.65, 0.9], ddof=1) / 3**0.5)
    assert whole.accuracy_stderr == pytest.approx(np.std([0, 0.5, 1], ddof=1) / 3**0.5)
    assert parts["9"].reward_stderr is None


def test_rows_that_repeat_a_problem_give_the_standard_error_of_its_samples():
    table = np.random.default_rng(0).random((5, 8)) < np.linspace(0, 1, 5)[:, None]
    job = JobSpec(model="m", data={"train": "a", "eval": "b"}, reward="exact")
    rows = [[sample(reward=right, rewards={"exact": right})] for right in table.astype(float).flat]
    whole, _ = figures_of({"all": Slice(40, rows, np.arange(5).repeat(8).tolist())}, job)
    expected = pytest.approx(table.mean(1).std(ddof=1) / 5**0.5)
    assert (whole.reward_stderr, whole.accuracy_stderr) == (expected, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval": {"samples": 4, "temperature": 0}}, "all samples of a row are the same"),
        ({"eval": {"top_p": 0.9}}, "top_p has no effect on a greedy sample"),
        ({"eval": {"right": "leters"}}, "did you mean 'letters'"),
        ({"eval": {"by": "level"}}, "no row has the column 'level'"),
        ({"eval": {"max_new_tokens": 510}}, "exceed the model's context of 512"),
        ({"checkpoint": {"best": "pass@4"}}, "eval.samples: 1 gives no pass@4"),
        ({"checkpoint": {"best": "loss"}}, "grpo has no held-out loss"),
        ({"checkpoint": {"best": "reward"}}, "is no held-out figure"),
        ({"checkpoint": {"best": "reward_mean"}, "data": {"eval": []}}, "no held-out rows"),
        ({"checkpoint": {"keep": "every"}}, "use a number from 1, or all"),
    ],
)
def test_an_evaluation_that_cannot_be_had_is_refused_by_the_plan(tiny, tmp_path, settings, message):
    with pytest.raises((ValueError, BadInput), match=message):
        make_plan(tiny_job(tmp_path, tiny(), **settings))


def test_an_evaluation_gets_no_warning_about_the_rows_of_a_step(tiny, tmp_path):
    job = tiny_job(tmp_path, tiny(), rows=3, prompts_per_step=4, data={"eval": []})
    assert any("wraps around" in warning for warning in make_plan(job).warnings)
    assert not any("wraps around" in warning for warning in plan_evaluation(job, None).warnings)


def test_losses_against_a_moving_reference_rank_no_checkpoints():
    algorithm, data = {"name": "dpo", "reference_every": 5}, {"train": "a", "eval": "b"}
    with pytest.raises(ValueError, match="each loss is measured against another reference"):
        JobSpec(model="m", data=data, algorithm=algorithm, checkpoint={"best": "loss"})


@pytest.mark.parametrize("name", ["model", "model-step-000002"])
def test_an_export_does_not_get_the_starting_adapter_a_second_time(tiny, tmp_path, name):
    base, lora = AutoModelForCausalLM.from_pretrained(tiny()), {"adapter": str(tmp_path / "adapter")}
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(lora["adapter"])
    job = tiny_job(tmp_path, tiny(), lora=lora)
    export = shutil.copytree(tiny(), f"{job.output}/{name}")
    assert plan_evaluation(job.model_copy(update={"model": export}), None).lora is None
    plan = plan_evaluation(job, None)
    assert plan.lora.adapter
    assert "set lora=null" in plan.warnings[-1]
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    (copy / "README.md").write_text(_model_card(Trained.of(plan), "float32", [], None))
    with pytest.raises(BadInput, match=r"holds lora\.adapter already; set lora=null"):
        plan_evaluation(job.model_copy(update={"model": str(copy)}), None)
    base = AutoModelForCausalLM.from_pretrained(copy)
    get_peft_model(base, LoraConfig(target_modules=["q_proj"])).save_pretrained(lora["adapter"])
    assert plan_evaluation(job.model_copy(update={"model": str(copy)}), None).lora.adapter
