"""Each rollout engine behind its gate, fed by a real trainer on two ranks."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from transformers import TopPLogitsWarper

from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.messages import TrainRequest
from paceline.workers.rollout.transformers_engine import TransformersEngine
from paceline.workers.sync.source import WeightSource
from paceline.workers.sync.transfer import SyncError
from tests.workers import reference
from tests.workers.engine.test_trainer import batch_at, make_trainer
from tests.workers.rollout.rig import STOP_IDS, Rig, gap

LONG_PROMPT = [3 + index % 90 for index in range(300)]  # more than two blocks of any prefix cache
TOLERANCE = 1e-4
_rank = {}  # the state of a trainer process


def _start_trainer(folder, parallel, update_group):
    _rank["trainer"] = make_trainer(folder, optimizer=OptimizerSpec(), parallel=parallel)
    _rank["source"] = WeightSource(_rank["trainer"].engine, update_group, dist.get_rank())


def _train(step, lr):
    _rank["trainer"].train(TrainRequest(step=step, lr=lr), batch_at(step))
    return {name: tensor.cpu().clone() for name, tensor in _rank["trainer"].engine.weights(torch.float32)}


def _publish(version):
    return _rank["source"].publish(version)


class TrainerRig(Rig):
    def __init__(self, folder, ranks, parallel):
        super().__init__(folder)
        self._ranks, self._parallel = ranks, parallel
        self.base = reference.load(folder)

    async def connect(self, update_group):
        await self._on_trainer(_start_trainer, self.folder, self._parallel, update_group)

    async def publish(self):
        return await self._on_trainer(_publish, self.version)

    async def train(self, lr=0.01):
        self.version += 1
        weights, state = await self._on_trainer(_train, self.version, lr), self.policy.state_dict()
        for stored in self.stored:
            stored.of(state[stored.tensor]).copy_(weights[stored.name])

    async def _on_trainer(self, function, *args):
        return (await asyncio.to_thread(self._ranks.run, function, *args))[0]


@pytest.fixture(scope="module")
def run():
    """vLLM's engine belongs to one event loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("transformers", "llama-biased", "fsdp", 1), id="transformers"),
        pytest.param(("transformers", "qwen3_moe", "tensor", 1), id="transformers-experts"),
        pytest.param(("vllm", "qwen3-tied", "fsdp", 1), id="vllm", marks=pytest.mark.vllm),
        pytest.param(
            ("vllm", "qwen3_moe", "expert", 2),
            id="vllm-two-ranks-experts",
            marks=[pytest.mark.vllm, pytest.mark.full],
        ),
        pytest.param(
            ("vllm", "llama", "tensor", 2), id="vllm-two-ranks", marks=[pytest.mark.vllm, pytest.mark.full]
        ),
    ],
)
def rig(request, run, tiny, two_ranks, device):
    engine, variant, layout, tensor = request.param
    rig = TrainerRig(tiny(variant), two_ranks, ParallelSpec(**{layout: 2}))
    with rig.serving(run, engine, device, tensor, shared=tensor == 1):
        yield rig


def test_top_p_draws_from_the_tokens_that_transformers_keeps_and_no_others(run, rig):
    prompt = torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        kept = TopPLogitsWarper(0.4)(prompt, rig.policy(prompt).logits[:, -1] / 2)[0].isfinite()
    (batch,) = run(rig.sample(prompt.tolist(), seeds=range(384), tokens=1, temperature=2, top_p=0.4))
    drawn = {ids[0] for ids in batch.completion_ids()}
    assert 1 < len(drawn) < len(kept) / 2
    assert drawn == set(kept.nonzero()[:, 0].tolist())


def test_logprobs_are_those_of_the_tempered_distribution(run, rig):
    for batch in run(rig.sample([[5, 6, 7], [8], list(range(20, 45))], temperature=0.5)):
        assert gap(batch, rig.policy, temperature=0.5).max() < TOLERANCE < gap(batch, rig.policy).max()


def test_tokens_are_drawn_from_that_whole_distribution(run, rig):
    (batch,) = run(rig.sample([[5, 6, 7]], seeds=range(1000), tokens=1, temperature=0.7))
    with torch.no_grad():
        expected = (rig.policy(torch.tensor([[5, 6, 7]])).logits[0, -1] / 0.7).softmax(0)
    order = expected.argsort(descending=True)
    drawn = batch.tokens.ids.bincount(minlength=len(expected)) / 1000
    assert (drawn[order].cumsum(0) - expected[order].cumsum(0)).abs().max() < 0.06  # Kolmogorov-Smirnov, 0.2%


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(run, rig):
    (alone,) = run(rig.sample([[5, 6, 7]], seeds=[11]))
    _, among = run(rig.sample([list(range(20, 45)), [5, 6, 7]], seeds=[10, 11]))
    assert alone.completion_ids()[0] == among.completion_ids()[1] != among.completion_ids()[0]


