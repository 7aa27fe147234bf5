"""Episodes on a cluster of real Ray nodes on this machine."""

import time

import psutil
import pytest

from paceline.services.cluster.connection import ray_cluster
from tests.services.cluster.ray_nodes import SMALL, ray_nodes
from tests.services.faults import messages, survive, survivors
from tests.services.jobs import records, tiny_job
from tests.workers.rewards.rig import alive, noted_pids

AGENT = """
import json, os, pathlib
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

def play(base_url, api_key, messages):
    print("an episode began")
    pathlib.Path(__file__).with_name(f"{urlsplit(base_url).hostname}.called").touch()
    pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    body, key = json.dumps({"messages": messages}).encode(), {"Authorization": f"Bearer {api_key}"}
    reply = json.load(urlopen(Request(f"{base_url}/chat/completions", body, key)))
    return sum(map(str.islower, reply["choices"][0]["message"]["content"]))
"""
ADDRESSES = ("127.0.0.2", "127.0.0.3")


@pytest.mark.full
@pytest.mark.parametrize("loses_gateway", [False, True])
def test_agents_spread_over_their_pool_and_go_on_when_one_of_its_nodes_is_lost(
    tmp_path, tool_user, loses_gateway
):
    def remove_node(job_id, step, assault):
        if step == 1:  # Agents beside the gateway have called loopback, and the others its node's address.
            loopback, gateway = sorted(file.stem for file in tmp_path.glob("*.called"))
            (other,) = pool.keys() - {gateway}
            assert loopback == "127.0.0.1"
            node = pool[gateway if loses_gateway else other]
            workers = psutil.Process(node.all_processes["raylet"][0].process.pid).children()
            cluster.remove_node(node, allow_graceful=False)
            while survivors(workers):  # They outlive their raylet for longer than the other steps take.
                time.sleep(0.1)

    (tmp_path / "agent.py").write_text(AGENT)
    (home := tmp_path / "home").mkdir()
    rollout = {"agent": "agent.py:play", "max_turn_tokens": 4, "max_new_tokens": 64}
    pools = {"episodes": "players", "trainer": "trainers"}  # Ray would pack the trainer onto a player's node.
    job = tiny_job(tmp_path, tool_user, steps=3, reward=[], rollout=rollout, pools=pools)
    with ray_nodes(home, head_cpus=2) as cluster:
        player = {"num_cpus": 1, "resources": {"players": 1}} | SMALL
        pool = {address: cluster.add_node(node_ip_address=address, **player) for address in ADDRESSES}
        cluster.add_node(num_cpus=1, resources={"trainers": 1}, **SMALL)
        with ray_cluster():
            actors = survive(job, [], on_step=remove_node)
    assert (actors["trainer"], actors["gateway"]) == (1, 1 + loses_gateway)
    assert len(messages(tmp_path / "run", "role_ready")) == 1 + loses_gateway
    logs = sorted((tmp_path / "run/logs").glob("environment-*.log"))
    assert ["an episode began" in log.read_text() for log in logs] == [True, True]
    assert [step["unscored"] + step["failed"] for step in records(tmp_path / "run", "metrics")] == [0] * 3
    assert not alive(noted_pids(tmp_path))
