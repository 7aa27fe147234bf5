import re

import pytest
from pydantic import ValidationError

from paceline.protocol.config.algorithms import ALGORITHMS
from paceline.protocol.config.job import JobSpec


def job(algorithm, **settings):
    return JobSpec.model_validate({"model": "m", "data": {"train": "t"}, "algorithm": algorithm} | settings)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_survives_its_own_dump(name):
    algorithm = {"name": name, "teacher": "t"} if name == "distill" else name
    is_rewarded = "kl_coef" in ALGORITHMS[name].model_fields
    made = job(algorithm, reward=["exact"] if is_rewarded else [])
    assert JobSpec.model_validate(made.model_dump(mode="json")) == made
    assert (made.algorithm.name, made.algorithm.is_online) == (name, is_rewarded)


@pytest.mark.parametrize(
    ("algorithm", "prompts", "passes"),
    [
        ({"name": "dapo"}, 512, (1, 16)),
        ({"name": "cispo"}, 512, (1, 16)),
        ({"name": "gspo"}, 512, (1, 4)),
        ({"name": "grpo"}, 512, (1, 1)),
        ({"name": "dapo", "clip_high": 0.3}, 3, (1, 3)),
        ({"name": "gspo", "clip": 0.1}, 1, (2, 1)),
        ({"name": "gspo", "epochs": 1}, 8, (1, 4)),
        ({"name": "gspo", "epochs": 1}, 1, (1, 1)),
        ({"name": "gspo", "epochs": 3}, 8, (3, 1)),
        ({"name": "cispo", "minibatches": 1}, 1, (1, 1)),
        ({"name": "dapo", "epochs": 2, "minibatches": 32}, 32, (2, 32)),
    ],
)
def test_methods_that_rest_on_their_ratio_take_several_updates_unless_told_otherwise(
    algorithm, prompts, passes
):
    made = job(algorithm, reward="exact", prompts_per_step=prompts)
    assert made.algorithm.passes == passes
    assert made.algorithm.model_fields_set == set(algorithm)
    assert JobSpec.model_validate(made.model_dump(mode="json")).algorithm.passes == passes
    assert JobSpec(**dict(made)).algorithm.passes == passes


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ({"name": "grpo", "beta": 0.1}, {}, "'beta' is no setting of grpo, but of dpo"),
        ({"name": "sft", "epochs": 2}, {}, "passes over the rows are data.epochs"),
        ({"name": "dpo", "betta": 0.1}, {}, "did you mean 'beta'?"),
        ({"name": "dpo", "loss": "hing"}, {}, "did you mean 'hinge'?"),
        ({"name": "dpo", "loss": "ipo", "label_smoothing": 0.1}, {}, "no effect on any loss but sigmoid"),
        ("dpo", {"reward": "exact"}, "dpo on a dataset samples nothing"),
        ("sft", {"rollout": {"max_new_tokens": 9}}, "sft on a dataset samples nothing"),
        ("simpo", {"reference": {"token_budget": 9}}, "simpo needs no reference"),
        ("kto", {"prompts_per_step": 1}, "kto needs prompts_per_step above 1"),
        ({"name": "dapo", "minibatches": 16}, {"reward": "exact"}, "cannot exceed prompts_per_step"),
        ("ppo", {}, "Field required"),
        ("grpo", {"reward": "exact", "critic": {"token_budget": 9}}, "only ppo has a critic"),
        ("grpo", {"reward": ["a/b", "c/d"]}, "one reward model at most"),
        ({"name": "grpo", "dual_clip": 3}, {"reward": "exact"}, "until algorithm.epochs or minibatches"),
        ({"name": "rloo", "kl_in": "loss"}, {"reward": "exact"}, "no effect while algorithm.kl_coef is 0"),
        ({"name": "rloo", "kl_in": "loss", "kl_coef": 0}, {"reward": "exact"}, "kl_in has no effect"),
        ({"name": "reinforce_pp", "group_baseline": True}, {"reward": "exact"}, "group_size above 1"),
        ({"name": "distill", "teacher": "t", "beta": 0.1}, {}, "on any divergence but jsd"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(algorithm, settings, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        job(algorithm, **settings)
