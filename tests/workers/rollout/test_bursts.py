"""Bursts inside vLLM's real scheduler and model runner. Without a GPU, Triton's interpreter runs them."""

import asyncio
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.protocol.batch import Completion
from paceline.workers.rollout.vllm_engine.burst_check import route_disagreement, sample_disagreement
from paceline.workers.sync.transfer import SyncError
from tests.tiny import make_tokenizer, save_model
from tests.workers import reference
from tests.workers.rollout.rig import gap
from tests.workers.rollout.test_architectures import FOR_VLLM, PlainRig
from tests.workers.rollout.test_stop_strings import first_stop

pytestmark = pytest.mark.vllm
TOLERANCE = 2e-4
PROMPT = [3 + index * 7 % 90 for index in range(84)]  # with two whole blocks to share
IN_BURSTS = "vLLM decodes in bursts"
ARCHITECTURES = ["llama-scaled", "mistral", "qwen2", "qwen3_moe", "gemma3_text", "smollm3"]


class BurstRig(PlainRig):
    stop_ids = (2, 50)
    stop_strings = tuple(a + b for a in "abcdefgh" for b in "0123456789ABCDEFGHIJ")

    def __init__(self, folder, blocks=64):
        super().__init__(folder)
        self.engine_options = {"block_size": 32, "num_gpu_blocks_override": blocks, "max_model_len": 128}

    @contextmanager
    def serving(self, run, device, **options):
        with pytest.MonkeyPatch.context() as patch:
            if device == "cpu":
                self._imitate_a_gpu(patch)
            with super().serving(run, "vllm", device, **options):
                yield self

    def _imitate_a_gpu(self, patch):
        from vllm.platforms.cpu import CpuPlatform

        configure = CpuPlatform.check_and_update_config

        def with_steps_in_flight(config):
            configure(config)
            config.scheduler_config.async_scheduling = True

        patch.setattr(CpuPlatform, "check_and_update_config", staticmethod(with_steps_in_flight))
        patch.setattr("vllm.config.vllm.HAS_TRITON", True)
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("interpreted_vllm")), prepend=os.pathsep)
        self.engine_options["worker_cls"] = "tests.workers.rollout.interpreted_vllm.worker.InterpretedWorker"

    async def counts(self):
        """Of bursts, and of preemptions, since the last call."""
        return (await self.replica.engine.llm.collective_rpc("take_counts"))[0]


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def rig(run, tiny, device):
    with BurstRig(tiny("qwen3-tied"), blocks=7).serving(run, device) as rig:
        assert rig.replica.engine.decoding == IN_BURSTS
        yield rig


def assert_whole(rig, batch, tokens):
    """Each sample ends at its first stop token or stop string, or else at the cap."""
    for ids, truncated in zip(batch.completion_ids(), batch.truncated, strict=True):
        ends = [count for count, token in enumerate(ids, 1) if token in rig.stop_ids]
        ends += filter(None, [first_stop(make_tokenizer(), ids, rig.stop_strings)])
        assert (len(ids), truncated) == (min(ends, default=tokens), not ends)


def assert_exact_under_preemption(run, rig):
    async def scenario():
        early = asyncio.create_task(rig.sample([PROMPT], seeds=range(4), tokens=30, temperature=1.5))
        await rig.sample([[5]], seeds=[0], tokens=2)
        late = await rig.sample([PROMPT[:50]], seeds=[7], tokens=20, temperature=0)
        return *await early, *late

    run(rig.counts())
    batch, greedy = run(scenario())
    bursts, preemptions = run(rig.counts())
    assert bursts and preemptions
    assert gap(batch, rig.policy, 1.5).max() < TOLERANCE
    assert gap(greedy, rig.policy).max() < TOLERANCE
    assert_whole(rig, batch, 30)
    assert_whole(rig, greedy, 20)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.replica.engine, "_why_no_bursts", "a test")
        (ordinary,) = run(rig.sample([PROMPT], seeds=range(4), tokens=30, temperature=1.5))
    assert run(rig.counts())[0] == 0
    assert batch.completion_ids() == ordinary.completion_ids()
    return batch


