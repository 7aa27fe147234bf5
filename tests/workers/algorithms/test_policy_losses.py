"""The online losses are held against verl's."""

import pytest
import torch
from torch.testing import assert_close

from paceline.protocol.batch import TokenScores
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
from paceline.workers.algorithms.registry import make_objective
from tests.workers.algorithms import by_verl
from tests.workers.algorithms.samples import MAX_NEW_TOKENS, VERSION, given, off_policy, off_value, with_gaps
from tests.workers.algorithms.updates import MODEL_LAYOUTS, SPLITS, assert_matches, update

pytestmark = pytest.mark.usefixtures("one_rank")
WIDE_GSPO = {"clip": 0.2, "clip_high": 0.1, "epochs": 2, "minibatches": 1}
OPTIONS = {
    "clip": GrpoSpec(),
    "clip_high": DapoSpec(),
    "dual_clip": GrpoSpec(dual_clip=1.5),
    "gspo": GspoSpec(**WIDE_GSPO),
    "cispo": CispoSpec(clip_high=1.5),
    "cispo-narrow": CispoSpec(clip=0.3, clip_high=0.5),
    "k1": GrpoSpec(kl_coef=0.3, kl_estimator="k1"),
    "k2": GrpoSpec(kl_coef=0.3, kl_estimator="k2"),
    "k3": GrpoSpec(kl_coef=0.3, kl_estimator="k3"),
    "kl_in_reward": RlooSpec(kl_coef=0.3),
    "entropy": GrpoSpec(entropy_coef=0.2),
    "token_correction": GrpoSpec(sampler_correction="token", importance_cap=1.5),
    "sequence_correction": GrpoSpec(sampler_correction="sequence", importance_cap=1.5),
}
ALGORITHMS = [
    GrpoSpec(kl_coef=0.1, aggregation="sequence", sampler_correction="sequence"),
    DrGrpoSpec(),
    DapoSpec(minibatches=1, dual_clip=1.5, sampler_correction="token"),
    GspoSpec(**WIDE_GSPO, entropy_coef=0.1),
    CispoSpec(minibatches=1, clip_high=1.5),
    RlooSpec(kl_coef=0.1),
    ReinforcePlusPlusSpec(kl_coef=0.1, kl_in="loss", kl_estimator="k2"),
    PpoSpec(entropy_coef=0.1),
]


def assert_same_loss(objective, batch, scores, theirs, leaves):
    mask, samples = batch.tokens.loss_mask, batch.sample_of_tokens()
    loss = objective.for_update(batch, mask, None)
    trained = (scores[mask], batch.tokens[mask], samples[mask])
    (expected, metrics), actual = theirs, loss.total(*trained)
    assert abs(expected) > 1e-3
    assert_close(actual, expected, rtol=1e-5, atol=1e-7)
    gradients = [torch.autograd.grad(each, leaves)[0] for each in (actual, expected)]
    assert gradients[1].any()
    assert_close(*gradients, rtol=1e-5, atol=1e-7)
    assert {name: x.mean().item() for name, x in loss.metrics(*trained).items()} == pytest.approx(
        metrics, 1e-5
    )


@pytest.mark.parametrize("aggregation", by_verl.AGGREGATIONS)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_matches_verl_in_value_gradient_and_metrics(option, aggregation):
    spec, batch = OPTIONS[option].model_copy(update={"aggregation": aggregation}), with_gaps(given(8, 4))
    leaves = torch.rand(2, len(batch.tokens), generator=torch.Generator().manual_seed(0)).requires_grad_()
    scores = TokenScores(logprob=leaves[0] - 4, entropy=leaves[1], batch_size=leaves[0].shape)
    theirs = by_verl.policy_loss(spec, off_policy(batch, scores.logprob), leaves[0] - 4, leaves[1])
    assert 0 < theirs[1]["clip_fraction"] < 1
    assert_same_loss(make_objective(spec, VERSION, MAX_NEW_TOKENS), batch, scores, theirs, leaves)


@pytest.mark.parametrize("key", ["dual_clip", "importance_cap"])
def test_a_bound_past_float32s_range_binds_nothing(key):
    batch = with_gaps(given(8, 4))
    logprob = torch.full((len(batch.tokens),), -4.0)
    scores = TokenScores(logprob=logprob, entropy=logprob, batch_size=logprob.shape)
    inputs = scores, off_policy(batch, logprob).tokens, batch.sample_of_tokens()
    huge, large = (make_objective(GrpoSpec(**{key: bound}), VERSION).terms(*inputs) for bound in (1e100, 1e9))
    assert large.any() and torch.equal(huge, large)


def test_no_option_is_idle_on_that_batch():
    batch = with_gaps(given(8, 4))
    logprob, entropy = torch.rand(2, len(batch.tokens), generator=torch.Generator().manual_seed(0))
    specs = [spec.model_copy(update={"aggregation": "token"}) for spec in OPTIONS.values()]
    losses = {by_verl.policy_loss(s, off_policy(batch, logprob), logprob, entropy)[0].item() for s in specs}
    assert len(losses) == len(specs) - 1  # A KL in the reward leaves the loss as it is.


@pytest.mark.parametrize("aggregation", by_verl.AGGREGATIONS)
@pytest.mark.parametrize("value_clip", [0.2, None])
def test_the_value_loss_matches_verl(value_clip, aggregation):
    spec, batch = PpoSpec(value_clip=value_clip, aggregation=aggregation), with_gaps(given(8, 4))
    value = torch.randn(len(batch.tokens), generator=torch.Generator().manual_seed(0)).requires_grad_()
    scores = TokenScores(logprob=value * 0, entropy=value * 0, value=value, batch_size=value.shape)
    theirs = by_verl.value_loss(spec, off_value(batch, value), value)
    assert (theirs[1]["value_clip_fraction"] > 0) == bool(value_clip)
    critic = make_objective(spec, VERSION, MAX_NEW_TOKENS, scalar_head=True)
    assert_same_loss(critic, batch, scores, theirs, value)


@pytest.mark.parametrize("spec", ALGORITHMS, ids=lambda spec: spec.name)
def test_an_update_is_verls_however_it_is_split(on, tiny, spec):
    batch = with_gaps(given(5, 3))
    expected = by_verl.policy_update(tiny(), spec, batch)
    assert 0 < expected.metrics["clip_fraction"] < 1
    for layout, budget in SPLITS:
        updates = on(layout, update, tiny(), spec, batch, {"token_budget": budget})
        # An evaluation knows no step, and so no stale token.
        assert_matches(updates, expected, evaluation=spec.sampler_correction != "stale")


@pytest.mark.parametrize(
    ("layout", "spec"),
    [*((layout, ALGORITHMS[-1]) for layout in MODEL_LAYOUTS), ("context=2", ALGORITHMS[3])],
    ids=lambda value: getattr(value, "name", value),
)
def test_an_update_is_verls_under_each_layout(on, tiny, layout, spec):
    folder, batch = tiny("qwen3-tied"), with_gaps(given(5, 3))
    expected = by_verl.policy_update(folder, spec, batch)
    assert_matches(on(layout, update, folder, spec, batch, {}), expected, evaluation=False)
