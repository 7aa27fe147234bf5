"""Each token's route finds its way from an episode's calls to its place in a packed row."""

import asyncio
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from paceline.protocol.batch import Batch, Completion
from paceline.services.controller.rollout.gateway.recorder import CallContext, CallOptions, Limits, Recorder
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.controller.rollout.trajectory import Branch, Episode, Trajectory, trajectories_of
from paceline.services.data.chat.replies import Reply
from paceline.workers.engine.packing.rows import Packer

CHAT = SimpleNamespace(parse=lambda *_: Reply("", "", []))


@pytest.mark.parametrize("seed", range(5))
def test_routes_follow_their_tokens_through_turns_branches_and_failed_episodes(seed):
    """Here a token's route is its id and its position."""
    draw = random.Random(seed)

    def ids(least, most):
        return [draw.randrange(1000) for _ in range(draw.randint(least, most))]

    async def sample(turn):
        completions = []
        for own in (ids(1, 8) for _ in turn.seeds):
            seen = [*turn.prompt_ids, *own[:-1]]
            routes = np.array([seen, range(len(seen))], np.int16).T[turn.routes_from :, None]
            completions.append(Completion(own, [0.0] * len(own), [0] * len(own), False, routes=routes))
        group = pickle.loads(pickle.dumps(completions))
        return [each.branches[0].as_completion(False) for each in trajectories_of([], group)]

    async def play(prompt):
        recorder = Recorder(CHAT, Limits(1000, 100, None), 0, sample)
        for _ in range(6):
            parent = draw.choice([None, *recorder.sampled])
            options = CallOptions(choices=draw.randint(1, 2), stop_ids=frozenset(range(100)))
            await recorder.call(CallContext(parent, [], ids(0, 5) if parent else prompt + ids(1, 3)), options)
        return recorder.trajectory(Episode())

    def group(played):
        prompt = ids(20, 30)
        failed = Trajectory([Branch.untrained(prompt, prompt[-1:])], episode=Episode())
        return group_batch([failed, *(asyncio.run(play(prompt)) for _ in range(played))], len(prompt))

    batch = Batch.joined([group(3), group(0), group(2)])
    packer, unknown, tokens = Packer(batch, batch.tokens.loss_mask), 0, 0
    for trees in packer.plan(128, ranks=1)[0]:
        row = packer.row(trees, multiple=8)
        routes, end = batch.routes.at(row.places)[:, 0], len(row.ids) - row.padding
        is_known = routes[:, 0] >= 0
        assert torch.equal(routes[is_known].long(), torch.stack([row.ids, row.positions], 1)[is_known])
        assert not is_known[end:].any()
        unknown, tokens = unknown + int((~is_known[:end]).sum()), tokens + end
    assert unknown == 0 < tokens