def test_a_stop_token_is_kept_and_a_capped_sample_gets_none(run, rig):
    (batch,) = run(rig.sample([[5, 6, 7]], seeds=range(48), tokens=30, temperature=2))
    assert 0 < batch.truncated.sum() < 48
    for ids, truncated in zip(batch.completion_ids(), batch.truncated, strict=True):
        assert not set(STOP_IDS) & set(ids[:-1])
        assert (len(ids) == 30 and ids[-1] not in STOP_IDS) if truncated else ids[-1] in STOP_IDS


def test_after_each_sync_a_cached_prompt_follows_the_trainer_and_leaves_the_base(run, rig, device):
    run(rig.sample([LONG_PROMPT]))
    for _ in range(5):
        run(rig.train())
        if device == "cuda":
            run(rig.replica.sleep())
        proof = run(rig.sync())
        (batch,) = run(rig.sample([LONG_PROMPT]))
        assert proof.tensors == len(rig.stored) + rig.policy.config.tie_word_embeddings
        assert gap(batch, rig.policy).max() < TOLERANCE
        assert gap(batch, rig.base).mean() > 0.1
        assert_close(batch.tokens.policy_version, torch.full_like(batch.tokens.policy_version, rig.version))


@pytest.mark.parametrize("wake_cache", [True, False])
def test_a_sleeping_sampler_can_leave_its_cache_asleep_until_the_proof(run, rig, wake_cache):
    engine = getattr(rig.replica.engine, "llm", None)
    run(rig.sample([LONG_PROMPT]))
    run(rig.replica.sleep())
    run(rig.train())
    proof = run(rig.receive(wake_cache))
    assert not engine or run(engine.is_sleeping()) != wake_cache
    run(rig.replica.wake_cache())
    rig.replica.verify(proof)
    (batch,) = run(rig.sample([LONG_PROMPT]))
    assert gap(batch, rig.policy).max() < TOLERANCE
    assert batch.tokens.policy_version.unique().tolist() == [rig.version]


def test_a_withheld_tensor_fails_the_sync_by_name_and_nothing_is_served(run, rig):
    has_experts = any(stored.expert for stored in rig.stored)
    name = f"model.layers.1.{'mlp.experts.2.up_proj' if has_experts else 'self_attn.k_proj'}.weight"

    async def scenario():
        await rig.train(lr=1e-6)
        await rig.withhold(name)
        with pytest.raises(SyncError, match=f"differs from the trainer's in {name}$"):
            await rig.sync()
        waiting = asyncio.create_task(rig.sample([[5, 6]]))
        assert not (await asyncio.wait([waiting], timeout=1))[0]
        await rig.withhold(None)
        await rig.sync()
        assert (await waiting)[0].tokens.policy_version.unique().tolist() == [rig.version]

    run(scenario())


def test_a_stale_copy_of_the_head_fails_the_probe(run, rig, device):
    if isinstance(rig.replica.engine, TransformersEngine) or device == "cuda":
        pytest.skip("only vLLM on a CPU keeps such a copy")
    engine = rig.replica.engine.llm
    run(rig.train())
    run(engine.collective_rpc("set_faults", args=(None, False)))
    with pytest.raises(SyncError, match="has the trainer's weights, but"):
        run(rig.sync())
    run(engine.collective_rpc("set_faults"))
    run(rig.sync())


def test_weights_change_under_requests_in_flight_and_each_token_knows_its_version(run, rig):
    async def scenario():
        before = {name: tensor.clone() for name, tensor in rig.policy.state_dict().items()}
        await rig.train()
        sampling = asyncio.create_task(rig.sample([[5, 6, 7]], seeds=range(8), tokens=500, temperature=0.5))
        if not isinstance(rig.replica.engine, TransformersEngine):
            await rig.sample([[5]], tokens=1)  # Once this is back, the others have begun.
        await asyncio.sleep(0.05)
        await rig.sync()
        return before, (await sampling)[0]

    before, batch = run(scenario())
    old = reference.load(rig.policy.name_or_path)
    old.load_state_dict(before)
    is_new = batch.tokens.policy_version == rig.version
    assert batch.tokens.policy_version.unique().tolist() == [rig.version - 1, rig.version]
    assert gap(batch, rig.policy, 0.5)[is_new].max() < 10 * TOLERANCE
    assert gap(batch, old, 0.5)[~is_new].max() < 10 * TOLERANCE


@pytest.mark.vllm
def test_a_request_that_vllm_fails_names_the_cause():
    from vllm.v1.engine.exceptions import EngineGenerateError

    from paceline.workers.rollout.vllm_engine.engine import VllmEngine

    async def generate(*_, **__):
        yield
        raise EngineGenerateError from KeyError("pixels")

    engine = object.__new__(VllmEngine)
    engine.llm = SimpleNamespace(generate=generate)
    with pytest.raises(RuntimeError, match=r"KeyError\('pixels'\)"):
        asyncio.run(engine._generate([1, 2], None))
