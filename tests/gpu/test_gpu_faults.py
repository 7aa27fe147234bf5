"""Jobs on one GPU that lose a process."""

import pytest

from paceline.services.cluster.connection import ray_cluster
from tests.services.faults import KILL, Blow, messages, survive
from tests.services.jobs import records, tiny_job

pytestmark = [pytest.mark.gpu, pytest.mark.vllm]


def test_a_job_survives_the_loss_of_a_vllm_replica_linked_over_nccl(tmp_path, tiny):
    settings = {"rollout": {"max_staleness": 1}, "sync": {"transport": "nccl"}, "timeouts": {"call": 120}}
    with ray_cluster(num_cpus=4, num_gpus=1):
        survive(
            tiny_job(tmp_path, tiny("llama"), device="cuda", steps=6, **settings),
            [Blow(2, "sync", KILL, "rollout")],
        )
    assert len(messages(tmp_path / "run", "replica_lost")) == 1
    assert not messages(tmp_path / "run", "recovering")
    assert max(step["probe_gap"] for step in records(tmp_path / "run", "metrics")) < 0.05


def test_a_job_survives_the_loss_of_a_trainer_whose_memory_vllm_has_mapped(tmp_path, tiny):
    settings = {"algorithm": {"kl_coef": 0.02}, "checkpoint": {"every": 3}, "sync": {"transport": "ipc"}}
    with ray_cluster(num_cpus=4, num_gpus=1):
        actors = survive(
            tiny_job(tmp_path, tiny("llama"), device="cuda", steps=6, **settings),
            [Blow(4, "training", KILL, "trainer", spares_save=True)],
        )
    assert actors["rollout"] == actors["reference"] == 1
    assert messages(tmp_path / "run", "resumed") == ["resuming after step 3"]
    metrics = records(tmp_path / "run", "metrics")
    assert [step["step"] for step in metrics] == [1, 2, 3, 4, 5, 6]
    # Weights that had started afresh would equal the reference's.
    assert max(step["logprob_gap"] for step in metrics) < 0.05 < metrics[3]["kl"]
