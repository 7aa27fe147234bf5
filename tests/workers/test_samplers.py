"""Each sampler behind its gate, fed by a real trainer on two ranks."""

import asyncio
import os
import uuid
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from protocol.job import OptimizerSpec
from protocol.messages import (
    GroupRequest,
    JoinSync,
    ModelSource,
    SampleRequest,
    SamplerSetup,
    SyncLink,
    TensorSpec,
    TrainRequest,
)
from services.controller.roles import VLLM_ENVIRONMENT
from tests.workers import reference
from tests.workers.batches import whole
from tests.workers.test_trainer import batch_at, make_trainer
from workers.model_shape import ModelShape
from workers.rendezvous import open_store
from workers.rollout.replica import Replica
from workers.rollout.transformers_sampler import TransformersSampler
from workers.sync.source import WeightSource
from workers.sync.transfer import SyncError

STOP_IDS = [2]
LONG_PROMPT = [3 + index % 90 for index in range(300)]  # more than two blocks of any prefix cache
_rank = {}  # the state of a trainer process


def _start_trainer(folder, link):
    _rank["trainer"] = make_trainer(folder, optimizer=OptimizerSpec())
    _rank["source"] = WeightSource(_rank["trainer"].engine, link, dist.get_rank())


def _train(step, lr):
    _rank["trainer"].train(TrainRequest(step=step, lr=lr), batch_at(step))
    return whole(_rank["trainer"].engine.parameters)


def _publish(version):
    return _rank["source"].publish(version)


class Rig:
    def __init__(self, replica, ranks, folder):
        self.replica, self._ranks, self.version = replica, ranks, 0
        self.base, self.policy = reference.load(folder), reference.load(folder)

    async def on_trainer(self, function, *args):
        return (await asyncio.to_thread(self._ranks.run, function, *args))[0]

    async def train(self, lr=0.01):
        self.version += 1
        self.policy.load_state_dict(await self.on_trainer(_train, self.version, lr), strict=False)

    async def receive(self):
        calls = (self.on_trainer(_publish, self.version), self.replica.receive_weights(self.version))
        return (await asyncio.gather(*calls))[0]

    async def sync(self):
        return self.replica.prove(await self.receive())

    async def sample(self, prompts, seeds=(1, 2), tokens=6, temperature=1.0):
        groups = [GroupRequest(key=key, prompt_ids=ids, seeds=list(seeds)) for key, ids in enumerate(prompts)]
        request = SampleRequest(groups=groups, max_new_tokens=tokens, temperature=temperature)
        finished = {key: batch async for part in self.replica.sample(request) for key, batch in part.items()}
        return [finished[key] for key in range(len(prompts))]

    async def withhold(self, name):
        from tests.workers.faulty_worker import Withholding

        sampler = self.replica.sampler
        if isinstance(sampler, TransformersSampler):
            sampler._receiver = Withholding(getattr(sampler._receiver, "receiver", sampler._receiver), name)
        else:
            await sampler.engine.collective_rpc("set_faults", args=(name,))


def start_sampler(setup):
    if setup.engine == "transformers":
        return TransformersSampler(setup)
    from workers.rollout.vllm_sampler import VllmSampler

    return VllmSampler(setup, extension="tests.workers.faulty_worker.FaultyLoader")


