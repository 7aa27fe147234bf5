"""The trainer sends each token to the experts that sampled it, and still trains the routers."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from paceline.protocol.batch import Batch, Routes
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.hf.routers import REPLAYED_ARCHITECTURES
from paceline.workers.hf.shape import ModelShape
from paceline.workers.rollout.decoding import Decoding
from paceline.workers.rollout.route_recorder import RouteRecorder
from paceline.workers.rollout.stop_strings import StopStrings
from tests.tiny import save_flipping
from tests.tiny_published import save_published
from tests.workers import reference
from tests.workers.batches import engine_setup, random_batch
from tests.workers.engine.test_layouts import SPEC, passes

pytestmark = pytest.mark.usefixtures("one_rank")
PUBLISHED_FORMS = {"gemma4": "gemma4-experts", "llama4": "llama4"}


def with_experts(routes, layer, router, _inputs, output):
    """Each family's weights are written out here. `routes` holds those of the sample that is running."""
    kind, given = type(router).__name__, routes[0][:, layer]
    if kind == "Llama4Router":
        logits = output[1]
        experts = given.where(given >= 0, output[0].topk(router.top_k).indices)
        return torch.zeros_like(logits).scatter(1, experts, logits.gather(1, experts).sigmoid()), logits
    logits, experts = output[0], given.where(given >= 0, output[2])
    if kind == "Gemma4TextRouter":
        weights = logits.gather(1, experts).log().softmax(1) * router.per_expert_scale[experts]
    elif hasattr(router, "routed_scaling_factor"):
        weights = logits.sigmoid().gather(1, experts).double()
        weights = weights / weights.sum(1, keepdim=True) * router.routed_scaling_factor
    elif getattr(router, "norm_topk_prob", True):
        weights = logits.gather(1, experts).softmax(1)
    else:
        weights = logits.softmax(1).gather(1, experts)
    return logits, weights, experts


def assert_replays(on, folder, layout="", **settings):
    """The routes are random, so nearly all differ from the routers' own. Every fifth token's are unknown."""
    model, batch = reference.load(folder).double(), random_batch(groups=5)
    model.set_experts_implementation("eager")
    shape, routers = ModelShape.of(model.config), reference.routers(model)
    generator = torch.Generator().manual_seed(0)

    def random_routes(tokens):
        scores = torch.rand(tokens, len(routers), shape.experts, generator=generator)
        routes = scores.topk(shape.active_experts).indices.to(torch.int8)
        routes[::5] = -1
        return routes

    batch.routes = Routes(
        prompts=random_routes(len(batch.prompt_ids)), tokens=random_routes(len(batch.tokens))
    )
    waiting = [routes for _, routes in reference.routed_samples(batch)] * 2
    for layer, router in enumerate(routers):
        router.register_forward_hook(partial(with_experts, waiting, layer))
    model.register_forward_hook(lambda *_: waiting.__delitem__(0))
    logprob, loss = reference.scores(model, batch)[0].float(), reference.grpo_loss(model, batch, SPEC)
    loss.backward()
    expected = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    settings["replays_routes"] = True
    for scores, done, actual in on(layout, passes, folder, batch, PolicyGradientLoss(SPEC, 0), settings):
        assert_close(scores.logprob, logprob, atol=1e-4, rtol=0)
        assert done.loss == pytest.approx(loss.item(), abs=1e-4)
        reference.assert_same_tensors({name: actual[name] for name in expected}, expected, 2e-4)


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name not in ("qwen3_moe", "deepseek_v3")))
        for name in REPLAYED_ARCHITECTURES
    ],
)
def test_the_gradient_is_that_of_float64_with_the_same_routes(on, tiny, tmp_path, architecture):
    form = PUBLISHED_FORMS.get(architecture)
    assert_replays(on, save_published(tmp_path, form) if form else tiny(architecture), checkpointing="full")


@pytest.mark.parametrize(
    ("layout", "variant", "checkpointing"),
    [
        ("pipeline=2 expert=2", "qwen3_moe", "full"),
        ("tensor=2 context=2", "qwen3_moe-mixed", "selective"),
        pytest.param("fsdp=2", "gpt_oss", "selective", marks=pytest.mark.full),
    ],
)
def test_each_rank_replays_its_own_tokens_and_layers(on, tiny, layout, variant, checkpointing):
    assert_replays(on, tiny(variant), layout, checkpointing=checkpointing)


def sampled(folder, dtype, versions=(0,) * 24):
    """The transformers rollout engine's decoding computes its cache again at each new version."""
    model = reference.load(folder).to(dtype)
    prompts = [list(range(10, 30)), [5, 6, 7], [8]]
    groups = [GroupRequest(key=0, prompt_ids=prompt, seeds=range(4)) for prompt in prompts]
    request = SampleRequest(groups=groups, max_new_tokens=len(versions), temperature=1, wants_routes=True)
    decoding = Decoding(model, request, range(2, 100, 20), StopStrings(folder, ()))
    recorder = RouteRecorder(model, ModelShape.of(model.config)) if reference.routers(model) else None
    for version in versions:
        if decoding.unfinished:
            decoding.advance(version, recorder)
    return Batch.joined(
        [Batch.of_group(prompt, decoding.completions[4 * n : 4 * n + 4]) for n, prompt in enumerate(prompts)]
    )


def test_the_transformers_engine_records_each_tokens_experts(tiny):
    batch = sampled(tiny("deepseek_v3"), torch.float32, versions=[0, 0, 0, 1, 1, 2, 2, 2])
    assert 0 < batch.truncated.sum() < 12
    reference.assert_own_routes(batch, reference.load(tiny("deepseek_v3")))


def test_replay_brings_a_flipping_routers_gap_down_to_a_dense_models(tiny, tmp_path):
    def gap(folder, batch):
        engine = Engine(engine_setup(folder, precision="bfloat16", replays_routes=True), trainable=False)
        return (engine.score(batch).logprob - batch.tokens.sampler_logprob).abs().mean().item()

    flipping = save_flipping(tmp_path)
    batch, dense = (
        sampled(flipping, torch.bfloat16),
        gap(tiny("qwen3"), sampled(tiny("qwen3"), torch.bfloat16)),
    )
    assert gap(flipping, batch) < 1.5 * dense < gap(flipping, batch.as_sampled()) / 2
