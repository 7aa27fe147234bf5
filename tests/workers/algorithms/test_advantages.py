"""Advantages are held against verl's estimators, and the overlong penalty against TRL's."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from trl.rewards import get_soft_overlong_punishment
from verl.trainer.config import AlgoConfig
from verl.trainer.ppo import core_algos

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms import (
    CispoSpec,
    DapoSpec,
    DrGrpoSpec,
    GrpoSpec,
    GspoSpec,
    PpoSpec,
    ReinforcePlusPlusSpec,
    RlooSpec,
)
from paceline.workers.algorithms.advantages import (
    gae,
    has_signal,
    overlong_penalties,
    sample_advantages,
    set_advantages,
)
from paceline.workers.algorithms.losses.value import explained_variance
from tests.workers.algorithms.samples import MAX_NEW_TOKENS, given, padded

BASELINE = ReinforcePlusPlusSpec(group_size=4, group_baseline=True)
IN_REWARD = {"kl_coef": 0.2, "kl_in": "reward"}


def judged(groups, rewards, spec):
    """Works as the loop does: on each group alone, then on the step's batch."""
    of_samples = [
        advantage
        for group, own in zip(groups, rewards, strict=True)
        for advantage in sample_advantages(own, group, spec, MAX_NEW_TOKENS)
    ]
    batch = Batch.joined(groups)
    batch.tokens.loss_mask &= batch.per_token(torch.tensor([each is not None for each in of_samples]))
    set_advantages(batch, torch.tensor([each or 0.0 for each in of_samples], dtype=torch.float64), spec)
    return batch


def rollout():
    """Returns groups with gaps inside their samples, and their rewards."""
    generator, groups = torch.Generator().manual_seed(0), [given(1, 4, seed) for seed in range(3)]
    for group in groups:
        tokens = group.tokens
        tokens.sampler_logprob, tokens.reference_logprob, tokens.old_value = -2 * torch.rand(
            3, len(tokens), generator=generator
        )
        tokens.loss_mask = torch.arange(len(tokens)) % 3 != 1
        tokens.loss_mask[group.completion_lengths.cumsum(0) - 1] = True
    return groups, torch.randn(3, 4, generator=generator)


def verl_inputs(batch, rewards, spec):
    """Each reward lies on its sample's last token, and the KL comes off every token."""
    tokens, mask = batch.tokens, padded(batch, batch.tokens.loss_mask.float())
    by_token = torch.zeros_like(mask).scatter(1, batch.completion_lengths[:, None] - 1, rewards.view(-1, 1))
    kl = core_algos.kl_penalty(tokens.sampler_logprob, tokens.reference_logprob, spec.kl_estimator)
    costs = spec.kl_coef * (spec.kl_in == "reward") * padded(batch, kl) * mask
    return {"token_level_rewards": by_token - costs, "response_mask": mask}


def assert_same_where_trained(batch, actual, expected):
    mask = batch.tokens.loss_mask
    assert not mask.all()
    assert actual[mask].std() > 0.1
    assert_close(actual[mask], expected[padded(batch, mask)], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "spec"),
    [
        ("grpo", GrpoSpec()),
        ("grpo", GrpoSpec(kl_coef=0.2)),
        ("grpo", GrpoSpec(**IN_REWARD)),
        ("grpo", DrGrpoSpec()),
        ("grpo", DrGrpoSpec(**IN_REWARD, kl_estimator="k2")),
        ("grpo", GspoSpec()),
        ("grpo", CispoSpec()),
        ("rloo", RlooSpec()),
        ("rloo", RlooSpec(**IN_REWARD)),
        ("reinforce_plus_plus", ReinforcePlusPlusSpec()),
        ("reinforce_plus_plus", ReinforcePlusPlusSpec(**IN_REWARD, gamma=0.9)),
        ("reinforce_plus_plus_baseline", BASELINE),
    ],
)
def test_advantages_match_verl(estimator, spec):
    groups, rewards = rollout()
    batch = judged(groups, rewards.tolist(), spec)
    settings = {"norm_adv_by_std_in_grpo": spec.scale_rewards} if estimator == "grpo" else {}
    expected, _ = core_algos.get_adv_estimator_fn(estimator)(
        **verl_inputs(batch, rewards, spec),
        index=np.array(batch.group_of_samples().tolist()),
        config=AlgoConfig(gamma=getattr(spec, "gamma", 1.0)),
        **settings,
    )
    assert_same_where_trained(batch, batch.tokens.advantage, expected)


def test_a_group_baseline_centres_the_rewards_and_leaves_each_token_the_kl_that_follows_it():
    """verl's variant takes a sample's whole KL off its reward, so its plain estimator is the peer here."""
    (groups, rewards), spec = rollout(), BASELINE.model_copy(update=IN_REWARD)
    batch = judged(groups, rewards.tolist(), spec)
    expected, _ = core_algos.compute_reinforce_plus_plus_outcome_advantage(
        **verl_inputs(batch, rewards - rewards.mean(1, keepdim=True), spec), config=AlgoConfig(gamma=1.0)
    )
    assert_same_where_trained(batch, batch.tokens.advantage, expected)


