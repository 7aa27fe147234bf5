"""When a silent stream means that its replica is lost."""

import asyncio
from types import SimpleNamespace

import pytest

from paceline.protocol.messages import GroupRequest, SampleRequest, Verification
from paceline.services.controller.groups.faults import ActorTimeout
from paceline.services.controller.rollout.service import RolloutService


class OneReplica:
    """Its first request times out, once the test lets it. It answers all later ones."""

    has_changed = False
    started = (0,)

    def __init__(self):
        self.group, self.lost, self.requests, self.deadline = self, [], 0, asyncio.Event()
        self.lose, self.report, self.is_asked = self.lost.append, print, asyncio.Event()

    def started_ids(self):
        return {0: "actor"}

    async def until(self, condition):
        assert condition()

    async def stream(self, rank, method, request):
        self.requests += 1
        if self.requests == 1:
            self.is_asked.set()
            await self.deadline.wait()
            raise ActorTimeout("no answer", "rollout", rank)
        yield {group.key: [] for group in request.groups}


@pytest.mark.parametrize("answers_an_evaluation", [False, True])
def test_a_replica_that_answers_other_requests_is_not_lost(answers_an_evaluation):
    request = SampleRequest(
        groups=[GroupRequest(key=0, prompt_ids=[1], seeds=[0])], max_new_tokens=1, temperature=1
    )

    async def load(version):
        return {"actor": Verification.model_construct(probe_gap=0.0, decoding=None)}

    async def scenario():
        replica = OneReplica()
        service = RolloutService(replica, SimpleNamespace(load=load), is_deterministic=False)
        await service.update_weights(0)
        training = asyncio.create_task(service.generate(request, print))
        await replica.is_asked.wait()
        if answers_an_evaluation:
            await service.generate(request, print)
        replica.deadline.set()
        await training
        return replica.lost

    assert bool(asyncio.run(scenario())) != answers_an_evaluation
