"""SFT and the preference losses run through the trainer, and are held against TRL's and Liger's."""

import pytest
import torch

from paceline.protocol.batch import Batch, TokenScores
from paceline.protocol.config.algorithms import CpoSpec, DpoSpec, KtoSpec, OrpoSpec, SftSpec, SimpoSpec
from paceline.workers.algorithms.registry import make_objective
from tests.workers import reference
from tests.workers.algorithms import by_liger, by_trl
from tests.workers.algorithms.samples import given, labelled, padded, with_gaps, with_reference
from tests.workers.algorithms.updates import MODEL_LAYOUTS, SPLITS, Expected, assert_matches, update

pytestmark = pytest.mark.usefixtures("one_rank")
DPO = DpoSpec(beta=0.3, sft_weight=0.4)
KTO = KtoSpec(beta=0.3, desirable_weight=1.5, undesirable_weight=0.7)


def assert_matches_however_split(on, folder, spec, batch, expected):
    for layout, budget in SPLITS:
        assert_matches(on(layout, update, folder, spec, batch, {"token_budget": budget}), expected)


def dpo_case(tiny, variant, spec=DPO):
    folder, anchor = tiny(variant), tiny(variant, seed=1)
    batch = with_reference(given(), anchor)
    return folder, batch, by_trl.dpo(folder, anchor, spec, batch)


def test_sft_matches_trl(on, tiny):
    batch = with_gaps(given())
    assert_matches_however_split(on, tiny(), SftSpec(), batch, by_trl.sft(tiny(), batch))


def test_sft_by_sequence_is_the_mean_of_the_samples_means(on, tiny):
    batch, model = with_gaps(given()), reference.load(tiny())
    (logprob, entropy), mask = reference.scores(model, batch), batch.tokens.loss_mask
    rows = zip(padded(batch, logprob.double()), padded(batch, mask), strict=True)
    loss = -torch.stack([row[kept].mean() for row, kept in rows if kept.any()]).mean()
    expected = Expected.of(model, loss, {"nll": -logprob[mask].mean(), "entropy": entropy[mask].mean()})
    assert_matches_however_split(on, tiny(), SftSpec(aggregation="sequence"), batch, expected)


@pytest.mark.parametrize(
    "spec",
    [DPO, DpoSpec(loss="hinge", beta=0.5), DpoSpec(loss="ipo"), DpoSpec(label_smoothing=0.2)],
    ids=["sigmoid", "hinge", "ipo", "smoothed"],
)
def test_dpo_matches_trl(on, tiny, spec):
    folder, batch, expected = dpo_case(tiny, "llama-tied", spec)
    assert_matches_however_split(on, folder, spec, batch, expected)


@pytest.mark.parametrize(
    "spec",
    [
        SimpoSpec(),
        SimpoSpec(margin=1.2, label_smoothing=0.1, sft_weight=0.3),
        CpoSpec(label_smoothing=0.1, sft_weight=0.7),
        OrpoSpec(beta=0.6),
    ],
    ids=lambda spec: spec.name,
)
def test_losses_without_a_reference_match_liger(on, tiny, spec):
    batch = given()
    assert_matches_however_split(on, tiny(), spec, batch, by_liger.without_reference(tiny(), spec, batch))


@pytest.mark.parametrize("has_baseline", [True, False])
def test_kto_matches_trl_on_one_micro_batch_however_it_is_split(on, tiny, has_baseline):
    """With the models' roles swapped, the drift is negative, and the baseline is held at 0."""
    folder, anchor = (tiny(), tiny(seed=1))[:: 1 if has_baseline else -1]
    batch = labelled(with_reference(given(seed=2), anchor))
    expected, tokens = by_trl.kto(folder, anchor, KTO, batch), batch.tokens
    assert (expected.metrics["kl"] > 0.5) if has_baseline else (expected.metrics["kl"] == 0)
    gains = reference.scores(reference.load(folder), batch)[0] - tokens.reference_logprob
    leads = batch.per_sample(torch.where(tokens.is_desirable, gains, -gains))[::2]
    expected.metrics["accuracy"] = (leads > 0).float().mean().item()
    assert_matches_however_split(on, folder, KTO, batch, expected)


