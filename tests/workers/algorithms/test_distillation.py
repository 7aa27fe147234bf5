"""A real teacher and student are held against Liger's loss, and TRL's divergence on float64 logits."""

import functools
import inspect
import tempfile
from unittest.mock import patch

import pytest
import torch
from trl.experimental.gkd import GKDTrainer

from paceline.protocol.config.algorithms import DistillSpec
from paceline.workers.engine.head import chunked as head
from paceline.workers.engine.head import distillation as distillation
from tests.tiny import VOCABULARY, save_model
from tests.workers import reference
from tests.workers.algorithms import by_liger, plain
from tests.workers.algorithms.samples import given, with_gaps
from tests.workers.algorithms.updates import (
    MODEL_LAYOUTS,
    SPLITS,
    Expected,
    assert_matches,
    distillation_setup,
    learn,
    score_as_teacher,
)

pytestmark = pytest.mark.usefixtures("one_rank")
FULL = pytest.mark.full
MIXED = {"temperature": 1.7, "soft_weight": 0.8, "hard_weight": 0.05}


def spec_of(**settings):
    return DistillSpec(teacher="teacher", **settings)


WHOLE, TOP_K = (
    spec_of(divergence="jsd", beta=0.3, **MIXED),
    spec_of(divergence="reverse_kl", top_k=5, **MIXED),
)
BOTH = pytest.mark.parametrize("spec", [WHOLE, TOP_K], ids=["whole", "top_k"])


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """wide(padding) is a model with a larger hidden size than `tiny`'s, and that many more logits."""

    @functools.cache
    def folder(padding=0):
        sizes = {"hidden_size": 96, "vocab_size": VOCABULARY + padding}
        return save_model(tmp_path_factory.mktemp("wide"), "llama", seed=1, **sizes)

    return folder


def derived(student, teacher, spec, batch):
    """Under top-k, both sides are first reduced to the teacher's k likeliest tokens and one for the rest."""
    model, mask = reference.load(student), batch.tokens.loss_mask
    logits = plain.logits(model, batch)[mask].double()
    from_teacher = (
        plain.logits(reference.load(teacher), batch.with_clamped_ids(VOCABULARY))[mask].double().detach()
    )
    sides = [(side[:, :VOCABULARY] / spec.temperature).softmax(1) for side in (logits, from_teacher)]
    if spec.top_k and spec.top_k < VOCABULARY:
        ids = sides[1].topk(spec.top_k).indices
        sides = [
            torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) for top in (s.gather(1, ids) for s in sides)
        ]
    divergence = GKDTrainer.generalized_jsd_loss(
        sides[0].log(), sides[1].log(), beta=by_liger.peer_beta(spec), reduction="none"
    ).sum(1)
    policy = torch.distributions.Categorical(logits=logits)
    nll = -policy.log_prob(batch.tokens.ids[mask])
    losses, samples = spec.soft_weight * divergence + spec.hard_weight * nll, batch.sample_of_tokens()[mask]
    if spec.aggregation == "sequence":
        losses = torch.stack([losses[samples == sample].mean() for sample in samples.unique()])
    metrics = {"divergence": divergence, "nll": nll, "entropy": policy.entropy()}
    if spec.is_online:
        metrics["logprob_gap"] = (nll + batch.tokens.sampler_logprob[mask]).abs()
    return Expected.of(model, losses.mean(), {name: values.mean() for name, values in metrics.items()})


def distilled(on, student, teacher, spec, batch, layout="", **settings):
    """Both are laid out in the same way, and the teacher's outputs pass through files, as in a job."""
    with tempfile.TemporaryDirectory() as folder:
        settings["distillation"] = distillation_setup(spec, VOCABULARY, folder)
        from_teacher, *others = on(layout, score_as_teacher, teacher, batch, settings)
        assert all(teacher_outputs is None for teacher_outputs, _ in others)
        assert list(from_teacher[0].keys()) == ["address"]
        return on(layout, learn, student, spec, batch, from_teacher, settings)


