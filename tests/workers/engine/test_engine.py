from dataclasses import dataclass

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.messages import ModelSource
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.hf.files import model_folder
from tests.tiny import EOS, VARIANTS, make_model
from tests.workers import reference
from tests.workers.batches import batch_of, engine_setup, gradients, random_batch

pytestmark = pytest.mark.usefixtures("one_rank")
SPEC = GrpoSpec(kl_coef=0.1)
KERNELS = ["torch", "triton"]


def score(folder, batch, settings=None):
    return Engine(engine_setup(folder, **settings or {}), trainable=False).score(batch)


def backward(folder, batch, loss, settings=None):
    engine = Engine(engine_setup(folder, **settings or {}), trainable=True)
    return engine.backward(batch, loss).loss, gradients(engine)


def expected_backward(folder, batch, spec=SPEC, temperature=1.0):
    model = reference.load(folder)
    loss = reference.grpo_loss(model, batch, spec, temperature=temperature)
    return pytest.approx(loss.item(), abs=1e-5), reference.gradients(model, loss)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_and_entropy_match_transformers(tiny, variant):
    batch = random_batch(prompt=(30, 60))  # past the scaled ropes' original context
    scores = score(tiny(variant), batch, {"temperature": 0.7})
    logprob, entropy = reference.scores(reference.load(tiny(variant)), batch, temperature=0.7)
    assert logprob.std() > 0.5
    assert_close(scores.logprob, logprob, atol=1e-4, rtol=0)
    assert_close(scores.entropy, entropy, atol=1e-4, rtol=0)


def test_logprobs_of_a_pretrained_model_match_transformers(device):
    if device == "cuda":
        pytest.skip("checked on the CPU, where the reference runs")
    folder = model_folder(ModelSource(name="HuggingFaceTB/SmolLM2-135M-Instruct"))
    encode = AutoTokenizer.from_pretrained(folder).encode
    batch = batch_of(
        (encode("Ann is 31, Bob is 54. Bob's age:"), [encode(" 54 years"), encode(" thirty-one")]),
        (encode("The capital of France is"), [encode(" Paris, which lies on the Seine.")]),
    )
    with torch.no_grad():
        expected, _ = reference.scores(reference.load(folder), batch)
    assert_close(score(folder, batch).logprob, expected, atol=1e-4, rtol=0)


def test_a_model_in_several_files_loads_like_one(tiny, tmp_path):
    make_model("qwen3").save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    batch = random_batch()
    assert torch.equal(score(tmp_path, batch).logprob, score(tiny("qwen3"), batch).logprob)


