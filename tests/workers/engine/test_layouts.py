"""Every layout is held against transformers in one process, on uneven rows with shared prompts."""

import pytest
import torch
from torch.testing import assert_close

from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.messages import TrainRequest
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.engine.parallel.shards import local
from tests.workers import reference
from tests.workers.batches import engine_setup, gradients, of_all_stages, random_batch
from tests.workers.engine.test_engine import GivenLoss
from tests.workers.engine.test_trainer import LR, batch_at, make_trainer

pytestmark = pytest.mark.usefixtures("one_rank")
SPEC = GrpoSpec(kl_coef=0.1, entropy_coef=0.2)
CASES = [
    ("replicate=2", "llama"),
    ("tensor=2", "llama-biased"),
    ("tensor=2", "qwen3-tied"),
    ("tensor=2", "qwen3_moe-mixed"),
    ("context=2", "mistral"),
    ("pipeline=2", "llama"),
    ("pipeline=2", "qwen2"),
    ("expert=2", "qwen3_moe"),
    ("fsdp=2", "qwen3_moe"),
    ("fsdp=2 replicate=2", "qwen3-tied"),
    ("fsdp=2 tensor=2", "qwen2"),
    ("fsdp=2 tensor=2", "qwen3"),
    ("pipeline=2 context=2", "qwen3-tied"),
    ("fsdp=4 expert=2", "qwen3_moe"),
    ("fsdp=4", "qwen3_moe-unrouted"),  # fewer experts than ranks
    ("fsdp=4 expert=2", "qwen3_moe-unrouted"),
    ("context=4", "qwen3"),
    ("tensor=2 context=2", "qwen2"),
    ("pipeline=2 tensor=2", "qwen3-tied"),
    ("pipeline=2 fsdp=2", "llama-tied"),
    ("pipeline=2 expert=2", "qwen3_moe-mixed"),
    ("replicate=2 expert=2", "qwen3_moe"),
    ("tensor=2 expert=4", "qwen3_moe"),
    ("context=2 fsdp=2 expert=2", "qwen3_moe"),
    ("pipeline=4", "qwen3-deep"),
]


def passes(folder, batch, loss, settings, layout):
    setup = engine_setup(folder, parallel=layout, **{"token_budget": 32} | settings)
    scores, engine = Engine(setup, trainable=False).score(batch), Engine(setup, trainable=True)
    engine.warm_up(list(range(10, 20)))
    return scores, engine.backward(batch, loss), gradients(engine)


def assert_matches_transformers(results, folder, batch, spec=SPEC, tolerance=1e-4):
    model = reference.load(folder)
    logprob, entropy = reference.scores(model, batch)
    loss = reference.grpo_loss(model, batch, spec)
    expected, mask = reference.gradients(model, loss), batch.tokens.loss_mask
    for scores, done, actual in results:
        for each in (scores, done.scores):
            assert_close(each.logprob, logprob * mask, atol=tolerance, rtol=0)
            assert_close(each.entropy, entropy * mask, atol=tolerance, rtol=0)
        assert done.loss == pytest.approx(loss.item(), abs=tolerance)
        reference.assert_same_tensors(actual, expected, tolerance)


@pytest.mark.parametrize(("layout", "variant"), CASES)
def test_logprobs_loss_and_gradients_are_those_of_one_process(on, tiny, layout, variant):
    batch = random_batch(groups=7)
    assert_matches_transformers(
        on(layout, passes, tiny(variant), batch, PolicyGradientLoss(SPEC, 0), {}), tiny(variant), batch
    )


@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        ("pipeline=2 context=2", "qwen3-tied"),
        ("fsdp=2 tensor=2", "llama"),
        ("fsdp=4 expert=4", "qwen3_moe"),
        ("pipeline=4", "qwen3-deep"),
    ],
)
def test_one_short_sample_leaves_ranks_idle_and_none_hangs(on, tiny, layout, variant):
    batch, spec = random_batch(groups=1, size=1, prompt=(3, 3), completion=(1, 1)), GrpoSpec(kl_coef=0.1)
    results = on(layout, passes, tiny(variant), batch, PolicyGradientLoss(spec, 0), {})
    assert_matches_transformers(results, tiny(variant), batch, spec)