@pytest.mark.parametrize(
    "spec", [spec_of(), spec_of(divergence="reverse_kl", temperature=0.6), WHOLE], ids=lambda s: s.divergence
)
def test_the_whole_vocabulary_matches_liger_however_it_is_split(on, tiny, wide, spec):
    batch = with_gaps(given())
    expected = by_liger.distill(tiny(), wide(), spec, batch)
    for layout, budget in SPLITS:
        assert_matches(distilled(on, tiny(), wide(), spec, batch, layout, token_budget=budget), expected)


@pytest.mark.parametrize(
    "spec",
    [
        spec_of(top_k=1, source="student"),
        TOP_K,
        spec_of(divergence="jsd", beta=0.3, top_k=20, aggregation="sequence"),
    ],
    ids=lambda spec: spec.divergence,
)
def test_top_k_takes_all_other_tokens_as_one_however_it_is_split(on, tiny, wide, spec):
    batch = with_gaps(given())
    expected = derived(tiny(), wide(), spec, batch)
    for layout, budget in SPLITS:
        assert_matches(distilled(on, tiny(), wide(), spec, batch, layout, token_budget=budget), expected)


@pytest.mark.parametrize("spec", [WHOLE, pytest.param(TOP_K, marks=FULL)], ids=["whole", "top_k"])
def test_a_compiled_divergence_is_the_same_and_has_one_graph_for_rows_of_any_length(
    on, tiny, wide, spec, monkeypatch
):
    monkeypatch.setattr("paceline.workers.engine.models.assembly.compiled", lambda forward, _: forward)
    torch.compiler.reset()
    (counters := torch._dynamo.utils.counters).clear()
    teacher, batch = wide(padding=27), with_gaps(given())
    expected = derived(tiny(), teacher, spec, batch)
    for budget in (24, 512):
        assert_matches(
            distilled(on, tiny(), teacher, spec, batch, token_budget=budget, compile=True), expected
        )
    assert counters["stats"]["unique_graphs"] == 2  # for training and for evaluation
    assert not counters["graph_break"]


@pytest.mark.parametrize(
    ("layout", "top_k"), [("", VOCABULARY), ("", 4096), ("tensor=2", 70), ("tensor=2", 4096)]
)
def test_top_k_may_exceed_a_ranks_share_or_the_vocabulary(on, tiny, wide, layout, top_k):
    batch, spec = given(2), WHOLE.model_copy(update={"top_k": top_k})
    assert_matches(distilled(on, tiny(), wide(), spec, batch, layout), derived(tiny(), wide(), spec, batch))


@BOTH
@pytest.mark.parametrize(
    "layout",
    [
        *MODEL_LAYOUTS,
        *(
            pytest.param(layout, marks=FULL)
            for layout in [
                "fsdp=2 tensor=2",
                "tensor=2 context=2",
                "pipeline=2 tensor=2",
                "pipeline=2 fsdp=2",
            ]
        ),
    ],
)
def test_a_teacher_with_more_padding_under_each_layout(on, tiny, wide, spec, layout):
    student, teacher, batch = tiny("qwen3-tied"), wide(padding=27), with_gaps(given())
    assert_matches(
        distilled(on, student, teacher, spec, batch, layout), derived(student, teacher, spec, batch)
    )


@BOTH
@pytest.mark.parametrize(
    ("layout", "padding"), [("", 27), ("tensor=2", 27), ("tensor=2", 111), ("pipeline=2", 27)]
)
def test_a_student_with_more_padding_and_a_tied_teacher(on, tiny, wide, spec, layout, padding):
    """At 111, the second rank holds nothing but padding."""
    student, teacher, batch = wide(padding), tiny("qwen3-tied"), with_gaps(given(3))
    batch.tokens.ids[batch.completion_lengths[0] - 1] = VOCABULARY + 3  # A student may sample its padding.
    batch.tokens.loss_mask[batch.completion_lengths[0] - 1] = True
    expected = derived(student, teacher, spec, batch)
    assert_matches(distilled(on, student, teacher, spec, batch, layout), expected)