def assert_exact_across_a_sync(run, rig):
    old = reference.load(rig.folder)

    async def scenario():
        old.load_state_dict(rig.policy.state_dict())
        rig.change_every_tensor()
        sampling = asyncio.create_task(rig.sample([PROMPT[:40]], seeds=range(2), tokens=48, temperature=0.3))
        await rig.sample([[5]], seeds=[0], tokens=3)  # Once this is back, the others are in a burst.
        await rig.sync()
        return (await sampling)[0]

    # On a GPU with a busy host, the samples may end before the sync lands.
    tries = (run(scenario()) for _ in range(5))
    batch = next(each for each in tries if each.tokens.policy_version.max() == rig.version)
    is_new = batch.tokens.policy_version == rig.version
    assert batch.tokens.policy_version.unique().tolist() == [rig.version - 1, rig.version]
    assert gap(batch, rig.policy, 0.3)[is_new].max() < 5 * TOLERANCE
    assert gap(batch, old, 0.3)[~is_new].max() < 5 * TOLERANCE


def test_preempted_and_late_samples_are_those_of_the_ordinary_step(run, rig):
    assert 0 < assert_exact_under_preemption(run, rig).truncated.sum() < 4


def test_a_sync_in_mid_flight_leaves_each_token_with_its_version(run, rig):
    assert_exact_across_a_sync(run, rig)


@pytest.mark.full
@pytest.mark.parametrize("variant", ["llama-scaled", "mistral", "qwen2", "qwen3_moe"])
def test_other_architectures_stay_exact_under_preemption_and_across_a_sync(run, tmp_path, device, variant):
    # A shorter window would free blocks so early that nothing is preempted.
    changes = {"sliding_window": 96} if variant == "mistral" else FOR_VLLM.get(variant, {})
    rig = BurstRig(save_model(tmp_path, variant, **changes), blocks=7)
    rig.stop_ids, rig.stop_strings = (), ()  # Samples then last until the cache is full, and until the sync.
    with rig.serving(run, device):
        assert rig.replica.engine.decoding == IN_BURSTS
        assert_exact_under_preemption(run, rig)
        assert_exact_across_a_sync(run, rig)


@pytest.mark.full
def test_requests_that_keep_arriving_wait_for_bursts_between_their_prefills(run, tiny, device):
    rig = BurstRig(tiny("llama"))
    rig.stop_ids, rig.stop_strings = (), ()

    async def scenario():
        long = asyncio.create_task(rig.sample([[5]], seeds=range(13), tokens=40))
        await rig.sample([[6]], seeds=[0], tokens=1)
        await rig.counts()

        async def turns():
            while not long.done():
                await rig.sample([[7, 8]], seeds=[0], tokens=1)

        await asyncio.gather(turns(), turns(), turns())
        return long.result()[0]

    with rig.serving(run, device):
        batch = run(scenario())
        assert run(rig.counts())[0] >= 3
    assert gap(batch, rig.policy).max() < TOLERANCE


def test_a_paused_engine_holds_its_requests_until_the_next_weights(run, rig):
    async def scenario():
        await rig.replica.engine.pause()
        sampling = asyncio.create_task(rig.sample([[5]], seeds=[0], tokens=1))
        await asyncio.wait([sampling], timeout=1)
        rig.change_every_tensor()
        await rig.sync()
        return (await sampling)[0]

    batch = run(scenario())
    assert batch.tokens.policy_version.tolist() == [rig.version]
    assert gap(batch, rig.policy).max() < TOLERANCE


@pytest.mark.full
def test_a_full_batch_holds_up_neither_a_sync_nor_an_older_rollout_batch(run, tiny, device):
    rig = BurstRig(tiny("llama"))
    rig.stop_ids, rig.stop_strings = (), ()
    rig.engine_options["max_num_seqs"] = 1

    async def scenario():
        await rig.replica.engine.pause()
        newer = asyncio.create_task(rig.sample([[5]], seeds=[0], tokens=100, priority=2))
        older = asyncio.create_task(rig.sample([[6]], seeds=[0], tokens=100, priority=1))
        await asyncio.wait([newer], timeout=1)
        await rig.counts()
        await rig.sync()
        assert (await rig.counts())[0] < 100 // 8
        await older
        assert not newer.done()
        return (await newer)[0]

    with rig.serving(run, device):
        assert gap(run(scenario()), rig.policy).max() < TOLERANCE


