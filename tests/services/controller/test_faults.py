"""The restart budget, and finding out why a call failed."""

import asyncio
import subprocess
import sys
import time

import psutil
import pytest

from paceline.protocol.config.operations import RecoverySpec
from paceline.protocol.errors import JobFailed
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.diagnosis import diagnosed, end_processes, members
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    ActorTimeout,
    CallFailed,
    RestartBudget,
)
from paceline.workers.actors.logging_actor import LoggingActor
from tests.services.faults import survivors


def test_restarts_back_off_until_the_job_reaches_a_new_step():
    budget = RestartBudget(RecoverySpec(restarts=3, backoff_seconds=2))
    for step in (4, 5):
        budget.reach(step)
        assert [budget.spend("the job", JobFailed(f"cause {n}")) for n in range(3)] == [0, 2, 6]
    assert budget.spend("rollout replica 1", JobFailed("another")) == 0
    budget.reach(5)
    with pytest.raises(JobFailed, match=r"(?s)^cause 0.*3 times.*cause 3") as spent:
        budget.spend("the job", JobFailed("cause 3"))
    assert not isinstance(spent.value, ActorDied)


@pytest.mark.usefixtures("cluster")
def test_a_failed_call_is_traced_to_the_rank_behind_it(tmp_path):
    class Rank(LoggingActor):
        def spawn(self):
            return subprocess.Popen(
                [sys.executable, "-c", "import time; time.sleep(900)"],
                start_new_session=True,
                stderr=subprocess.DEVNULL,
                env={},
            ).pid

        def complain(self):
            raise ValueError("a bad row")

        def complain_in_parts(self):
            class RowError(Exception):
                def __init__(self, row, problem):
                    super().__init__(f"row {row} {problem}")

            raise RowError(3, "is bad")

        def wait_for_peers(self):
            time.sleep(900)

    async def verdict(call):
        with pytest.raises(CallFailed) as failure:
            await call
        return await diagnosed(failure.value, members(group))

    async def scenario():
        children = list(map(psutil.Process, await group.call(Rank.spawn)))
        actors = [child.parent() for child in children]
        assert isinstance(await verdict(group.call(Rank.complain)), ActorError)
        with pytest.raises(ActorError, match=r"failed in 'complain_in_parts': .*RowError: row 3 is bad"):
            await group.call(Rank.complain_in_parts)  # Its class cannot be unpickled.

        group.deadline = 1
        hang = str(await verdict(group.call(Rank.wait_for_peers)))
        assert "trainer rank 0 did not answer 'wait_for_peers' within 1 s" in hang
        assert all(f"trainer rank {rank} is in wait_for_peers (test_faults.py:" in hang for rank in (0, 1))

        actors[1].suspend()
        fault = await verdict(group.call_one(0, Rank.complain))
        assert (str(fault).startswith("trainer rank 1 is stopped"), fault.rank) == (True, 1)

        actors[0].kill()
        await end_processes(members(group))
        assert not survivors(actors + children)
        assert stranger.poll() is None  # It only writes to the same log.

    group = ActorGroup("trainer", Rank, [{"num_cpus": 0}] * 2, tmp_path, deadline=120)
    with group.log(0).open("a") as log:
        stranger = subprocess.Popen(["sleep", "900"], stderr=log)
    try:
        asyncio.run(scenario())
    finally:
        stranger.kill()
        stranger.wait()
        group.kill()


@pytest.mark.usefixtures("cluster")
def test_a_call_behind_one_that_waits_on_peers_has_its_whole_deadline(tmp_path):
    class Rank(LoggingActor):
        def wait_for(self, path):
            while not path.exists():
                time.sleep(0.05)
            return path

    async def held_past_its_deadline():
        try:
            await group.call_with_peers(Rank.wait_for, tmp_path / "peer")
        finally:
            group.deadline = 120
            (tmp_path / "peer").touch()

    async def scenario():
        await group.call(Rank.wait_for, tmp_path)
        group.deadline = 1
        calls = held_past_its_deadline(), group.call(Rank.wait_for, tmp_path)
        return await asyncio.gather(*calls, return_exceptions=True)

    group = ActorGroup("trainer", Rank, [{"num_cpus": 0}], tmp_path, deadline=120)
    try:
        held_up, later = asyncio.run(scenario())
    finally:
        group.kill()
    assert isinstance(held_up, ActorTimeout)
    assert later == [tmp_path]
