"""The probe of a mixture of experts in bfloat16, whose routing flips with rounding."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline.protocol.batch import Batch
from paceline.protocol.messages import ExpectedWeights
from paceline.workers.engine.engine import Engine
from paceline.workers.sync.source import WeightSource
from paceline.workers.sync.transfer import SyncError
from paceline.workers.sync.verification import verify_weights
from tests.workers.batches import engine_setup

TOKENS = 24


def verify(gaps, noise):
    expected = ExpectedWeights(version=1, checksums={}, probe_logprobs=[0.0] * TOKENS, probe_noise=noise)
    return verify_weights(expected, [], gaps, "bfloat16").probe_gap


def test_flipped_tokens_and_a_models_own_noise_pass():
    flipped = [4.0] * 3 + [0.03] * (TOKENS - 3)
    assert verify(flipped, noise=0.01) == pytest.approx(0.526, abs=1e-3)
    assert verify([0.4] * TOKENS, noise=0.2) == pytest.approx(0.4)
    with pytest.raises(SyncError, match=r"at most 0\.25"):
        verify(flipped, noise=None)  # A dense model has no such excuse.


@pytest.mark.parametrize(
    ("gaps", "noise", "message"),
    [
        ([0.2] * TOKENS, 0.03, "different models"),
        ([math.nan] + [0.0] * (TOKENS - 1), 0.03, "differ by nan"),
        ([0.0] * (TOKENS - 1) + [math.inf], 0.03, "differ by nan"),
        ([2.0] * TOKENS, 2.0, "set precision: float32"),
    ],
)
def test_no_noise_hides_a_wrong_model(gaps, noise, message):
    with pytest.raises(SyncError, match=message):
        verify(gaps, noise)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("variant", ["qwen3_moe", "mixtral"])
def test_transformers_passes_against_the_trainer_unless_its_routers_are_wrong(tiny, variant):
    source = WeightSource.__new__(WeightSource)  # No receiver is needed.
    source._engine = Engine(engine_setup(tiny(variant), precision="bfloat16"), trainable=True)
    sound, wrong = (AutoModelForCausalLM.from_pretrained(tiny(variant), dtype="bfloat16") for _ in range(2))
    for name, weight in wrong.state_dict().items():
        if name.endswith(".gate.weight"):
            weight.copy_(weight.roll(1, 0))

    def check(model):
        logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(1)
        verify_weights(expected, [], logprobs.gather(1, ids[1:, None])[:, 0].tolist(), "bfloat16")

    for seed in range(8):
        ids = torch.randint(3, 90, (TOKENS + 1,), generator=torch.Generator().manual_seed(seed))
        source._probe, source._noise = Batch.from_token_ids(ids[:1].tolist(), [ids[1:].tolist()]), None
        logprobs = source._score_probe(1)
        assert source._noise > 0
        assert source._score_probe(2) == logprobs  # No disturbance is left behind.
        expected = ExpectedWeights(
            version=1, checksums={}, probe_logprobs=logprobs, probe_noise=source._noise
        )
        check(sound)
        with pytest.raises(SyncError):
            check(wrong)
