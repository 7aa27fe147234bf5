"""Jobs for two GPUs, on one card that Ray counts twice. NCCL takes its ranks for hosts, and uses sockets."""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import pynvml
import pytest

from paceline.services.cluster.connection import ray_cluster
from paceline.services.controller.groups import roles
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.workers.actors.rollout_actor import RolloutActor
from paceline.workers.runtime.hardware import _handle, visible_gpus
from tests.gpu.jobs import assert_decoded_in_bursts
from tests.services.jobs import records, run_job, tiny_job

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


class SharingReplica(RolloutActor):
    async def start(self, setup):
        from paceline.workers.rollout.vllm_engine import engine

        usual = engine.engine_arguments
        # vLLM's own all-reduce kernels would wait for a peer that cannot run beside them.
        sharing = {"worker_cls": "tests.gpu.shared_card.SharingWorker", "disable_custom_all_reduce": True}
        engine.engine_arguments = lambda setup: usual(setup) | sharing
        os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
        await super().start(setup)


@pytest.fixture
def card_counted_twice(monkeypatch):
    card, add = visible_gpus()[0], ActorGroup.add

    def add_as_its_own_host(group, rank, options):
        variables = options["runtime_env"]["env_vars"]
        if variables["CUDA_VISIBLE_DEVICES"]:  # CUDA refuses a list that names a GPU twice.
            variables |= {"CUDA_VISIBLE_DEVICES": card, "NCCL_HOSTID": uuid.uuid4().hex}
        add(group, rank, options)

    monkeypatch.setattr(ActorGroup, "add", add_as_its_own_host)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as only_for_ray:
            # Ray would merge two equal names.
            names = pynvml.nvmlDeviceGetIndex(handle := _handle(card)), pynvml.nvmlDeviceGetUUID(handle)
            only_for_ray.setenv("CUDA_VISIBLE_DEVICES", "{},{}".format(*names))
            stack.enter_context(ray_cluster(num_cpus=4, num_gpus=2))
        yield


def trained(folder, model, **settings):
    """Returns the layout's description, once the job has shown that all ranks hold the same policy."""
    job = tiny_job(folder, model, device="cuda", gpus=2, steps=6, algorithm={"kl_coef": 0.02}, **settings)
    assert run_job(job).state == "succeeded"
    metrics = records(folder / "run", "metrics")
    assert max(max(step["logprob_gap"], step["probe_gap"]) for step in metrics) < 0.05 < metrics[-1]["kl"]
    assert_decoded_in_bursts(folder)
    (layout,) = (event["message"] for event in records(folder / "run", "events") if event["kind"] == "layout")
    return layout


@pytest.mark.usefixtures("card_counted_twice")
def test_two_trainer_ranks_and_two_replicas(tmp_path, tiny):
    assert "2 trainer (fsdp 2), 2 reference (fsdp 2), 2 rollout," in trained(tmp_path, tiny("llama"))


@pytest.mark.usefixtures("card_counted_twice")
def test_a_tensor_parallel_replica(tmp_path, tiny, monkeypatch):
    monkeypatch.setitem(roles._ACTORS, "rollout", SharingReplica)
    assert "1 rollout (tensor 2)" in trained(tmp_path, tiny("llama"), rollout={"tensor": 2})
