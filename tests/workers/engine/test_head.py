import pytest
import torch
from torch.testing import assert_close

from paceline.workers.engine.head.chunked import Head
from paceline.workers.engine.head.softmax import Softmax
from paceline.workers.engine.kernels.softmax import BLOCK, TritonSoftmax
from tests.workers.reference import assert_same_tensors

TOKENS, HIDDEN, VOCABULARY = 11, 16, 2 * BLOCK + 37
TRANSFORMS = [{}, {"temperature": 0.7, "logit_scale": 1.5}, {"temperature": 1.3, "soft_cap": 4.0}]


@pytest.fixture(params=[Softmax, TritonSoftmax])
def softmax(request):
    return request.param


def inputs(device, *, with_bias, size=1.0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = {"hidden": (TOKENS, HIDDEN), "weight": (VOCABULARY, HIDDEN), "bias": (VOCABULARY,)}
    leaves = {
        name: (size * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_()
        for name, shape in shapes.items()
        if with_bias or name != "bias"
    }
    targets = torch.randint(VOCABULARY, (TOKENS,), generator=generator)
    targets[:2] = torch.tensor([0, VOCABULARY - 1])
    return leaves, targets.to(device), torch.randn(TOKENS, generator=generator).to(device)


def all_logprobs(leaves, temperature=1.0, logit_scale=1.0, soft_cap=None):
    logits = (leaves["hidden"].double() @ leaves["weight"].double().T + leaves.get("bias", 0)) * logit_scale
    logits = logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)
    return (logits / temperature).log_softmax(1)


def plain_scores(leaves, targets, transform):
    logprobs = all_logprobs(leaves, **transform)
    return logprobs[range(TOKENS), targets].float(), -(logprobs.exp() * logprobs).sum(1).float()


def gradients_of(loss, leaves):
    return dict(zip(leaves, torch.autograd.grad(3 * loss, list(leaves.values())), strict=True))


def run_loss(head, leaves, targets, chunk_loss, trains_entropy=False):
    operands = (leaves["hidden"], leaves["weight"], leaves.get("bias"))
    return head.loss(*operands, targets, chunk_loss, trains_entropy=trains_entropy)


def test_temperature_divides_the_logits(softmax, device):
    hidden, weight = torch.ones(1, 1, device=device), torch.tensor([[2.0], [1], [0]], device=device)
    scores = Head(softmax(temperature=0.5)).scores(hidden, weight, None, torch.tensor([0], device=device))
    assert scores.logprob.item() == pytest.approx(-0.1429, abs=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("entropy_coef", [0, 0.5])
def test_a_token_loss_matches_autograd_on_all_logits(softmax, device, transform, entropy_coef):
    leaves, targets, weights = inputs(device, with_bias=bool(transform))

    def chunk_loss(part, logprob, entropy):
        loss = (weights[part] * logprob + 0.1 * logprob**2).sum()
        return loss - entropy_coef * (weights[part] * entropy).sum() if entropy_coef else loss

    head = Head(softmax(**transform), chunk_bytes=4 * VOCABULARY * 4)  # three chunks
    actual = run_loss(head, leaves, targets, chunk_loss, bool(entropy_coef))
    logprob, entropy = plain_scores(leaves, targets, transform)
    loss = chunk_loss(slice(None), logprob, entropy)
    assert_close(tuple(actual), (loss, logprob, entropy), atol=1e-4, rtol=1e-5)
    assert_same_tensors(gradients_of(actual.loss, leaves), gradients_of(loss, leaves))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_sequence_loss_matches_autograd_on_all_logits(softmax, device, transform):
    leaves, targets, weights = inputs(device, with_bias=True, size=0.7)

    def loss(logprob, entropy):
        return (weights * logprob).mean().sigmoid() + entropy.std()

    head = Head(softmax(**transform), chunk_bytes=4 * VOCABULARY * 4)
    actual = head.scores(*leaves.values(), targets)
    expected = plain_scores(leaves, targets, transform)
    assert_close(tuple(actual), expected, atol=1e-4, rtol=1e-5)
    assert_same_tensors(gradients_of(loss(*actual), leaves), gradients_of(loss(*expected), leaves))


def test_logits_hundreds_apart_neither_overflow_nor_lose_the_gradient(softmax, device):
    leaves, targets, weights = inputs(device, with_bias=False, size=3.5)
    logprob, entropy = plain_scores(leaves, targets, {})
    assert logprob.min() < -200
    actual = run_loss(Head(softmax()), leaves, targets, lambda part, lp, _: (weights[part] * lp).sum())
    assert_close((actual.logprob, actual.entropy), (logprob, entropy), atol=1e-3, rtol=1e-5)
    assert_same_tensors(
        gradients_of(actual.loss, leaves), gradients_of((weights * logprob).sum(), leaves), 1e-3
    )


@pytest.mark.gpu
def test_bfloat16_stays_near_float32(softmax, device):
    leaves, targets, weights = inputs(device, with_bias=True, size=0.7, dtype=torch.bfloat16)
    head = Head(softmax(), chunk_bytes=4 * VOCABULARY * 2)
    actual = run_loss(head, leaves, targets, lambda part, lp, _: (weights[part] * lp).sum())
    logprob, _ = plain_scores(leaves, targets, {})
    assert_close(actual.logprob, logprob, atol=0.05, rtol=0)
    assert_same_tensors(
        gradients_of(actual.loss, leaves), gradients_of((weights * logprob).sum(), leaves), 0.03
    )


def test_no_tokens_give_zero_gradients(softmax, device):
    leaves, targets, _ = inputs(device, with_bias=True)
    leaves["hidden"] = leaves["hidden"][:0]
    result = run_loss(Head(softmax()), leaves, targets[:0], None)
    assert result.loss == 0
    assert [g.count_nonzero() for g in gradients_of(result.loss, leaves).values()] == [0, 0, 0]


def test_a_loss_that_hides_its_use_of_entropy_is_refused(device):
    leaves, targets, _ = inputs(device, with_bias=False)
    with pytest.raises(ValueError, match="trains_entropy"):
        run_loss(Head(Softmax()), leaves, targets, lambda part, logprob, entropy: entropy.sum())


def test_logits_exist_one_chunk_at_a_time_and_take_three_products():
    leaves, targets, _ = inputs("cpu", with_bias=False)
    head = Head(Softmax(), chunk_bytes=4 * VOCABULARY * 4)
    with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
        run_loss(head, leaves, targets, lambda part, logprob, _: logprob.sum()).loss.backward()
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes}
    assert (4, VOCABULARY) in shapes
    assert (TOKENS, VOCABULARY) not in shapes
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 3 * 3
