"""The manifests' and the manual's commands, on one cluster of four Ray nodes."""

import ipaddress
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from paceline.protocol.config.job_file import load_job
from paceline.services.run.checkpoints import saved_steps
from paceline.services.run.folder import RunFolder
from tests.deploy.pods import SECRET, Pods
from tests.deploy.sources import ROOT, documented, spec_of, write_project
from tests.services.api.servers import PATIENCE, running


@pytest.fixture(scope="module")
def pods():
    # Not under pytest's folder: Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="pods-", ignore_cleanup_errors=True) as home:
        pods = Pods(Path(home))
        try:
            pods.start()
            yield pods
        finally:
            pods.stop()


def shrunk(tiny):
    return f"model={tiny()} steps=2 prompts_per_step=2 algorithm.group_size=2"


def job_named(pods, name):
    def listed():
        return [job["id"] for job in pods.server.client.get("/v1/jobs").json()["jobs"] if job["name"] == name]

    [job_id] = pods.while_alive(name, listed)
    return job_id


def nodes(pods):
    found = pods.dashboard.get("/api/v0/nodes").raise_for_status().json()["data"]["result"]["result"]
    return {node["node_id"]: node["resources_total"] for node in found}


def listening(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from (each.laddr.ip for each in process.net_connections() if each.status == "LISTEN")


def test_only_the_worker_groups_offer_anything_to_jobs(pods):
    offers = [sorted(node.keys() & {"CPU", "GPU", "trainer", "rollout"}) for node in nodes(pods).values()]
    assert sorted(offers) == [[], [], ["CPU", "rollout"], ["CPU", "trainer"]]


def test_both_servers_need_their_token(pods):
    for port, path in ((pods.dashboard_port, "/api/jobs/"), (pods.api_port, "/v1/jobs")):
        assert httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code == 401


def test_the_control_planes_ray_node_lacks_the_servers_token(pods):
    [raylet] = running("raylet/raylet", pods.processes("control-plane"))
    assert SECRET["paceline_token"] not in raylet.environ().values()


def test_the_documented_submission_runs_on_two_nodes_and_can_be_steered(pods, tiny, tmp_path):
    recipe = shutil.copytree(ROOT / "deploy" / "ray-job", tmp_path / "deploy" / "ray-job")
    (recipe / "runtime-env.yaml").write_text(pods.here((recipe / "runtime-env.yaml").read_text()))
    write_project(recipe)
    job = yaml.safe_load((recipe / "job.yaml").read_text())
    (recipe / "job.yaml").write_text(json.dumps(job | {"reward": [job["reward"], "own.py:from_the_project"]}))
    submission = pods.submit("ages", f"{pods.here(documented('ray job submit'))} {shrunk(tiny)}", tmp_path)
    server, job_id = pods.server, job_named(pods, "ages")

    server.command(job_id, "pause")  # While its actors load, so that it cannot finish first.
    assert server.reach(job_id, "paused")["step"] < 2
    groups = {group["role"]: group["actors"] for group in server.get(f"{job_id}/actors")["groups"]}
    [trainer], [rollout] = groups["trainer"], groups["rollout"]
    assert trainer["node_id"] != rollout["node_id"]
    assert "trainer" in nodes(pods)[trainer["node_id"]]
    assert "rollout" in nodes(pods)[rollout["node_id"]]
    for address in map(ipaddress.ip_address, set(listening(pods.processes()))):
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback

    server.command(job_id, "resume")
    assert submission.wait(PATIENCE) == 0, pods.log("ages")
    server.reach(job_id, "succeeded", step=2)
    steps = server.get(f"{job_id}/metrics")["metrics"]
    assert [step["rewards"]["from_the_project"] for step in steps] == [7, 7]
    # Here a node could read another's folders, as no pod can. So the paths themselves are checked.
    folder = pods.shared / "jobs" / "ages"
    saved = load_job(folder / "runs" / "ages" / "job.yaml")
    assert saved.reward[0].name == f"{folder}/reward.py:starts_with_answer"
    assert list((folder / "runs" / "ages" / "model").glob("*.safetensors"))


@pytest.mark.full
def test_the_rayjobs_entrypoint_trains_and_saves_before_a_pod_stops(pods, tiny):
    store = pods.home / "store"
    endless = f"steps=100000 checkpoint.every=100000 checkpoint.url=file://{store}"
    entrypoint = f"{pods.here(spec_of('RayJob')['entrypoint'])} {shrunk(tiny)} {endless}"
    line = f"ray job submit --address http://127.0.0.1:{pods.dashboard_port} -- {entrypoint}"
    pods.submit("example", line, pods.home)
    job_id, folder = job_named(pods, "example"), RunFolder(pods.shared / "runs" / "example")
    step = pods.while_alive("example", lambda: pods.server.get(job_id)["step"])
    assert json.loads(folder.status.read_text())["id"] == job_id
    assert not saved_steps(folder)
    assert pods.run_hook("trainer").wait(PATIENCE) == 0, pods.log("hook")
    assert max(saved_steps(folder)) >= step
    assert list(store.glob(f"step-{max(saved_steps(folder)):06}/manifest.json"))
    pods.server.command(job_id, "cancel")
    pods.server.reach(job_id, "cancelled")