def test_kto_on_one_row_with_no_swapped_answer_has_a_baseline_of_zero(tiny):
    batch = labelled(with_reference(given(1), tiny(seed=1)))
    batch.tokens.loss_mask = batch.sample_of_tokens() == 0
    result = update(tiny(), KTO, batch, {}).result
    assert (result.skipped, result.loss_metrics["kl"]) == (None, 0)
    assert result.loss_metrics.keys() == {"rejected_reward", "accuracy", "kl", "entropy"}


@pytest.mark.parametrize("layout", MODEL_LAYOUTS)
def test_dpo_matches_trl_under_each_layout(on, tiny, layout):
    folder, batch, expected = dpo_case(tiny, "qwen3-tied")
    for share_prompts in (True, False):
        assert_matches(on(layout, update, folder, DPO, batch, {"share_prompts": share_prompts}), expected)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [("llama-tied", {"share_prompts": False}), ("llama-tied", {"token_budget": 16}), ("gptj", {})],
    ids=["unshared", "over-budget", "unpacked"],
)
def test_a_pair_that_cannot_share_a_row_has_the_same_gradient(on, tiny, variant, settings):
    folder, batch, expected = dpo_case(tiny, variant)
    assert (batch.prompt_lengths + (batch.completion_lengths - 1).view(-1, 2).sum(1)).max() > 16
    for layout in ("", "fsdp=2"):
        assert_matches(on(layout, update, folder, DPO, batch, settings), expected)


def test_a_pairs_prompt_is_computed_once(on, tiny):
    batch = Batch.from_token_ids([5] * 10, [[6] * 4, [7] * 3])
    for layout in ("", "fsdp=2"):  # An idle rank is no reason to part a pair.
        for done in on(layout, update, tiny(), CpoSpec(), batch, {}):
            assert done.result.tokens_computed == 10 + 3 + 2


@pytest.mark.parametrize("share_prompts", [True, False])
def test_pairs_that_all_meet_the_hinges_margin_give_an_update_of_zero(on, tiny, share_prompts):
    batch, spec = with_reference(given(), tiny()), DpoSpec(loss="hinge")
    batch.tokens.reference_logprob += 20 * (batch.sample_of_tokens() % 2)
    for done in on("fsdp=2", update, tiny(), spec, batch, {"share_prompts": share_prompts}):
        assert (done.result.loss, done.result.grad_norm, done.result.skipped) == (0, 0, None)


@pytest.mark.parametrize(("margin", "loss"), [(0, 0.6931), (2, 0.5981)])
def test_dpo_at_a_known_margin(tiny, margin, loss):
    batch = with_reference(given(), tiny())
    rejected = torch.arange(len(batch.completion_lengths)) % 2
    batch.tokens.reference_logprob += batch.per_token(margin * rejected / batch.completion_lengths)
    assert update(tiny(), DpoSpec(beta=0.1), batch, {}).result.loss == pytest.approx(loss, abs=1e-4)


def test_orpo_is_finite_on_answers_that_are_learnt_by_heart():
    batch = given(1)
    logprob = torch.zeros(len(batch.tokens), requires_grad=True)
    loss = make_objective(OrpoSpec()).for_update(batch, batch.tokens.loss_mask, None)
    scores = TokenScores(logprob=logprob, entropy=logprob, batch_size=logprob.shape)
    total = loss.total(scores, batch.tokens, batch.sample_of_tokens())
    assert total.isfinite()
    assert torch.autograd.grad(total, logprob)[0].isfinite().all()
    assert loss.metrics(scores, batch.tokens, batch.sample_of_tokens())["accuracy"].tolist() == [0.5]