def test_bursts_follow_the_weights_through_sleep(run, rig):
    for _ in range(2):
        run(rig.replica.sleep())
        rig.change_every_tensor()
        run(rig.sync())
        (batch,) = run(rig.sample([PROMPT], tokens=4))
        assert gap(batch, rig.policy).max() < TOLERANCE


def test_bursts_that_go_wrong_later_fail_the_sync(run, rig):
    engine = rig.replica.engine.llm
    run(engine.collective_rpc("shift_burst_plans", args=(True,)))
    with pytest.raises(SyncError, match="log-probs in bursts differ"):
        run(rig.sync())
    run(engine.collective_rpc("shift_burst_plans", args=(False,)))
    run(rig.sync())


@pytest.mark.full
def test_bursts_that_are_wrong_from_the_start_give_way_to_the_ordinary_step(run, tiny, device):
    class Faulty(BurstRig):
        async def connect(self, update_group):
            await self.replica.engine.llm.collective_rpc("shift_burst_plans", args=(True,))
            await super().connect(update_group)

    with Faulty(tiny("llama")).serving(run, device) as rig:
        assert "one step at a time, because log-probs in bursts differ" in rig.replica.engine.decoding
        (batch,) = run(rig.sample([PROMPT]))
        assert gap(batch, rig.policy).max() < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "changes", "expected"),
    [
        *((each, FOR_VLLM.get(each, {}), IN_BURSTS) for each in ARCHITECTURES),
        ("llama", {"head_dim": 96}, "one step at a time, because the model's heads have 96 channels"),
    ],
    ids=[*ARCHITECTURES, "refused"],
)
def test_an_architecture_decodes_in_bursts_or_says_why_not(run, tmp_path, device, variant, changes, expected):
    with BurstRig(save_model(tmp_path, variant, **changes)).serving(run, device) as rig:
        assert expected in rig.replica.engine.decoding
        (batch,) = run(rig.sample([PROMPT], seeds=range(3), tokens=30))
    assert gap(batch, rig.policy).max() < TOLERANCE
    assert_whole(rig, batch, 30)


def test_the_start_up_check_forgives_a_rare_divergence_but_not_other_noise_or_log_probs():
    def samples(divergences, logprob=-1.0):
        ids = torch.arange(80).view(4, 20)
        ids[range(4), divergences] = 99
        return [Completion(row, [logprob] * 20, [0] * 20, truncated=True) for row in ids.tolist()]

    ordinary = samples([19] * 4)
    assert sample_disagreement(samples([19, 19, 19, 6]), ordinary, 0.1) is None
    assert "other tokens" in sample_disagreement(samples([1, 1, 2, 3]), ordinary, 0.1)
    assert "differ" in sample_disagreement(samples([19] * 4, -1.2), ordinary, 0.1)
    assert "differ" in sample_disagreement(samples([19] * 4, float("nan")), ordinary, 0.1)


def test_the_start_up_check_forgives_a_flipped_expert_but_not_stale_or_unwritten_routes():
    routes = np.random.default_rng(0).random((20, 3, 16)).argsort()[..., :2]
    flipped = routes[..., ::-1].copy()
    flipped[::5, :, 0] += 1
    assert route_disagreement(flipped, routes) is None
    assert "other experts" in route_disagreement(np.roll(routes, 1, 0), routes)
    assert "other experts" in route_disagreement(0 * routes, 0 * routes)


