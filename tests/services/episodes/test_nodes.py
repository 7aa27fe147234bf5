"""Episodes on a cluster of real Ray nodes on this machine."""

import pytest

from paceline.services.cluster.connection import ray_cluster
from tests.services.cluster.ray_nodes import SMALL, ray_nodes
from tests.services.faults import messages, survive
from tests.services.jobs import records, tiny_job
from tests.workers.rewards.rig import alive, noted_pids

GAME = """
import os, pathlib

class Letters:
    def reset(self):
        print("an episode began")
        pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()

    def step(self, reply):
        return "Again.", sum(map(str.islower, reply)), False
"""


@pytest.mark.full
def test_episodes_spread_over_their_pool_and_go_on_when_one_of_its_nodes_is_lost(tmp_path, tool_user):
    def remove_node(job_id, step, assault):
        if step == 1:
            cluster.remove_node(pool[0], allow_graceful=False)

    (tmp_path / "game.py").write_text(GAME)
    (home := tmp_path / "home").mkdir()
    rollout = {"environment": "game.py:Letters", "max_turns": 2, "max_turn_tokens": 4, "max_new_tokens": 64}
    pools = {"episodes": "players", "trainer": "trainers"}  # Ray would pack the trainer onto a player's node.
    job = tiny_job(tmp_path, tool_user, steps=3, reward=[], rollout=rollout, pools=pools)
    with ray_nodes(home, head_cpus=2) as cluster:
        pool = [cluster.add_node(num_cpus=1, resources={"players": 1}, **SMALL) for _ in range(2)]
        cluster.add_node(num_cpus=1, resources={"trainers": 1}, **SMALL)
        with ray_cluster():
            actors = survive(job, [], on_step=remove_node)
    assert (actors["trainer"], len(messages(tmp_path / "run", "role_ready"))) == (1, 1)
    logs = sorted((tmp_path / "run/logs").glob("environment-*.log"))
    assert ["an episode began" in log.read_text() for log in logs] == [True, True]
    assert [step["unscored"] + step["failed"] for step in records(tmp_path / "run", "metrics")] == [0] * 3
    assert not alive(noted_pids(tmp_path))
