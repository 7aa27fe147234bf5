"""Shared prompts, the Triton kernels and torch.compile together must change no result."""

import subprocess
import sys

import pytest
import torch

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import GroupRequest, SampleRequest, TrainRequest
from paceline.workers.algorithms.advantages import group_advantages
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.kernels.gradient_sum import add_
from paceline.workers.rollout.decoding import Decoding
from paceline.workers.rollout.stop_strings import StopStrings
from tests.tiny import VOCABULARY
from tests.workers import reference
from tests.workers.batches import gradients, random_batch
from tests.workers.engine.test_trainer import make_trainer

pytestmark = pytest.mark.usefixtures("one_rank")
SPEC = GrpoSpec(group_size=4, kl_coef=0.05)
FAST = {
    "share_prompts": True,
    "kernels": "triton",
    "compile": True,
    "checkpointing": "selective",
    "token_budget": 64,
}
PLAIN = {"share_prompts": False, "kernels": "torch", "compile": False}


@torch.no_grad()
def record(model, step):
    """Draws real samples, and rewards them for their share of even ids."""
    generator = torch.Generator().manual_seed(step)
    prompts = [torch.randint(VOCABULARY, (3 + step + key,), generator=generator).tolist() for key in range(2)]
    batches, advantages = [], []
    for prompt in prompts:
        group = GroupRequest(key=0, prompt_ids=prompt, seeds=list(range(4 * step, 4 * step + 4)))
        request = SampleRequest(groups=[group], max_new_tokens=8, temperature=1)
        decoding = Decoding(model, request, range(15), StopStrings("", []))
        while decoding.unfinished:
            decoding.advance(version=0)
        batches.append(Batch.of_group(prompt, decoding.completions))
        rewards = [sum(i % 2 for i in done.ids) / len(done.ids) for done in decoding.completions]
        advantages += group_advantages(rewards, SPEC)
    batch = Batch.joined(batches)
    batch.tokens.advantage = batch.per_token(torch.tensor(advantages))
    batch.tokens.reference_logprob = batch.tokens.sampler_logprob
    return batch


@pytest.mark.parametrize("steps", [4, pytest.param(10, marks=pytest.mark.full)])
def test_recorded_batches_replay_the_same_and_compile_once(tiny, steps):
    folder = tiny("qwen3-tied")
    torch.compiler.reset()
    fast, plain = (make_trainer(folder, SPEC, OptimizerSpec(eps=1e-4), **path) for path in (FAST, PLAIN))
    model, lengths = reference.load(folder), set()
    fast.engine.warm_up(list(range(10, 20)))
    assert all(parameter.grad is None for parameter in fast.engine.parameters.values())
    for step in range(1, steps + 1):
        batch, request = record(model, step), TrainRequest(step=step, lr=1e-3)
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = fast.train(request, batch.clone())
        expected = plain.train(request, batch.clone())
        assert expected.grad_norm > 0.1
        assert actual.loss == pytest.approx(expected.loss, abs=1e-4)
        assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)
        assert actual.tokens_computed < expected.tokens_computed
        lengths.add(actual.tokens_computed)
    assert len(lengths) > steps / 2


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), pytest.param("bfloat16", 0.1, marks=pytest.mark.gpu)]
)
def test_gradients_match_transformers(tiny, precision, tolerance):
    folder, batch = tiny("qwen3-tied"), random_batch(groups=4)
    engine = make_trainer(folder, precision=precision, **FAST).engine
    engine.backward(batch, PolicyGradientLoss(SPEC, 0))
    model = reference.load(folder)
    expected = reference.gradients(model, reference.grpo_loss(model, batch, SPEC))
    reference.assert_same_tensors(gradients(engine), expected, tolerance)


@pytest.mark.parametrize("shape", [(64, 96), (101, 64)])
def test_gradient_sums_are_exact(device, shape):
    total, term = torch.randn(shape, device=device), torch.randn(shape, device=device).bfloat16()
    expected = total + term
    add_(total, term)
    assert torch.equal(total, expected)


@pytest.mark.gpu
def test_the_micro_batch_loop_never_waits_for_the_gpu(tiny):
    engine = make_trainer(tiny("qwen3-tied"), precision="bfloat16", **FAST).engine
    batch, loss = random_batch(groups=8), PolicyGradientLoss(SPEC, 0)
    engine.backward(batch, loss)  # Compiling does wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = engine._run(batch, batch.tokens.loss_weight != 0, engine._readout(loss), loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(rows) > 2


@pytest.mark.parametrize("tilings", [1, pytest.param(5, marks=pytest.mark.full)])
def test_every_kernel_compiles_for_real_gpus(pytestconfig, tilings):
    command = [sys.executable, "-m", "tests.workers.build_kernels", str(tilings)]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
