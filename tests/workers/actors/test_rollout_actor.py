"""A replica stands alone: it loads a model folder, and needs none of the trainer's libraries."""

import asyncio
import subprocess
import sys

import pytest
import torch

from paceline.protocol.batch import Batch
from paceline.protocol.messages import GroupRequest, ModelSource, RolloutSetup, SampleRequest
from paceline.services.controller.groups.actor_options import vllm_environment
from paceline.workers.actors.rollout_actor import RolloutActor
from paceline.workers.sync.model_folder import FolderReceiver
from paceline.workers.sync.transfer import SyncError
from tests.workers import reference

PROBE_IDS = list(range(10, 30))
REQUEST = SampleRequest(
    groups=[GroupRequest(key=0, prompt_ids=[5, 6, 7], seeds=[1, 2])], max_new_tokens=6, temperature=1.0
)


async def started(folder, engine):
    actor = RolloutActor.__new__(RolloutActor)  # Its constructor would take over this process's output.
    await actor.start(
        RolloutSetup(
            model=ModelSource(name=str(folder)),
            engine=engine,
            device="cpu",
            precision="float32",
            max_length=128,
            max_sequences=8,
            cache_bytes=2**26,
            stop_ids=[2],
        )
    )
    return actor


@pytest.mark.parametrize(
    ("engine", "model"),
    [
        ("transformers", "qwen3-tied"),
        ("transformers", "qwen3_moe"),
        pytest.param("vllm", "qwen3-tied", marks=[pytest.mark.vllm, pytest.mark.vllm_cpu, pytest.mark.full]),
    ],
)
def test_a_model_folder_samples_as_transformers_scores_it(tiny, monkeypatch, engine, model):
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (vllm_environment("cpu", "float32") | loopback).items():
        monkeypatch.setenv(name, value)

    async def sample():
        actor = await started(tiny(model), engine)
        try:
            await actor.load_model_folder(0, PROBE_IDS)
            return Batch.of_group(REQUEST.groups[0].prompt_ids, (await anext(actor.sample(REQUEST)))[0])
        finally:
            await actor.close()

    batch = asyncio.run(sample())
    with torch.no_grad():
        expected = reference.scores(reference.load(tiny(model)), batch)[0]
    torch.testing.assert_close(batch.tokens.sampler_logprob, expected, atol=1e-4, rtol=0)


def test_weights_that_differ_from_the_folder_never_serve(tiny, monkeypatch):
    incoming = FolderReceiver.incoming

    def with_a_wrong_bit(receiver):
        for bucket in incoming(receiver):
            bucket[0] ^= 1
            yield bucket

    async def load():
        actor = await started(tiny(), "transformers")
        with pytest.raises(SyncError, match="embed_tokens"):
            await actor.load_model_folder(0, PROBE_IDS)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(actor.sample(REQUEST)), 0.5)
        await actor.close()

    monkeypatch.setattr(FolderReceiver, "incoming", with_a_wrong_bit)
    asyncio.run(load())


@pytest.mark.vllm
def test_a_vllm_worker_imports_torch_only_with_its_engine_and_no_torchtitan():
    program = """
import sys
import paceline.workers.actors.rollout_actor
assert "torch" not in sys.modules
import paceline.workers.rollout.vllm_engine.preloaded
import paceline.workers.rollout.vllm_engine.engine
import paceline.workers.rollout.vllm_engine.weight_loader
import paceline.workers.rollout.replica
import paceline.workers.sync.model_folder
sys.exit("torchtitan" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
