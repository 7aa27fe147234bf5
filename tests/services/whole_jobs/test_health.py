"""Jobs that must fail, and one that must last."""

import psutil
import pytest
import ray

from paceline.protocol.errors import JobFailed
from tests.services.jobs import live_actors, records, run_job, tiny_job

pytestmark = pytest.mark.usefixtures("warm_cluster")


def test_a_job_that_never_trains_does_not_succeed(tmp_path, tiny):
    with pytest.raises(JobFailed, match="every update was skipped"):
        run_job(tiny_job(tmp_path, tiny(), reward="rewards.py:abstaining"))
    assert [(step["skipped"], step["unscored"]) for step in records(tmp_path / "run", "metrics")] == [
        ("no_tokens", 8)
    ] * 4
    assert not (tmp_path / "run/model").exists()
    events = records(tmp_path / "run", "events")
    assert any("lack its `return`" in event["message"] for event in events)
    with pytest.raises(JobFailed, match="choose another output"):
        run_job(tiny_job(tmp_path, tiny()))
    assert records(tmp_path / "run", "events") == events  # No actor was started to find that out.


def test_a_grader_that_fails_at_the_last_evaluation_costs_no_training(tmp_path, tiny):
    job = tiny_job(tmp_path, tiny(), reward="rewards.py:failing_last_evaluation", scoring={"processes": 1})
    assert run_job(job).state == "succeeded"
    assert [evaluation["failed"] for evaluation in records(tmp_path / "run", "evals")] == [0, 4]
    assert any("the grader is down" in event["message"] for event in records(tmp_path / "run", "events"))


def test_a_reward_that_always_raises_fails_the_job_with_its_message(tmp_path, tiny, capfd):
    with pytest.raises(JobFailed, match=r"KeyError: 'no such grader' \(rewards.py, line \d+\)"):
        run_job(tiny_job(tmp_path, tiny(), reward="rewards.py:broken"))
    assert "no such grader" in (tmp_path / "run/status.json").read_text()
    assert "A worker died" not in capfd.readouterr().out


@pytest.mark.full
def test_memory_and_object_references_stay_flat_over_200_steps(tmp_path, tiny):
    seen = []

    def measure(_):
        processes = [psutil.Process(), *(psutil.Process(actor["Pid"]) for actor in live_actors())]
        references = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
        seen.append((len(references), [process.memory_info().rss for process in processes]))

    job = tiny_job(tmp_path, tiny(), steps=200, algorithm={"kl_coef": 0.02}, sync={"transport": "gloo"})
    run_job(job, {50: measure, 200: measure})
    (references_before, memory_before), (references_after, memory_after) = seen
    assert references_after <= references_before + 5
    assert sum(memory_after) - sum(memory_before) < 40 * 2**20
    first, last = records(tmp_path / "run", "evals")[::10]
    assert first["reward_mean"] < 0.9 < last["reward_mean"]