@pytest.mark.parametrize("kernels", KERNELS)
def test_packed_neighbours_do_not_see_each_other(tiny, kernels):
    b = ([5, 6, 7], [[8, 9, 10, 11]])
    first = score(tiny(), batch_of(([20, 21, 22, 23], [[24, 25, 26, 27, 28]]), b), {"kernels": kernels})
    second = score(tiny(), batch_of(([40, 41, 42, 43], [[44, 45, 46, 47, 48]]), b), {"kernels": kernels})
    assert not torch.allclose(first.logprob[:5], second.logprob[:5])
    assert_close(first.logprob[5:], second.logprob[5:], atol=1e-6, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
def test_each_completion_of_a_shared_prompt_equals_itself_alone(tiny, kernels):
    batch = batch_of(([11, 12, 13, 14, 15, 16], [[20, 21, 22], [30], [40, 41, 42, 43, 44]]))
    expected, _ = reference.scores(reference.load(tiny()), batch)
    assert_close(score(tiny(), batch, {"kernels": kernels}).logprob, expected, atol=1e-4, rtol=0)


def test_a_stop_token_that_is_also_the_pad_is_trained(tiny):
    batch = batch_of(([5, 6], [[7, 8, EOS]]))
    expected, _ = reference.scores(reference.load(tiny()), batch)
    assert batch.tokens.loss_mask.tolist() == [True] * 3
    assert_close(score(tiny(), batch).logprob, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama-tied", "llama-biased", "qwen3"])
@pytest.mark.parametrize("entropy_coef", [0, 0.3])
def test_gradients_match_transformers(tiny, variant, entropy_coef):
    batch, spec = random_batch(), GrpoSpec(kl_coef=0.1, entropy_coef=entropy_coef)
    loss, actual = backward(tiny(variant), batch, PolicyGradientLoss(spec, 0), {"temperature": 0.7})
    expected_loss, expected = expected_backward(tiny(variant), batch, spec, temperature=0.7)
    assert loss == expected_loss
    reference.assert_same_tensors(actual, expected)


@pytest.mark.parametrize("budget", [20, 33, 512])
@pytest.mark.parametrize("share_prompts", [True, False])
def test_no_budget_and_no_number_of_ranks_changes_the_gradient(tiny, two_ranks, budget, share_prompts):
    folder, batch = tiny("qwen3-tied"), random_batch(groups=5)
    arguments = (
        folder,
        batch,
        PolicyGradientLoss(SPEC, 0),
        {"token_budget": budget, "share_prompts": share_prompts},
    )
    expected_loss, expected = expected_backward(folder, batch)
    for loss, actual in (backward(*arguments), *two_ranks.run(backward, *arguments)):
        assert loss == expected_loss
        reference.assert_same_tensors(actual, expected)


@pytest.mark.parametrize("variant", ["llama", "qwen3-tied"])
def test_two_ranks_score_in_the_callers_order(tiny, two_ranks, variant):
    batch = random_batch(groups=5)
    expected, _ = reference.scores(reference.load(tiny(variant)), batch)
    for scores in two_ranks.run(score, tiny(variant), batch, {"token_budget": 24}):
        assert_close(scores.logprob, expected, atol=1e-4, rtol=0)


@dataclass
class GivenLoss:
    """Each token's loss is its `advantage`, with the gradient of its log-prob."""

    level: str
    trains_entropy = False

    def __call__(self, logprob, entropy, tokens, samples):
        return ((tokens.advantage + logprob - logprob.detach()) * tokens.loss_weight).sum()


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches(tiny, two_ranks, level):
    batch = batch_of(([5, 6, 7], [[8]]), ([9], [[10, 11, 12]]))
    batch.tokens.advantage, batch.tokens.loss_weight = torch.tensor([4.0, 0, 0, 0]), torch.full([4], 0.25)
    model = reference.load(tiny())
    expected = reference.gradients(model, reference.scores(model, batch)[0].mean())
    for loss, actual in (
        backward(tiny(), batch, GivenLoss(level)),
        backward(tiny(), batch, GivenLoss(level), {"token_budget": 3}),
        *two_ranks.run(backward, tiny(), batch, GivenLoss(level)),
    ):
        assert loss == pytest.approx(1.0)
        reference.assert_same_tensors(actual, expected)


@pytest.mark.parametrize("trained_samples", [1, 5])
def test_two_ranks_with_one_idle_or_an_odd_share(tiny, two_ranks, trained_samples):
    batch = random_batch(groups=5, size=1)
    tokens = batch.tokens
    tokens.loss_mask = batch.per_token(torch.arange(5) < trained_samples)
    tokens.loss_weight = tokens.loss_mask / tokens.loss_mask.sum()
    expected_loss, expected = expected_backward(tiny(), batch)
    for loss, actual in two_ranks.run(
        backward, tiny(), batch, PolicyGradientLoss(SPEC, 0), {"token_budget": 20}
    ):
        assert loss == expected_loss
        reference.assert_same_tensors(actual, expected)


def test_masked_tokens_inside_a_completion_are_context_only(tiny):
    batch = random_batch(completion=(4, 9))
    tokens = batch.tokens
    tokens.loss_mask = torch.arange(len(tokens)) % 3 > 0
    tokens.loss_weight = tokens.loss_mask / tokens.loss_mask.sum()
    expected_loss, expected = expected_backward(tiny(), batch)
    loss, actual = backward(tiny(), batch, PolicyGradientLoss(SPEC, 0))
    assert loss == expected_loss
    reference.assert_same_tensors(actual, expected)


@pytest.mark.parametrize("budget", [40, 512])
def test_bfloat16_compute_gives_float32_gradients_near_the_reference(tiny, two_ranks, budget):
    folder, batch = tiny("qwen3-tied"), random_batch(groups=6)
    arguments = (
        folder,
        batch,
        PolicyGradientLoss(SPEC, 0),
        {"precision": "bfloat16", "token_budget": budget},
    )
    for _, actual in (backward(*arguments), *two_ranks.run(backward, *arguments)):
        assert {gradient.dtype for gradient in actual.values()} == {torch.float32}
        reference.assert_same_tensors(actual, expected_backward(folder, batch)[1], tolerance=0.1)


def test_a_shared_prompt_is_counted_and_computed_once(tiny):
    batch = random_batch(groups=1, size=4, prompt=(10, 10), completion=(3, 3))
    passes = [
        Engine(engine_setup(tiny(), share_prompts=share), trainable=True).backward(
            batch, PolicyGradientLoss(SPEC, 0)
        )
        for share in (True, False)
    ]
    assert [done.tokens for done in passes] == [10 + 4 * 2, 4 * 12]
    # Per layer: 43,008 matrix weights (and 128 of norms), and 4 heads of 32 for each attended pair.
    pairs = 55 + 4 * (2 * 10 + 3)
    assert passes[0].flops == 3 * (2 * (2 * 43_136 * 18 + 4 * 128 * pairs) + 2 * 101 * 64 * 12)