@pytest.mark.parametrize(
    "spec",
    [
        PpoSpec(),
        PpoSpec(**IN_REWARD, gamma=0.9, gae_lambda=0.8),
        PpoSpec(gae_lambda=0),
        PpoSpec(whiten=False),
    ],
)
def test_gae_and_the_value_targets_match_verl(spec):
    groups, rewards = rollout()
    batch = judged(groups, rewards.tolist(), spec)
    values = padded(batch, batch.tokens.old_value)
    whitened, targets = core_algos.compute_gae_advantage_return(
        **verl_inputs(batch, rewards, spec), values=values, gamma=spec.gamma, lam=spec.gae_lambda
    )
    assert_same_where_trained(batch, batch.tokens.advantage, whitened if spec.whiten else targets - values)
    assert_same_where_trained(batch, batch.tokens.value_target, targets)


def test_gae_reaches_across_a_long_sample():
    rewards, values = torch.randn(2, 1, 700, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    _, targets = core_algos.compute_gae_advantage_return(rewards, values, torch.ones(1, 700), 1.0, 0.999)
    actual = gae(rewards[0], values[0], torch.arange(700) == 699, 1.0, 0.999)
    assert_close(actual, (targets - values)[0])


def test_a_masked_tokens_value_is_not_in_gae():
    group = Batch.from_token_ids([5], [[6, 7, 8]])
    group.tokens.loss_mask[2], group.tokens.old_value = False, torch.tensor([0.5, 0.2, 100])
    batch = judged([group], [[1.0]], PpoSpec(gamma=1, gae_lambda=0.95, whiten=False))
    assert_close(batch.tokens.advantage, torch.tensor([0.46, 0.8, 0]))


@pytest.mark.parametrize("size", [8, 1])
@pytest.mark.parametrize("spec", [GrpoSpec(), DrGrpoSpec(), RlooSpec(), ReinforcePlusPlusSpec(), BASELINE])
@pytest.mark.parametrize("reward", [0.35, 0.1, 1e9 + 0.1])
def test_equal_rewards_give_exactly_zero(spec, size, reward):
    assert not judged([given(1, size)], [[reward] * size], spec).tokens.advantage.any()


@pytest.mark.parametrize("unscored", [None, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (DrGrpoSpec(), [1 / 3, None, -2 / 3, 1 / 3]),
        (BASELINE, [1 / 3, None, -2 / 3, 1 / 3]),
        (RlooSpec(), [1 / 2, None, -1, 1 / 2]),
        (PpoSpec(), [1, None, 0, 1]),
    ],
)
def test_an_unscored_sample_is_masked_and_in_no_baseline(spec, expected, unscored):
    assert sample_advantages([1, unscored, 0, 1], given(1, 4), spec, MAX_NEW_TOKENS) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("spec", [GrpoSpec(), RlooSpec(), ReinforcePlusPlusSpec(), PpoSpec()])
def test_a_step_with_nothing_scored_has_no_advantages(spec):
    batch = judged(rollout()[0], [[None] * 4] * 3, spec)
    assert not batch.tokens.loss_mask.any()
    assert not batch.tokens.advantage.any()


@pytest.mark.parametrize(("tokens", "ramp"), [(7, 7), (None, 4), (20, 20)])
def test_the_overlong_penalty_matches_trl(tokens, ramp):
    lengths, spec = torch.arange(1, 21), DapoSpec(overlong_penalty=0.5, overlong_tokens=tokens)
    theirs = get_soft_overlong_punishment(20, ramp)([[0] * length for length in lengths])
    assert overlong_penalties(lengths, spec, 20).tolist() == pytest.approx([-0.5 * each for each in theirs])


def test_the_overlong_penalty_comes_off_before_the_baseline():
    group, spec = (
        Batch.from_token_ids([5], [[6] * 2, [6] * 8, [6] * 10]),
        DapoSpec(overlong_tokens=4, scale_rewards=False),
    )
    assert sample_advantages([1.0] * 3, group, spec, 10) == pytest.approx([0.5, 0, -0.5])


@pytest.mark.parametrize("unscored", [None, math.nan, math.inf])
def test_only_scored_rewards_that_differ_are_a_signal(unscored):
    assert has_signal([1.0, unscored, 0.0])
    assert not has_signal([0.35, unscored, 0.35])


def test_explained_variance():
    targets = given().tokens.ids.float()
    assert explained_variance(targets + 3, targets) == pytest.approx(1)
    assert explained_variance(targets / 2, targets) == pytest.approx(0.75)
    assert explained_variance(targets, torch.ones_like(targets)) is None
    assert explained_variance(targets[:1], targets[:1]) is None
