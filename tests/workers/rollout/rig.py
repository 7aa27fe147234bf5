"""A real rollout engine behind its gate, linked to whatever stands in for the trainer."""

import asyncio
import os
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from paceline.protocol.batch import Batch
from paceline.protocol.messages import (
    GroupRequest,
    JoinSync,
    ModelSource,
    RolloutSetup,
    SampleRequest,
    TensorSpec,
    UpdateGroupSetup,
)
from paceline.services.controller.groups.actor_options import vllm_environment
from paceline.workers.hf.stored_tensors import stored_tensors
from paceline.workers.rollout.replica import Replica
from paceline.workers.rollout.transformers_engine import TransformersEngine
from paceline.workers.runtime.rendezvous import open_store
from tests.workers import reference

STOP_IDS = [2]


class Rig:
    """Subclasses `connect` and `publish`, and keep `policy` at the weights that they publish."""

    stop_ids = STOP_IDS
    stop_strings = ()
    banned_ids = ()
    engine_options = None
    returns_sampling_masks = False
    returns_routes = False

    def __init__(self, folder, load=reference.load):
        self.folder, self.version = folder, 0
        self.policy = load(folder)
        self.stored = stored_tensors(folder, self.policy.config)

    @contextmanager
    def serving(self, run, engine, device, tensor=1, shared=True, precision="float32"):
        if tensor > 1 and device == "cuda" and torch.cuda.device_count() < tensor:
            pytest.skip("needs two GPUs")
        setup = RolloutSetup(
            model=ModelSource(name=str(self.folder)),
            engine=engine,
            device=device,
            precision=precision,
            tensor=tensor,
            max_length=512,
            max_sequences=64,
            cache_bytes=2**26,
            can_sleep=device == "cuda",
            stop_ids=self.stop_ids,
            stop_strings=self.stop_strings,
            banned_ids=self.banned_ids,
            returns_sampling_masks=self.returns_sampling_masks,
            returns_routes=self.returns_routes,
        )
        _store, address = open_store("127.0.0.1")
        update_group = UpdateGroupSetup(
            address=address,
            transport="ipc" if shared else {"cpu": "gloo", "cuda": "nccl"}[device],
            receivers=tensor,
            tensors=[
                TensorSpec(name=s.name, shape=s.shape, keeps_float32=s.keeps_float32) for s in self.stored
            ],
            precision=precision,
            bucket_bytes=2**16,
            probe_ids=list(range(10, 30)),
            timeout=60,
        )

        async def start():
            self.replica = Replica(_start_engine(setup, self.engine_options or {}))

        async def join():
            await asyncio.gather(
                self.connect(update_group),
                self.replica.join_sync(JoinSync(source=update_group, first_receiver=0)),
            )
            await self.sync()

        local = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_HOSTID": uuid.uuid4().hex}
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (
                vllm_environment(device, precision) | local | {"OMP_NUM_THREADS": "1"}
            ).items():
                patch.setenv(name, value)
            patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)
            run(start())
            try:
                run(join())
                yield self
            finally:
                del _store  # Ends the wait of a sender whose receiver refused.
                run(self.replica.engine.close())

    async def receive(self, wake_cache=True):
        calls = self.publish(), self.replica.receive_weights(self.version, wake_cache)
        return (await asyncio.gather(*calls))[0]

    async def sync(self):
        return self.replica.verify(await self.receive())

    async def sample(
        self,
        prompts,
        seeds=(1, 2),
        tokens=6,
        temperature=1.0,
        stop=(),
        are_turns=False,
        top_p=1.0,
        top_k=0,
        routes_from=0,
        priority=0,
    ):
        own = {"seeds": list(seeds), "stop": stop, "max_new_tokens": tokens if are_turns else None}
        groups = [
            GroupRequest(key=key, prompt_ids=ids, routes_from=routes_from, **own)
            for key, ids in enumerate(prompts)
        ]
        request = SampleRequest(
            groups=groups,
            max_new_tokens=tokens,
            temperature=temperature,
            are_turns=are_turns,
            top_p=top_p,
            top_k=top_k,
            wants_routes=True,
            priority=priority,
        )
        finished = {key: own async for part in self.replica.sample(request) for key, own in part.items()}
        return [Batch.of_group(group.prompt_ids, finished[group.key]) for group in groups]

    async def withhold(self, name):
        from tests.workers.rollout.faulty_worker import Withholding

        engine = self.replica.engine
        if isinstance(engine, TransformersEngine):
            engine._receiver = Withholding(getattr(engine._receiver, "receiver", engine._receiver), name)
        else:
            await engine.llm.collective_rpc("set_faults", args=(name,))


def gap(batch, model, temperature=1.0):
    with torch.no_grad():
        return (batch.tokens.sampler_logprob - reference.scores(model, batch, temperature)[0]).abs()


def _start_engine(setup, engine_options):
    if setup.engine == "transformers":
        return TransformersEngine(setup)
    from paceline.workers.rollout.vllm_engine.engine import VllmEngine

    return VllmEngine(
        setup, worker_extension_cls="tests.workers.rollout.faulty_worker.FaultyLoader", **engine_options
    )
