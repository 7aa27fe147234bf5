import time
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import TrainerSetup, TrainRequest
from paceline.workers.engine.state import storage
from paceline.workers.engine.state.optimizer import learning_rate
from paceline.workers.trainer import Trainer
from tests.workers import reference
from tests.workers.batches import engine_setup, random_batch, whole

pytestmark = pytest.mark.usefixtures("one_rank")
SPEC = GrpoSpec(kl_coef=0.1)
# A large epsilon keeps Adam from hiding the gradient's scale, and from blowing up its rounding.
ADAMW = OptimizerSpec(betas=(0.8, 0.9), eps=1e-2, weight_decay=0.1, max_grad_norm=0.5)
LR = 0.01


def make_trainer(folder, algorithm=SPEC, optimizer=ADAMW, offloads=False, **settings):
    engine = engine_setup(folder, **settings)
    return Trainer(
        TrainerSetup(engine=engine, algorithm=algorithm, optimizer=optimizer, offloads_optimizer=offloads)
    )


def batch_at(step):
    batch = random_batch(seed=step, groups=4)
    batch.tokens.policy_version += step - 1
    return batch


def train(folder, steps, algorithm=SPEC, load=None, save=None):
    """Returns each step's result, then the weights and the optimizer's state."""
    trainer = make_trainer(folder, algorithm)
    if load:
        trainer.load(load)
    results = [trainer.train(TrainRequest(step=step, lr=LR), batch_at(step)) for step in steps]
    if save:
        trainer.save(save)
    return results, whole(trainer.engine.parameters), whole(trainer.optimizer.state())


def plain_training(folder, steps, spec):
    """Returns the mean gradient norm of each step, and how far each weight moved."""
    model, norms = reference.load(folder), []
    start = whole(dict(model.named_parameters()))
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, lr=LR, betas=ADAMW.betas, eps=ADAMW.eps)
    for batch in map(batch_at, steps):
        old = reference.scores(model, batch)[0].detach()
        part = batch.per_token(batch.group_of_samples()) % spec.minibatches
        for index in [*range(spec.minibatches)] * spec.epochs:
            reference.gradients(model, reference.grpo_loss(model, batch, spec, old, part == index))
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), ADAMW.max_grad_norm))
            adamw.step()
    return torch.tensor(norms).view(len(steps), -1).mean(1).tolist(), start, dict(model.named_parameters())


@pytest.mark.parametrize("spec", [SPEC, GrpoSpec(kl_coef=0.1, epochs=2, minibatches=2)], ids=["one", "four"])
def test_updates_match_plain_adamw_on_transformers(tiny, two_ranks, spec):
    norms, start, end = plain_training(tiny(), [1, 2], spec)
    assert min(norms) > ADAMW.max_grad_norm
    for results, weights, _ in (train(tiny(), [1, 2], spec), *two_ranks.run(train, tiny(), [1, 2], spec)):
        assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-4)
        assert (results[0].loss_metrics["clip_fraction"] > 0) == (spec.epochs > 1)
        moves = ({name: side[name].detach() - start[name] for name in start} for side in (weights, end))
        reference.assert_same_tensors(*moves, tolerance=1e-3)


def test_updates_below_bfloat16s_resolution_add_up_and_reach_the_forward_pass(tiny):
    trainer, name = make_trainer(tiny(), precision="bfloat16"), "model.norm.weight"
    before, scores = whole(trainer.engine.parameters)[name], trainer.engine.score(batch_at(1))
    trainer.train(TrainRequest(step=1, lr=1e-5), batch_at(1))
    assert 0 < (whole(trainer.engine.parameters)[name] - before).abs().max() < 2e-5
    trainer.train(TrainRequest(step=2, lr=0.1), batch_at(2))
    assert (trainer.engine.score(batch_at(1)).logprob - scores.logprob).abs().mean() > 0.1
    masters = {name: weight.bfloat16() for name, weight in whole(trainer.engine.parameters).items()}
    reference.assert_same_tensors(dict(trainer.engine.weights(torch.bfloat16)), masters, tolerance=0)


def test_an_on_policy_step_makes_no_pass_for_old_logprobs(tiny):
    trainer, passes = make_trainer(tiny()), []
    trainer.engine._model.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train(TrainRequest(step=1, lr=LR), batch_at(1))
    assert passes == [True]


def test_a_non_finite_gradient_changes_nothing_and_is_reported(tiny):
    trainer, poisoned = make_trainer(tiny()), batch_at(1)
    poisoned.tokens.advantage[3] = torch.inf
    result = trainer.train(TrainRequest(step=1, lr=LR), poisoned)
    assert (result.skipped, result.loss, result.grad_norm) == ("non_finite_gradient", None, None)
    assert trainer.train(TrainRequest(step=1, lr=LR), batch_at(1)).skipped is None
    reference.assert_same_tensors(whole(trainer.engine.parameters), train(tiny(), [1])[1], tolerance=1e-6)


