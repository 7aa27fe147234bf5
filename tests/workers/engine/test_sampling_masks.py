"""Under top-k and top-p, the trainer scores the distribution that the rollout engine drew from."""

import numpy as np
import pytest
import torch

from paceline.protocol.batch import SamplingMasks
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.head.chunked import Head
from paceline.workers.engine.head.softmax import Softmax, TruncatedSoftmax
from paceline.workers.rollout.decoding import Decoding
from paceline.workers.rollout.stop_strings import StopStrings
from tests.tiny import VOCABULARY
from tests.workers import reference
from tests.workers.batches import random_batch
from tests.workers.engine.test_layouts import SPEC, assert_matches_transformers, passes

pytestmark = pytest.mark.usefixtures("one_rank")


def test_both_sides_renormalize_over_the_two_likeliest_tokens(tiny):
    logits, group = torch.tensor([[2.0, 1.0, 0.0]]), GroupRequest(key=0, prompt_ids=[1], seeds=[0])
    request = SampleRequest(groups=[group], max_new_tokens=1, temperature=1, top_k=2)
    decoding = Decoding(reference.load(tiny()), request, (), StopStrings(tiny(), ()))
    decoding._prefill = lambda: (logits.clone(), [0])
    decoding.advance(version=0)
    (sample,) = decoding.completions
    assert (sample.ids, sample.sampling_masks[0].tolist()) == ([0], [0, 1])
    masks = SamplingMasks.of(sample.sampling_masks).padded(torch.tensor([0]))
    targets = TruncatedSoftmax.columns(torch.tensor(sample.ids), masks)
    trained, _ = Head(TruncatedSoftmax(whole=Softmax())).scores(torch.ones(1, 1), logits.T, None, targets)
    assert [*sample.logprobs, trained.item()] == pytest.approx([-0.3133, -0.3133], abs=5e-5)


@pytest.mark.parametrize(
    ("layout", "variant"), [("", "gemma2"), ("tensor=2", "qwen3"), ("context=2", "llama")]
)
def test_logprobs_entropies_and_gradients_are_those_of_masked_logits(on, tiny, layout, variant):
    batch, draw = random_batch(groups=4), np.random.default_rng(0)
    others = (draw.choice(VOCABULARY, draw.integers(0, 9), replace=False) for _ in batch.tokens.ids)
    batch.sampling_masks = SamplingMasks.of(list(map(np.union1d, others, batch.tokens.ids.tolist())))
    results = on(layout, passes, tiny(variant), batch, PolicyGradientLoss(SPEC, 0), {})
    assert_matches_transformers(results, tiny(variant), batch)