@pytest.fixture(scope="module")
def run():
    """vLLM's engine belongs to one event loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("transformers", "llama-biased", 1, "shared"), id="transformers"),
        pytest.param(("vllm", "qwen3-tied", 1, "shared"), id="vllm", marks=pytest.mark.vllm),
        pytest.param(("vllm", "llama", 2, "broadcast"), id="vllm-two-ranks", marks=pytest.mark.vllm),
    ],
)
def rig(request, run, tiny, two_ranks, device):
    engine, variant, tensor, way = request.param
    if tensor > 1 and device == "cuda" and torch.cuda.device_count() < tensor:
        pytest.skip("needs two GPUs")
    folder = tiny(variant)
    setup = SamplerSetup(
        model=ModelSource(name=str(folder)),
        engine=engine,
        device=device,
        precision="float32",
        tensor=tensor,
        max_length=512,
        max_sequences=64,
        cache_bytes=2**26,
        can_sleep=device == "cuda",
        stop_ids=STOP_IDS,
    )
    _store, address = open_store("127.0.0.1")
    shapes = ModelShape.of(reference.load(folder).config).tensors()
    link = SyncLink(
        address=address,
        transport="ipc" if way == "shared" else {"cpu": "gloo", "cuda": "nccl"}[device],
        receivers=tensor,
        tensors=[TensorSpec(name=name, shape=shape) for name, shape in shapes.items()],
        precision="float32",
        bucket_bytes=2**16,
        probe_ids=list(range(10, 30)),
        timeout=120,
    )

    async def start():
        rig = Rig(Replica(start_sampler(setup)), two_ranks, folder)
        stack.callback(lambda: run(rig.replica.sampler.close()))
        await asyncio.gather(
            rig.on_trainer(_start_trainer, folder, link),
            rig.replica.join_sync(JoinSync(link=link, first_receiver=0)),
        )
        await rig.sync()
        return rig

    local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_HOSTID": uuid.uuid4().hex}
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        for name, value in (VLLM_ENVIRONMENT | local | {"OMP_NUM_THREADS": "1"}).items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
        yield run(start())


def gap(batch, model, temperature=1.0):
    with torch.no_grad():
        return (batch.tokens.sampler_logprob - reference.scores(model, batch, temperature)[0]).abs()


@pytest.fixture
def tolerance(device):
    return 1e-2 if device == "cuda" else 1e-4  # vLLM's float32 attention rounds to TF32 on a GPU.


def test_logprobs_are_those_of_the_tempered_distribution(run, rig, tolerance):
    for batch in run(rig.sample([[5, 6, 7], [8], list(range(20, 45))], temperature=0.5)):
        assert gap(batch, rig.policy, temperature=0.5).max() < tolerance < gap(batch, rig.policy).max()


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


def test_after_each_sync_a_cached_prompt_follows_the_trainer_and_leaves_the_base(run, rig, device, tolerance):
    run(rig.sample([LONG_PROMPT]))
    for _ in range(3):
        run(rig.train())
        if device == "cuda":
            run(rig.replica.sleep())
        proof = run(rig.sync())
        (batch,) = run(rig.sample([LONG_PROMPT]))
        assert proof.tensors == len(rig.policy.state_dict())  # a tied head too
        assert gap(batch, rig.policy).max() < tolerance
        assert gap(batch, rig.base).mean() > 0.1
        assert_close(batch.tokens.policy_version, torch.full_like(batch.tokens.policy_version, rig.version))


def test_a_withheld_tensor_fails_the_sync_by_name_and_nothing_is_served(run, rig):
    name = "model.layers.1.self_attn.k_proj.weight"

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
    if isinstance(rig.replica.sampler, TransformersSampler) or device == "cuda":
        pytest.skip("only vLLM on a CPU keeps such a copy")
    engine = rig.replica.sampler.engine
    run(rig.train())
    run(engine.collective_rpc("set_faults", args=(None, False)))
    with pytest.raises(SyncError, match="has the trainer's weights, but"):
        run(rig.sync())
    run(engine.collective_rpc("set_faults"))
    run(rig.sync())


def test_weights_change_under_requests_in_flight_and_each_token_knows_its_version(run, rig, tolerance):
    async def scenario():
        before = {name: tensor.clone() for name, tensor in rig.policy.state_dict().items()}
        await rig.train()
        sampling = asyncio.create_task(rig.sample([[5, 6, 7]], seeds=range(8), tokens=500, temperature=0.5))
        if not isinstance(rig.replica.sampler, TransformersSampler):
            await rig.sample([[5]], tokens=1)  # Once this is back, the others have begun.
        await asyncio.sleep(0.05)
        await rig.sync()
        return before, (await sampling)[0]

    before, batch = run(scenario())
    old = reference.load(rig.policy.name_or_path)
    old.load_state_dict(before)
    is_new = batch.tokens.policy_version == rig.version
    assert batch.tokens.policy_version.unique().tolist() == [rig.version - 1, rig.version]
    assert gap(batch, rig.policy, 0.5)[is_new].max() < 10 * tolerance
    assert gap(batch, old, 0.5)[~is_new].max() < 10 * tolerance
