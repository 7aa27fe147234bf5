"""Jobs from submission to their end, on a real server and a real Ray cluster."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from paceline.services.run.folder import RunFolder
from tests.services.api.servers import (
    PACELINE,
    PATIENCE,
    UNCHECKED_JOB,
    make_home,
    running,
    serving,
    survivors,
    tiny_job,
    wait_until,
)
from tests.warm_python import hook_variables

TAKE_EVERY_CPU = """
import ray, sys
from paceline.services.cluster.connection import ray_cluster
with ray_cluster():
    assert ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}]).wait(120)
    print("taken", flush=True)
    sys.stdin.read()
"""
STOP_RAY_JOB = """
import sys
from paceline.services.cluster.connection import ray_cluster
with ray_cluster():  # It keeps Ray's client on loopback.
    from paceline.services.cluster.ray_jobs import _Client
    _Client().stop_job(sys.argv[1])
"""


def take_every_cpu(server):
    holder = server.on_cluster(
        [sys.executable, "-c", TAKE_EVERY_CPU], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert holder.stdout.readline() == "taken\n"
    return holder


def actor_processes(server, job_id):
    groups = server.get(f"{job_id}/actors")["groups"]
    assert {actor["state"] for group in groups for actor in group["actors"]} == {"alive"}
    return {group["role"]: psutil.Process(group["actors"][0]["pid"]) for group in groups}


def saved_steps(server, job_id):
    return [each["step"] for each in server.get(f"{job_id}/checkpoints")["checkpoints"]]


def test_a_job_is_paused_saved_and_resumed_and_outlives_two_servers(tmp_path, tiny, warm_executable):
    with serving(make_home(tmp_path), variables=hook_variables(warm_executable)) as server:
        cluster = server.descendants()
        job_id = server.submit(tiny_job(tiny, steps=60, reward="slow.py:length", checkpoint={"keep": 9}))
        watcher = subprocess.Popen(
            [*PACELINE, "watch", job_id, "--json", "--server", server.url],
            stdout=subprocess.PIPE,
            text=True,
            env=server.environment,
        )
        server.reach(job_id, "running", step=1)
        assert "pause pending" in server.cli("pause", job_id)
        paused_at = server.reach(job_id, "paused")["step"]
        time.sleep(2)
        assert server.get(job_id)["step"] == paused_at
        assert saved_steps(server, job_id) == [paused_at]
        actors = actor_processes(server, job_id)
        assert set(actors) == {"trainer", "rollout", "reward"}
        assert str(actors["trainer"].pid) in server.cli("actors", job_id)
        gauge = f'paceline_job_step{{id="{job_id}",name="job"}} {paused_at}.0'
        assert gauge in server.client.get("/metrics").text

        os.killpg(server.process.pid, signal.SIGINT)  # A terminal signals the whole group.
        assert server.process.wait(PATIENCE) == 0
        assert "Jobs go on" in server.log.read_text()
        assert "Traceback" not in server.log.read_text()
        server.start()
        assert server.get(job_id)["state"] == "paused"
        server.cli("resume", job_id)
        server.reach(job_id, "running", step=paused_at + 1)
        server.command(job_id, "checkpoint")
        wait_until(lambda: len(saved_steps(server, job_id)) == 2)

        server.process.kill()
        server.process.wait()
        assert len(survivors(actors.values())) == 3
        server.start()
        (tmp_path / "slow.py.hurry").touch()
        assert server.reach(job_id, "succeeded")["step"] == 60
        assert (server.state / job_id / "model" / "model.safetensors").is_file()
        assert "resumed" not in server.kinds_of_events(job_id)

        news = [json.loads(line) for line in watcher.communicate(timeout=PATIENCE)[0].splitlines()]
        assert [each["step"] for each in news if "step_seconds" in each] == list(range(1, 61))
        assert (watcher.returncode, news[-1]["state"]) == (0, "succeeded")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        wait_until(lambda: not survivors(cluster), seconds=30)


def test_jobs_queue_for_resources_survive_their_controller_and_free_all_when_cancelled(server, tiny):
    settings = {"reward": "slow.py:length", "checkpoint": {"every": 2}, "timeouts": {"start": 200}}
    job = tiny_job(tiny, steps=10**6, **settings)
    holder = take_every_cpu(server)
    first, second = server.submit(job), server.submit(job)
    wait_until(lambda: "waiting" in server.kinds_of_events(first))
    server.reach(first, "queued")
    assert (server.get(second)["state"], server.get(second)["ray_job"]) == ("queued", None)
    assert server.command(second, "pause")["state"] == "paused"
    holder.communicate("")

    wait_until(lambda: saved_steps(server, first))
    [controller] = running(f"--patient {server.state}/{first}/job.yaml", server.descendants())
    controller.kill()
    wait_until(lambda: "resumed" in server.kinds_of_events(first))
    warnings = server.get(f"{first}/events", level="warning")["events"]
    assert sum("signal 9" in event["message"] for event in warnings) == 1
    server.reach(first, "running", step=server.get(first)["step"] + 3)

    actors = actor_processes(server, first)
    server.cli("scale", first, 2)
    wait_until(lambda: "scale" in server.kinds_of_events(first))
    assert server.client.post(f"/v1/jobs/{second}/scale", json={"replicas": 2}).status_code == 409
    server.cli("cancel", first)
    step = server.reach(first, "cancelled")["step"]
    assert saved_steps(server, first)[-1] == step
    assert [each["step"] for each in server.get(f"{first}/metrics")["metrics"]] == list(range(1, step + 1))
    wait_until(lambda: not survivors(actors.values()), seconds=30)
    take_every_cpu(server).communicate("")
    assert server.get(second)["ray_job"] is None
    assert server.command(second, "cancel")["state"] == "cancelled"


@pytest.mark.full
def test_ray_job_stop_leaves_time_to_save_and_a_hung_controller_is_still_forced_out(server, tiny):
    slow = "import time\ndef length(completion):\n    time.sleep(0.2)\n    return len(set(completion))\n"
    (server.home / "steady.py").write_text(slow)
    job_id = server.submit(
        tiny_job(tiny, steps=10**6, reward="steady.py:length", checkpoint={"every": 10**6})
    )
    ray_job = server.reach(job_id, "running", step=2)["ray_job"]
    trainer = actor_processes(server, job_id)["trainer"]
    trainer.suspend()
    assert server.on_cluster([sys.executable, "-c", STOP_RAY_JOB, ray_job]).wait(PATIENCE) == 0
    time.sleep(5)  # By default, Ray kills the job after 3 seconds.
    trainer.resume()
    job = server.reach(job_id, "cancelled")
    assert (job["saved_step"], job["unsaved_steps"]) == (job["step"], 0)

    assert "queued" in server.cli("resume", job_id, "--apply-changes")
    server.reach(job_id, "running", step=job["step"] + 1)
    [controller] = running(f"--apply-changes {server.state}/{job_id}/job.yaml", server.descendants())
    controller.suspend()
    server.command(job_id, "cancel", force=True)
    server.reach(job_id, "cancelled")
    assert not survivors([controller])


def test_a_job_started_by_hand_shows_up_and_can_be_cancelled_while_it_waits(server, tiny):
    (server.home / "mine.json").write_text(json.dumps(tiny_job(tiny)))
    holder = take_every_cpu(server)
    process = server.on_cluster([*PACELINE, "run", "mine.json"])
    [job_id] = wait_until(lambda: server.ids(name="mine"))
    job = server.reach(job_id, "queued")
    assert (job["origin"], job["folder"]) == ("cluster", str(server.home / "runs" / "mine"))
    server.command(job_id, "cancel")
    server.reach(job_id, "cancelled")
    assert process.wait(PATIENCE) == 1
    holder.communicate("")
    assert server.client.post(f"/v1/jobs/{job_id}/resume").status_code == 409


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": "absent.jsonl"}}, "{home}/absent.jsonl"),
        ({"reward": "crashing.py:score"}, "the job's process was ended by signal 9"),
    ],
)
def test_a_job_that_writes_no_status_fails_with_its_reason(server, changes, message):
    job_id = server.submit(UNCHECKED_JOB | changes)
    job = server.reach(job_id, "failed")
    assert message.format(home=server.home) in job["error"]
    assert "\n" not in job["error"]
    assert job["ray_job"] == f"paceline-{job_id}-1"
    assert json.loads(RunFolder(server.state / job_id).status.read_text())["error"] == job["error"]


def test_a_job_is_cancelled_while_it_is_checked_and_can_be_queued_again(server):
    job_id = server.submit(UNCHECKED_JOB | {"reward": "stalling.py:score"})
    wait_until((server.home / "stalling.py.began").exists)
    server.command(job_id, "cancel")
    server.reach(job_id, "cancelled")
    (server.home / "stalling.py").write_text("def score(completion): return 1\n")
    assert server.command(job_id, "resume")["state"] == "queued"
    assert "no-model' does not exist" in server.reach(job_id, "failed")["error"]


def test_a_full_check_runs_on_the_cluster_and_leaves_no_job(server, tiny, tmp_path):
    before = server.ids()
    (make_home(tmp_path) / "job.json").write_text(json.dumps(tiny_job(tiny)))
    assert "4 training and 0 held-out rows" in server.cli("validate", tmp_path / "job.json")
    refusal = server.cli("validate", tmp_path / "job.json", "reward=slow.py:lenght", status=2)
    assert "error: slow.py has no function 'lenght'; did you mean 'length'?" in refusal
    assert server.ids() == before
    assert not list((server.state / ".checks").iterdir())