@pytest.mark.parametrize(
    ("layout", "variant", "settings"),
    [
        ("fsdp=2", "qwen3-tied", {"checkpointing": "full", "reshard_after_forward": False}),
        ("fsdp=2", "qwen3-tied", {"checkpointing": "selective", "cpu_offload": True}),
        ("tensor=2 context=2", "qwen3", {"checkpointing": "selective"}),
        ("fsdp=4 expert=2", "qwen3_moe", {"checkpointing": "full"}),
        ("tensor=2", "qwen3_moe", {"checkpointing": "selective"}),
        ("pipeline=2 fsdp=2", "qwen3-tied", {"checkpointing": "full", "reshard_after_forward": True}),
    ],
)
def test_no_memory_setting_changes_the_gradient(on, tiny, layout, variant, settings):
    batch = random_batch(groups=7)
    results = on(layout, passes, tiny(variant), batch, PolicyGradientLoss(SPEC, 0), settings)
    assert_matches_transformers(results, tiny(variant), batch)


@pytest.mark.parametrize(("layout", "variant"), [("tensor=2", "qwen2"), ("context=2", "qwen3-tied")])
def test_the_triton_kernels_work_on_shards(on, tiny, layout, variant):
    batch, spec = random_batch(groups=2), GrpoSpec(kl_coef=0.1)
    results = on(
        layout,
        passes,
        tiny(variant),
        batch,
        PolicyGradientLoss(spec, 0),
        {"kernels": "triton", "token_budget": 64},
    )
    assert_matches_transformers(results, tiny(variant), batch, spec)


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        ("fsdp=2", "qwen3"),
        ("tensor=2", "qwen3-tied"),
        ("context=2", "llama"),
        ("pipeline=2", "qwen3-tied"),
        ("expert=2", "qwen3_moe"),
    ],
)
def test_compiled_blocks_work_under_each_layout(on, tiny, layout, variant):
    batch, fast = random_batch(groups=4), {"kernels": "triton", "compile": True, "checkpointing": "selective"}
    results = on(layout, passes, tiny(variant), batch, PolicyGradientLoss(SPEC, 0), fast)
    assert_matches_transformers(results, tiny(variant), batch)


@pytest.mark.parametrize(
    ("layout", "variant"),
    [("expert=2", "qwen3_moe-unrouted"), ("tensor=2", "qwen3-tied"), ("pipeline=2", "qwen3-tied")],
)
def test_bfloat16_stays_near_float32(on, tiny, layout, variant):
    """Every token takes every expert here: rounding would otherwise send a few to another one."""
    batch, fast = random_batch(groups=7), {"kernels": "triton"} if torch.cuda.is_available() else {}
    model = reference.load(tiny(variant))
    expected = reference.gradients(model, reference.grpo_loss(model, batch, SPEC))
    for _, _, actual in on(
        layout, passes, tiny(variant), batch, PolicyGradientLoss(SPEC, 0), {"precision": "bfloat16"} | fast
    ):
        reference.assert_same_tensors(actual, expected, tolerance=0.1)


class WholeSamples(GivenLoss):
    """It squares each sample's summed log-probs, which no sum over parts of a sample can give."""

    def __call__(self, logprob, entropy, tokens, samples):
        return logprob.new_zeros(int(samples.max()) + 1).index_add(0, samples, logprob).square().sum() / 1000


@pytest.mark.parametrize("layout", ["pipeline=2 context=2", "tensor=2 context=2"])
def test_a_sequence_level_loss_is_given_whole_samples(on, tiny, layout):
    folder, batch, loss = tiny("qwen3-tied"), random_batch(groups=4), WholeSamples("sequence")
    model = reference.load(folder)
    value = loss(
        reference.scores(model, batch)[0], None, None, torch.repeat_interleave(batch.completion_lengths)
    )
    expected = reference.gradients(model, value)
    for _, done, actual in on(layout, passes, folder, batch, loss, {}):
        assert done.loss == pytest.approx(value.item(), rel=1e-5)
        reference.assert_same_tensors(actual, expected)


def work(folder, layout):
    engine = Engine(engine_setup(folder, parallel=layout), trainable=True)
    done = engine.backward(random_batch(groups=8), PolicyGradientLoss(SPEC, 0))
    return done.tokens, done.flops, sum(local(tensor).numel() for tensor in engine.store.tensors())


