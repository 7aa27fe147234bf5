"""Sampling runs two steps ahead on two replicas. The trainer of a job that may not restart is killed."""

import psutil
import pytest

from paceline.protocol.errors import JobFailed
from paceline.services.data.order import draws
from tests.services.faults import KILL, Blow, messages, survive
from tests.services.jobs import live_actors, records, run_job, send, tiny_job

pytestmark = pytest.mark.usefixtures("warm_cluster")


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    def kill_the_trainer(_):
        (trainer,) = (actor for actor in live_actors() if actor["ActorClassName"] == "TrainerActor")
        psutil.Process(trainer["Pid"]).kill()

    folder = tmp_path_factory.mktemp("overlap")
    settings = {
        "rows": 20,
        "steps": 10,
        "rollout": {"max_staleness": 2, "replicas": 2},
        "placement": "separate",
        "recovery": {"restarts": 0},
        "checkpoint": {"background": False},
    }
    with pytest.raises(JobFailed, match="trainer rank 0 died in 'train'"):
        run_job(tiny_job(folder, tiny(), **settings), {3: send("checkpoint"), 6: kill_the_trainer})
    assert run_job(tiny_job(folder, tiny(), **settings, optimizer={"lr": 1e-3})).state == "succeeded"
    return folder / "run"


def test_no_sample_is_older_than_max_staleness(run):
    ages = {sample["step"] - 1 - sample["policy_version"] for sample in records(run, "samples")}
    assert min(ages) == 0 < max(ages) <= 2


def test_every_row_is_trained_on_exactly_once(run):
    trained = [sample["row"] for sample in records(run, "samples") if sample["index"] == 0]
    assert trained == [draw.row for draw in draws(seed=0, rows=20, start=0, count=20, group_size=4)]
    assert sorted(trained) == list(range(20))


def test_a_changed_learning_rate_is_applied_and_logged(run):
    assert [step["lr"] for step in records(run, "metrics")] == [3e-3] * 3 + [1e-3] * 7
    assert any("optimizer.lr: 0.001 (it was 0.003)" in event["message"] for event in records(run, "events"))


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.vllm_cpu
@pytest.mark.parametrize("max_staleness", [1, 2])
def test_a_colocated_vllm_pauses_for_the_trainer_and_outlives_its_loss(tmp_path, tiny, max_staleness):
    rollout = {"engine": "vllm", "max_staleness": max_staleness, "max_new_tokens": 48}
    job = tiny_job(tmp_path, tiny("llama"), steps=6, rollout=rollout, checkpoint={"every": 2})
    actors = survive(job, [Blow(3, "training", KILL, "trainer", spares_save=True)])
    assert actors["rollout"] == 1
    assert messages(tmp_path / "run", "resumed") == ["resuming after step 2"]
    metrics = records(tmp_path / "run", "metrics")
    assert [step["step"] for step in metrics] == [1, 2, 3, 4, 5, 6]
    assert {step["staleness"] for step in metrics} == set(range(max_staleness + 1))
    assert max(step["probe_gap"] for step in metrics) < 1e-4