def test_with_everything_masked_the_update_is_skipped_and_reported(tiny):
    trainer, batch = make_trainer(tiny()), batch_at(1)
    before = whole(trainer.engine.parameters)
    batch.tokens.loss_mask[:] = False
    result = trainer.train(TrainRequest(step=1, lr=LR), batch)
    assert (result.skipped, result.loss) == ("no_tokens", None)
    reference.assert_same_tensors(whole(trainer.engine.parameters), before, tolerance=0)


def test_dropped_tokens_are_not_in_the_divisor(tiny):
    batch = random_batch(groups=1, size=5, completion=(1, 1))
    batch.tokens.advantage[:] = -1
    batch.tokens.loss_mask[3:] = False
    assert make_trainer(tiny(), GrpoSpec()).train(TrainRequest(step=1, lr=LR), batch).loss == pytest.approx(1)


def test_a_checkpoint_of_two_ranks_resumes_on_one_and_on_two(tiny, two_ranks, tmp_path):
    _, weights, moments = train(tiny("qwen3"), [1, 2, 3, 4])
    two_ranks.run(train, tiny("qwen3"), [1, 2], SPEC, None, tmp_path)
    arguments = (tiny("qwen3"), [3, 4], SPEC, tmp_path)
    for _, resumed_weights, resumed_moments in (train(*arguments), *two_ranks.run(train, *arguments)):
        reference.assert_same_tensors(resumed_weights | resumed_moments, weights | moments, tolerance=1e-4)


@pytest.mark.parametrize(("minibatches", "stay_away"), [(1, True), (2, True), (4, False)])
def test_offloaded_moments_change_no_result_and_come_back_only_for_many_updates(
    tiny, monkeypatch, minibatches, stay_away
):
    # Most tensors then have several pieces.
    monkeypatch.setattr("paceline.workers.engine.state.optimizer._PIECE_VALUES", 1000)
    algorithm = SPEC.model_copy(update={"minibatches": minibatches})
    trainer = make_trainer(tiny(), algorithm, offloads=True)
    assert not any(each.untyped_storage().nbytes() for each in trainer.optimizer.moments())
    for step in (1, 2, 3):
        trainer.offload_optimizer()
        trainer.train(TrainRequest(step=step, lr=LR), batch_at(step))
        assert {each.untyped_storage().nbytes() == 0 for each in trainer.optimizer.moments()} == {stay_away}
    _, weights, state = train(tiny(), [1, 2, 3], algorithm)
    reference.assert_same_tensors(whole(trainer.engine.parameters), weights, tolerance=1e-5)
    reference.assert_same_tensors(whole(trainer.optimizer.state()), state, tolerance=1e-4)


def test_exported_weights_are_as_readable_as_any_other_file(tmp_path):
    (tmp_path / "config.json").touch()
    storage.write_safetensors([("weight", torch.ones(1))], tmp_path)
    storage.write_file([("weight", torch.ones(1))], tmp_path / "adapter.safetensors")
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_large_export_is_split_into_files_that_transformers_loads(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "EXPORT_SHARD_BYTES", 100_000)
    storage.write_safetensors(make_trainer(tiny("qwen3")).engine.weights(torch.float32), tmp_path)
    (tmp_path / "config.json").write_bytes((tiny("qwen3") / "config.json").read_bytes())
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    expected = load_file(tiny("qwen3") / "model.safetensors")
    reference.assert_same_tensors(reference.load(tmp_path).state_dict(), expected, tolerance=0)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1] * 6),
        ({"warmup_steps": 2}, [0.5, 1, 1, 1, 1, 1]),
        ({"warmup_ratio": 0.4}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"warmup_steps": 2, "schedule": "linear", "min_lr_ratio": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"warmup_steps": 6, "schedule": "cosine"}, [step / 6 for step in range(1, 7)]),
    ],
)
def test_learning_rates(settings, rates):
    spec = OptimizerSpec(lr=1, **settings)
    assert [learning_rate(spec, step, 6) for step in range(1, 7)] == pytest.approx(rates)


def test_cosine_decay_matches_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    scheduler = transformers.get_scheduler(
        "cosine_with_min_lr", optimizer, 0, 20, scheduler_specific_kwargs={"min_lr_rate": 0.1}
    )
    spec = OptimizerSpec(lr=3e-4, schedule="cosine", min_lr_ratio=0.1)
    expected = [3e-4 * scheduler.lr_lambdas[0](index) for index in range(20)]
    assert [learning_rate(spec, step, 20) for step in range(1, 21)] == pytest.approx(expected)


