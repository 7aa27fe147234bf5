import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from paceline.protocol.batch import Tokens
from paceline.protocol.config.algorithms import GrpoSpec
from paceline.workers.algorithms.advantages import group_advantages
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss


@pytest.mark.parametrize("size", [8, 1])
def test_equal_rewards_give_exactly_zero(size):
    assert group_advantages([0.35] * size, GrpoSpec()) == [0.0] * size


def test_the_deviation_is_the_sample_one():
    assert group_advantages([0.35] * 7 + [0], GrpoSpec())[-1] == pytest.approx(-2.475, abs=1e-3)


@pytest.mark.parametrize("unscored", [None, math.nan, math.inf, -math.inf])
def test_an_unscored_sample_is_masked_and_left_out_of_the_mean(unscored):
    advantages = group_advantages([1, unscored, 0, 1], GrpoSpec(scale_rewards=False))
    assert advantages == pytest.approx([1 / 3, None, -2 / 3, 1 / 3])


@given(st.lists(st.integers(-1000, 1000).map(lambda n: n / 10), min_size=2, max_size=16, unique=True))
def test_advantages_are_standard_scores(rewards):
    values = torch.tensor(rewards, dtype=torch.float64)
    expected = ((values - values.mean()) / values.std()).tolist()
    assert group_advantages(rewards, GrpoSpec()) == pytest.approx(expected, abs=1e-4)


def gradients(spec, ratios, advantages, *, importance=1.0, versions=5, **fields):
    """Returns the loss's gradient in each token's log-prob, at version 5."""
    old = torch.full([len(ratios)], -2.0)
    tokens = Tokens(
        ids=torch.zeros(len(old), dtype=torch.long),
        loss_mask=torch.ones(len(old), dtype=torch.bool),
        sampler_logprob=old - torch.tensor(importance).log(),
        policy_version=torch.tensor(versions).expand(len(old)),
        advantage=torch.tensor(advantages),
        old_logprob=old,
        loss_weight=torch.ones(len(old)),
        batch_size=old.shape,
        **fields,
    )
    logprob = (old + torch.tensor(ratios).log()).requires_grad_()
    return torch.autograd.grad(
        PolicyGradientLoss(spec, version=5)(logprob, old, tokens, tokens.ids), logprob
    )[0]


def test_clipping_stops_only_the_moves_that_went_too_far():
    actual = gradients(GrpoSpec(clip=0.2), [1.5, 0.5, 1.5, 0.5, 1.1], [1.0, 1, -1, -1, 2])
    assert_close(actual, torch.tensor([0, -0.5, 1.5, 0, -2.2]))


def test_only_stale_tokens_get_importance_weights_and_those_are_capped():
    spec = GrpoSpec(importance_cap=2)
    actual = gradients(spec, [1.0] * 4, [1.0] * 4, importance=[0.5, 1.5, 9, 9], versions=[4, 3, 4, 5])
    assert_close(actual, -torch.tensor([0.5, 1.5, 2, 1]))


def test_the_kl_term_pulls_towards_the_reference():
    reference = -2 + torch.tensor([2.0, 1, 0.5]).log()
    actual = gradients(GrpoSpec(kl_coef=0.1), [1.0] * 3, [0.0] * 3, reference_logprob=reference)
    assert_close(actual, torch.tensor([-0.1, 0, 0.05]))