@pytest.mark.parametrize("layout", ["pipeline=2 context=2", "fsdp=2 tensor=2", "fsdp=4", "fsdp=4 expert=2"])
def test_work_is_counted_once_and_each_rank_holds_its_share_of_the_model(on, tiny, layout):
    folder = tiny("qwen3_moe-unrouted")  # with two experts
    *counts, size = work(folder, ParallelSpec())
    for *own_counts, own_size in on(layout, work, folder):
        assert own_counts == counts
        assert own_size < 0.26 * size


def train(folder, steps, load, save, settings, layout):
    """Returns the gradient norms, the weights as a sync would send them, and the optimizer's state."""
    trainer, norms = make_trainer(folder, parallel=layout, token_budget=32, **settings), []
    if load:
        trainer.load(load)
    for step in steps:
        norms.append(trainer.train(TrainRequest(step=step, lr=LR), batch_at(step)).grad_norm)
    if save:
        trainer.save(save)
    torch.use_deterministic_algorithms(False)
    weights = {name: tensor.cpu().clone() for name, tensor in trainer.engine.weights(torch.float32)}
    return norms, weights | of_all_stages(trainer.optimizer.state())


@pytest.mark.parametrize(
    ("first", "then", "variant"),
    [
        ("fsdp=2 tensor=2", "pipeline=2 context=2", "qwen3-tied"),
        ("pipeline=2", "fsdp=2 replicate=2", "qwen2"),
        ("fsdp=4 expert=2", "pipeline=2 tensor=2", "qwen3_moe"),
        ("fsdp=4 expert=2", "fsdp=4", "qwen3_moe-unrouted"),
    ],
)
def test_a_checkpoint_of_one_layout_resumes_under_another(on, tiny, tmp_path, first, then, variant):
    norms, expected = train(tiny(variant), [1, 2, 3, 4, 5], None, None, {}, ParallelSpec())
    early, _ = on(first, train, tiny(variant), [1, 2], None, tmp_path, {})[0]
    for late, actual in on(then, train, tiny(variant), [3, 4, 5], tmp_path, None, {}):
        assert early + late == pytest.approx(norms, rel=1e-4)
        reference.assert_same_tensors(actual, expected, tolerance=1e-3)


@pytest.mark.parametrize(
    ("layout", "variant"), [("tensor=2 expert=4", "qwen3_moe"), ("pipeline=2 context=2", "qwen3-tied")]
)
def test_deterministic_runs_are_bit_identical(on, tiny, layout, variant):
    first, second = (
        on(layout, train, tiny(variant), [1, 2], None, None, {"deterministic": True})[0] for _ in "ab"
    )
    assert first[0] == second[0]
    reference.assert_same_tensors(first[1], second[1], tolerance=0)


def train_with_offload(folder, checkpoint, settings, layout):
    trainer = make_trainer(folder, parallel=layout, token_budget=32, **settings)
    for step in (1, 2):
        trainer.train(TrainRequest(step=step, lr=LR), batch_at(step))
        trainer.offload_optimizer()
        trainer.offload_weights()
        held = [*trainer.engine.store.tensors(), *trainer.optimizer.moments()]
        assert not any(local(tensor).untyped_storage().nbytes() for tensor in held)
    trainer.save(checkpoint)
    resumed = make_trainer(folder, parallel=layout, token_budget=32, offloads=True, **settings)
    resumed.offload_weights()
    resumed.load(checkpoint)
    resumed.train(TrainRequest(step=3, lr=LR), batch_at(3))
    return {name: tensor.cpu().clone() for name, tensor in resumed.engine.weights(torch.float32)}


def test_offloading_frees_weights_and_moments_and_changes_no_result(on, tiny, tmp_path):
    folder, half = tiny("qwen3-tied"), {"precision": "bfloat16"}
    alone = train_with_offload(folder, tmp_path / "1", half, ParallelSpec())
    split = on("fsdp=2", train_with_offload, folder, tmp_path / "2", {})[0]
    for actual, settings, tolerance in ((alone, half, 0.01), (split, {}, 1e-4)):
        _, expected = train(folder, [1, 2, 3], None, None, settings, ParallelSpec())
        reference.assert_same_tensors(actual, {name: expected[name] for name in actual}, tolerance)