@pytest.mark.full
@pytest.mark.parametrize("tensor", [1, 2])
def test_routes_come_through_bursts_preemption_and_a_sync(run, tiny, device, tensor):
    rig = BurstRig(tiny("qwen3_moe-mixed"), blocks=7)
    rig.returns_routes = True
    old = reference.load(rig.folder)

    async def across_a_sync():
        rig.change_every_tensor()
        sampling = asyncio.create_task(rig.sample([PROMPT[:40]], seeds=range(2), tokens=48, temperature=0.3))
        await rig.sample([[5]], seeds=[0], tokens=3)
        await rig.sync()
        return (await sampling)[0]

    async def all_at_once():
        """Samples that arrived late would wait for blocks, and none would be preempted."""
        await rig.replica.engine.pause()
        sampling = asyncio.create_task(rig.sample([PROMPT], seeds=range(4), tokens=30, temperature=1.5))
        await asyncio.wait([sampling], timeout=1)
        await rig.sync()
        return await sampling

    with rig.serving(run, device, tensor=tensor):
        assert rig.replica.engine.decoding == IN_BURSTS
        assert run(rig.replica.engine.llm.collective_rpc("blocks_of_routes"))[0] == 2 * 7
        run(rig.counts())
        batches = run(all_at_once())
        assert all(run(rig.counts()))
        batches += run(rig.sample([PROMPT], tokens=1))  # Its prompt's routes come from vLLM's store.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rig.replica.engine, "_why_no_bursts", "a test")
            batches += run(rig.sample([PROMPT[:9]], tokens=5))
        (turn,) = run(rig.sample([PROMPT], tokens=2, routes_from=40))
        run(rig.replica.sleep())
        run(rig.sync())
        stale = run(across_a_sync())
    assert torch.equal(turn.routes.prompts, batches[0].routes.prompts[40:])
    for batch in batches:
        reference.assert_own_routes(batch, old)
    all_versions = stale.tokens.policy_version.split(stale.completion_lengths.tolist())
    for (ids, routes), versions in zip(reference.routed_samples(stale), all_versions, strict=True):
        before, after = (reference.chosen_experts(model, ids[:-1]) for model in (old, rig.policy))
        is_new = torch.cat([torch.zeros(39), versions]) == 1  # A token's pass draws the next.
        assert torch.equal(routes[:-1].sort().values, after.where(is_new[:, None, None], before))


@pytest.mark.full
@pytest.mark.parametrize(
    "architecture", ["mixtral", "glm4_moe", pytest.param("gpt_oss", marks=pytest.mark.gpu)]
)
def test_other_routers_report_their_experts_too(run, tmp_path, device, architecture):
    rig = BurstRig(save_model(tmp_path, architecture, **FOR_VLLM.get(architecture, {})))
    rig.returns_routes = True
    with rig.serving(run, device):
        (batch,) = run(rig.sample([PROMPT[:9]], tokens=10))
    reference.assert_own_routes(batch, rig.policy)


@pytest.mark.full
def test_under_top_k_and_top_p_the_ordinary_step_returns_each_tokens_sampling_mask(run, tiny, device):
    rig = BurstRig(tiny("qwen3-tied"))
    rig.returns_sampling_masks = True
    with rig.serving(run, device):
        assert "rollout.top_k or top_p" in rig.replica.engine.decoding
        (batch,) = run(rig.sample([PROMPT[:9]], seeds=range(3), tokens=5, top_k=20, top_p=0.7))
        (greedy,) = run(rig.sample([PROMPT[:9]], seeds=[0], tokens=2, temperature=0))
    assert gap(batch, rig.policy).max() < TOLERANCE
    assert 1 < batch.sampling_masks.sizes.max() < 20
    assert greedy.tokens.ids[0] == rig.policy(torch.tensor([PROMPT[:9]])).logits[0, -1].argmax()


@pytest.mark.full
def test_an_engine_that_returns_sampling_masks_passes_the_check_of_its_routes(run, tiny, device):
    rig = BurstRig(tiny("qwen3_moe-mixed"))
    rig.returns_sampling_masks = rig.returns_routes = True
    with rig.serving(run, device):
        (batch,) = run(rig.sample([PROMPT[:9]], tokens=5, top_k=20))
    assert gap(batch, rig.policy).max() < TOLERANCE
    reference.assert_own_routes(batch, rig.policy)