@BOTH
@pytest.mark.parametrize(
    ("layout", "student", "teacher"),
    [
        ("", "gemma2", "gemma2"),  # soft caps
        ("", "cohere", "gptj"),  # a logit scale; a bias on the head, and no packing
        pytest.param("fsdp=2", "gptj", "gemma2", marks=FULL),
        pytest.param("fsdp=2", "gemma2", "granite", marks=FULL),
    ],
)
def test_each_sides_own_cap_scale_and_bias_apply(on, tiny, spec, layout, student, teacher):
    student, teacher, batch = tiny(student), tiny(teacher, seed=1), with_gaps(given(3))
    assert_matches(
        distilled(on, student, teacher, spec, batch, layout), derived(student, teacher, spec, batch)
    )


@BOTH
def test_chunks_and_slices_change_nothing(on, tiny, wide, device, monkeypatch, spec):
    monkeypatch.setitem(head.CHUNK_BYTES, device, 2 * 7 * 4 * VOCABULARY)
    monkeypatch.setitem(distillation.SLICE_LOGITS, device, 3 * VOCABULARY)
    batch = with_gaps(given())
    updates = distilled(on, tiny(), wide(), spec, batch, token_budget=512)
    assert_matches(updates, derived(tiny(), wide(), spec, batch))


@pytest.mark.parametrize(
    ("layout", "variant", "spec"),
    [("", "gemma2", WHOLE), ("tensor=2", "llama-tied", TOP_K)],
    ids=["whole", "top_k"],
)
def test_the_triton_kernels_give_the_same(on, tiny, wide, layout, variant, spec):
    student, teacher, batch = tiny(variant), wide(padding=27), given(1)
    with patch.dict(vars(inspect.getmodule(reference.load(student)))):  # Liger replaces its rotation.
        updates = distilled(on, student, teacher, spec, batch, layout, kernels="triton", token_budget=64)
    assert_matches(updates, derived(student, teacher, spec, batch))


@BOTH
@pytest.mark.parametrize("layout", ["", pytest.param("tensor=2", marks=FULL)])
def test_bfloat16_stays_near_float32(on, tiny, wide, device, spec, layout):
    batch, kernels = with_gaps(given(8)), "triton" if device == "cuda" else "torch"
    expected = derived(tiny(), wide(), spec, batch)
    for done in distilled(on, tiny(), wide(), spec, batch, layout, precision="bfloat16", kernels=kernels):
        assert done.result.loss == pytest.approx(expected.loss, rel=0.02)
        reference.assert_same_tensors(done.gradients, expected.gradients, tolerance=0.1)


@BOTH
def test_a_student_that_equals_its_teacher_has_nothing_to_learn(on, tiny, spec):
    """At so low a temperature, the top k hold all the probability that float32 can show."""
    spec = spec.model_copy(update={"hard_weight": 0, "temperature": 0.01})
    [done] = distilled(on, tiny(), tiny(), spec, given())
    assert done.result.loss == pytest.approx(0, abs=1e-5)
    assert done.result.grad_norm < 0.01


@BOTH
def test_teacher_outputs_hold_no_logits_and_only_trained_tokens(wide, spec):
    batch = with_gaps(given())
    teacher_outputs, _ = score_as_teacher(
        wide(), batch, {"distillation": distillation_setup(spec, VOCABULARY)}
    )
    widths = {"top_ids": 5, "top_logprobs": 6} if spec.top_k else {"hidden": 96}
    trained = int(batch.tokens.loss_mask.sum())
    assert {name: x.shape for name, x in teacher_outputs.items()} == {
        name: (trained, n) for name, n in widths.items()
    }


@BOTH
@pytest.mark.parametrize("layout", ["fsdp=2", "context=2"])
def test_one_token_leaves_a_rank_idle_on_both_sides(on, tiny, wide, spec, layout):
    batch = given(3)
    batch.tokens.loss_mask = torch.arange(len(batch.tokens)) == 1
    assert_matches(distilled(on, tiny(), wide(), spec, batch, layout), derived(tiny(), wide(), spec, batch))