def short_of_memory(monkeypatch, trainer, fits):
    """The second row of any pass fails, after the first has added its gradient, unless the budget `fits`."""
    run = trainer.engine._pipeline.run

    def failing(rows):
        yield next(rows)
        if trainer.engine.setup.token_budget > fits:
            raise torch.OutOfMemoryError
        yield from rows

    monkeypatch.setattr(trainer.engine._pipeline, "run", lambda rows, *a, **k: run(failing(rows), *a, **k))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_running_out_of_memory_shrinks_the_budget_and_changes_no_update(tiny, monkeypatch, precision):
    budget, request = batch_at(1).longest, TrainRequest(step=1, lr=LR)
    roomy, cramped, hopeless = (
        make_trainer(tiny(), token_budget=budget * times, precision=precision) for times in (1, 4, 4)
    )
    short_of_memory(monkeypatch, cramped, fits=budget)
    results = [trainer.train(request, batch_at(1)) for trainer in (roomy, cramped)]
    assert [result.shrunk_budget for result in results] == [None, budget]
    assert results[0].grad_norm == pytest.approx(results[1].grad_norm, rel=1e-5)
    reference.assert_same_tensors(whole(cramped.engine.parameters), whole(roomy.engine.parameters), 1e-5)
    short_of_memory(monkeypatch, hopeless, fits=0)
    with pytest.raises(torch.OutOfMemoryError):
        hopeless.train(request, batch_at(1))


@pytest.mark.gpu
def test_a_real_shortage_of_gpu_memory_changes_no_update(tiny):
    batch, request = partial(random_batch, groups=128, completion=(100, 120)), TrainRequest(step=1, lr=LR)
    roomy, cramped = (make_trainer(tiny(), token_budget=65_536, kernels="triton") for _ in range(2))
    expected = roomy.train(request, batch())
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    limit = held + (expected.peak_memory_gib * 2**30 - held) / 2
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        result = cramped.train(request, batch())
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (expected.shrunk_budget, result.shrunk_budget < 65_536) == (None, True)
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=1e-4)
    reference.assert_same_tensors(whole(cramped.engine.parameters), whole(roomy.engine.parameters))


def save_behind_a_step(folder, target):
    trainer = make_trainer(folder)
    for step in (1, 2):
        trainer.train(TrainRequest(step=step, lr=LR), batch_at(step))
        trainer.begin_save(target / str(step))
    trainer.train(TrainRequest(step=3, lr=LR), batch_at(3))
    while not trainer.background.is_done():
        time.sleep(0.01)


def test_a_host_without_room_for_a_copy_saves_at_once(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("paceline.workers.engine.state.background_save.free_host_bytes", lambda: 1000)
    (trainer := make_trainer(tiny())).begin_save(tmp_path)
    assert (tmp_path / ".metadata").exists()
    assert not trainer.background._copies


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_background_save_holds_its_own_step_whatever_trains_meanwhile(tiny, two_ranks, tmp_path, ranks):
    (save_behind_a_step if ranks == 1 else partial(two_ranks.run, save_behind_a_step))(tiny(), tmp_path)
    for steps in ([1], [1, 2]):
        saved, trained = train(tiny(), [], load=tmp_path / str(steps[-1])), train(tiny(), steps)
        for part in (1, 2):
            reference.assert_same_tensors(saved[part], trained[part], tolerance=1e-3)


@pytest.mark.parametrize(
    ("spec", "tied", "skips"),
    [
        (GrpoSpec(kl_coef=0), [0, 3], True),
        (GrpoSpec(kl_coef=0, epochs=2, minibatches=2), [0, 2], True),  # One minibatch is all tied.
        (GrpoSpec(kl_coef=0.1), [0, 3], False),
    ],
)
def test_tied_groups_are_skipped_where_the_update_stays_the_same(tiny, monkeypatch, spec, tied, skips):
    def with_ties(step, untied=batch_at):
        batch = untied(step)
        batch.tokens.advantage[torch.isin(batch.per_token(batch.group_of_samples()), torch.tensor(tied))] = 0
        return batch

    (untied,), _, _ = train(tiny(), [1], spec)
    monkeypatch.setitem(globals(), "batch_at", with_ties)
    norms, start, end = plain_training(tiny(), [1, 2], spec)
    results, weights, _ = train(tiny(), [1, 2], spec)
    assert (results[0].tokens_computed < untied.tokens_computed) == skips
    assert [result.grad_norm for result in results] == pytest.approx(norms, rel=1e-4)
    moves = ({name: side[name].detach() - start[name] for name in start} for side in (weights, end))
    reference.assert_same_tensors(*moves, tolerance=1e-3)
