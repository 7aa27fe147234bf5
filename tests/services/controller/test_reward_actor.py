"""The real actor, whose methods Ray runs off the main thread."""

import asyncio

import psutil
import pytest
import ray

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.messages import Row
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.faults import ActorTimeout
from paceline.workers.actors.reward_actor import RewardActor
from tests.workers.rewards.rig import STUCK, alive, noted_pids, own, request, setup, totals, wait_until

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def actor(tmp_path):
    group = ActorGroup("reward", RewardActor, [{"num_cpus": 0}], tmp_path, 600)
    yield group
    group.kill()


def call(actor, method, message):
    return asyncio.run(actor.call_one(0, method, message))


def test_a_right_maths_answer_scores_1(actor):
    call(actor, RewardActor.start, setup(RewardSpec(name="math"), processes=1, seconds=300))
    asked = request(r"So it is $\boxed{\frac{1}{2}}$.", r"\boxed{2}", "", row=Row(prompt="?", answer="0.5"))
    rewards = call(actor, RewardActor.score, asked)
    assert [(reward.total, reward.unparsed) for reward in rewards] == [(1, False), (0, False), (0, True)]


def test_one_of_four_samples_loops_forever(actor, tmp_path):
    call(actor, RewardActor.start, setup(own(tmp_path, STUCK), seconds=1))
    rewards = call(actor, RewardActor.score, request("a", "stuck", "abc", "ab"))
    assert totals(rewards) == [1, None, 3, 2]
    assert "timed out after 1 s" in rewards[1].error
    assert noted_pids(tmp_path)
    assert alive(noted_pids(tmp_path)) == []
    assert totals(call(actor, RewardActor.score, request("a", "ab", "abc", "abcd"))) == [1, 2, 3, 4]


def test_time_in_the_queue_is_no_hang_but_a_stopped_actor_is(actor, tmp_path):
    source = "import time\ndef f(completion): time.sleep(0.5); return 1"
    call(actor, RewardActor.start, setup(own(tmp_path, source), processes=1))
    actor.deadline = 1.5
    assert totals(call(actor, RewardActor.score, request(*"abcdefgh"))) == [1] * 8
    process = psutil.Process(ray._private.state.actors(actor.actor_ids()[0])["Pid"])
    process.suspend()
    try:
        with pytest.raises(ActorTimeout, match=r"reward rank 0 did not answer 'score' within 1\.5 s"):
            call(actor, RewardActor.score, request("a"))
    finally:
        process.resume()


def test_a_stuck_group_holds_up_no_other_and_ends_with_the_actor(actor, tmp_path):
    call(actor, RewardActor.start, setup(own(tmp_path, f"{STUCK}\nprint('loaded')"), seconds=3000))

    async def score_beside_a_stuck_group():
        stuck = asyncio.create_task(actor.call_one(0, RewardActor.score, request("stuck")))
        await asyncio.to_thread(wait_until, lambda: len(noted_pids(tmp_path)) == 3)
        rewards = await actor.call_one(0, RewardActor.score, request("ab"))
        assert not stuck.done()
        stuck.cancel()
        return rewards

    assert totals(asyncio.run(score_beside_a_stuck_group())) == [2]
    lineage = psutil.Process(noted_pids(tmp_path)[0]).parents()
    owner = next(process for process in lineage if process.name().startswith("ray::"))
    architecture = [process.pid for process in owner.children(recursive=True)]
    assert set(noted_pids(tmp_path)) < set(architecture)
    actor.kill()
    wait_until(lambda: not alive(architecture))
    assert "loaded" in (tmp_path / "reward-0.log").read_text()
