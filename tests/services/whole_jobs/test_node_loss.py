"""A cluster of real Ray nodes on this machine, one of which goes."""

import pytest
import ray

from paceline.services.cluster.connection import ray_cluster
from tests.services.cluster.ray_nodes import SMALL, ray_nodes
from tests.services.faults import messages, survive
from tests.services.jobs import records, tiny_job


@pytest.fixture
def nodes(tmp_path_factory):
    with ray_nodes(tmp_path_factory.mktemp("home"), head_cpus=2) as cluster:
        yield cluster


@pytest.mark.full
def test_the_trainers_node_goes_and_the_job_goes_on_once_another_comes(nodes, tmp_path, tiny):
    def add_node():
        return nodes.add_node(num_cpus=1, resources={"trainers": 1}, **SMALL)

    def remove_node(job_id, step, assault):
        if step == 3 and doomed:
            nodes.remove_node(doomed.pop(), allow_graceful=False)
            add_node()

    doomed = [add_node()]
    settings = {"pools": {"trainer": "trainers"}, "placement": "separate"}
    job = tiny_job(tmp_path, tiny(), steps=5, checkpoint={"every": 2, "background": False}, **settings)
    with ray_cluster():
        assert survive(job, [], on_step=remove_node)["trainer"] == 2
        assert sorted(node["Alive"] for node in ray.nodes()) == [False, True, True]
    assert "trainer rank 0" in messages(tmp_path / "run", "recovering")[0]
    assert messages(tmp_path / "run", "resumed")[0] == "resuming after step 2"
    assert [step["step"] for step in records(tmp_path / "run", "metrics")] == [1, 2, 3, 4, 5]
