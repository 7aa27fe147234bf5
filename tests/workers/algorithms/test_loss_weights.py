"""These tests show which tokens count, and for how much, in every loss."""

import math

import pytest
import torch

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms import ALGORITHMS, DistillSpec, PpoSpec
from paceline.protocol.config.algorithms.online import PolicyGradientSpec
from tests.tiny import VOCABULARY
from tests.workers import reference
from tests.workers.algorithms import plain
from tests.workers.algorithms.samples import VERSION, given, labelled, off_policy, off_value
from tests.workers.algorithms.updates import SCALAR, distillation_setup, learn, score_as_teacher, update

pytestmark = pytest.mark.usefixtures("one_rank")
ONLINE = [name for name, kind in ALGORITHMS.items() if issubclass(kind, PolicyGradientSpec)]
BY_TOKEN = [*ONLINE, "critic", "sft", "distill"]
EVERY = [*ALGORITHMS, "critic"]


@pytest.fixture
def run(on, tiny, classifier):
    """run(name, batch) is each rank's update. Where there is a choice, the loss is the mean over tokens."""

    def updates(name, batch, layout="", **settings):
        if name == "critic":
            return on(layout, update, classifier(), PpoSpec(value_clip=None), batch, SCALAR | settings)
        if name == "reward_model":
            return on(layout, update, classifier(), ALGORITHMS[name](), batch, SCALAR | settings)
        if name == "distill":
            spec = DistillSpec(teacher="teacher", hard_weight=0.5)
            settings["distillation"] = distillation_setup(spec, VOCABULARY)
            return on(
                layout, learn, tiny(), spec, batch, score_as_teacher(tiny(seed=1), batch, settings), settings
            )
        keys = {"aggregation": "token"} if name in BY_TOKEN else {}
        spec = ALGORITHMS[name](**keys | ({"minibatches": 1} if name in ONLINE else {}))
        return on(layout, update, tiny(), spec, batch, settings)

    return updates


@pytest.fixture
def with_losses(tiny, classifier):
    """Sets what gives each token the wanted loss, and returns each token's loss.

    Nothing in a batch sets those of SFT and distillation, which are therefore what the models make them.
    """

    @torch.no_grad()
    def losses(name, batch, wanted):
        tokens, model = batch.tokens, reference.load(tiny())
        logprob, _ = reference.scores(model, batch)
        tokens.policy_version += VERSION
        tokens.advantage = -wanted / logprob if name == "cispo" else -wanted
        if name == "critic":
            tokens.old_value = plain.values(plain.load_classifier(classifier()), batch)
            tokens.value_target = tokens.old_value + (2 * wanted).sqrt()
        if name == "distill":
            sides = (plain.logits(each, batch) for each in (reference.load(tiny(seed=1)), model))
            kl = torch.distributions.kl_divergence(
                *(torch.distributions.Categorical(logits=x) for x in sides)
            )
            return kl - 0.5 * logprob
        return -logprob if name == "sft" else wanted

    return losses


def for_any_loss(batch):
    zeros = torch.zeros(len(batch.tokens))
    return labelled(off_value(off_policy(batch, zeros - 5), zeros))


@pytest.mark.parametrize("name", BY_TOKEN)
def test_one_token_of_loss_4_and_three_of_loss_0_have_a_mean_of_1(run, with_losses, name):
    batch = Batch.joined([Batch.from_token_ids([5, 6, 7], [[8]]), Batch.from_token_ids([9], [[10, 11, 12]])])
    mean = with_losses(name, batch, torch.tensor([4.0, 0, 0, 0])).mean().item()
    together, *others = *run(name, batch), *run(name, batch, token_budget=3), *run(name, batch, "fsdp=2")
    for done in (together, *others):
        assert done.result.loss == pytest.approx(mean, rel=1e-5)
        reference.assert_same_tensors(done.gradients, together.gradients)


@pytest.mark.parametrize("name", BY_TOKEN)
def test_dropped_tokens_are_not_in_the_divisor(run, with_losses, name):
    batch = Batch.from_token_ids([5], [[6, 7, 8], [9, 10]])
    mean = with_losses(name, batch, torch.ones(5))[:3].mean().item()
    batch.tokens.loss_mask[3:] = False
    assert run(name, batch)[0].result.loss == pytest.approx(mean, rel=1e-5)


@pytest.mark.parametrize("name", EVERY)
def test_with_everything_dropped_the_update_is_skipped_and_reported(run, name):
    batch = for_any_loss(given(1))
    batch.tokens.loss_mask[:] = False
    [(result, _, evaluation)] = run(name, batch)
    assert (result.skipped, result.updates, result.loss, result.loss_metrics) == ("no_tokens", 0, None, {})
    assert evaluation.loss == (0, 0)


@pytest.mark.parametrize(
    "name", [name for name in EVERY if name not in ("dr_grpo", "dapo", "rloo", "reinforce_pp")]
)
def test_a_rank_with_only_masked_tokens_neither_hangs_nor_changes_the_result(run, name):
    batch = for_any_loss(given(3))
    kept = batch.sample_of_tokens() < (1 if name in BY_TOKEN else 2)
    batch.tokens.loss_mask, batch.tokens.old_logprob = kept, None
    [alone] = run(name, batch)
    assert math.isfinite(alone.result.loss)
    for done in run(name, batch, "fsdp=2"):
        assert done.result.loss == pytest.approx(alone.result.loss, rel=1e-4)
        reference.assert_same_tensors(done.gradients, alone.gradients)


@pytest.mark.parametrize("name", ["grpo", "critic", "sft", "distill"])
def test_five_samples_on_two_ranks_are_all_used(run, with_losses, name):
    """The tests of the losses on pairs and labels each give two ranks five rows."""
    batch = given(5, 1)
    mean = with_losses(name, batch, batch.sample_of_tokens() + 1.0).mean().item()
    assert [done.result.loss for done in run(name, batch, "fsdp=2")] == pytest.approx([mean] * 2, rel=1e-5)
