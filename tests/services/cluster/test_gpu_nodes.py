"""Jobs are laid out on real Ray nodes with eight pretend GPUs each. Their actors only say where they are."""

import asyncio
import json
import os
import shutil
import time
from pathlib import Path

import huggingface_hub
import pytest
import ray

from paceline.protocol.errors import BadInput
from paceline.protocol.redaction import redact
from paceline.services.cluster.connection import ray_cluster
from paceline.services.cluster.nodes import live_nodes, lost_nodes
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.actor_options import actor_options, passed_variables
from paceline.services.controller.groups.placement import lay_out, reserve
from paceline.services.plan.plan import make_plan
from paceline.workers.actors.logging_actor import LoggingActor
from paceline.workers.runtime import hardware
from tests.services.cluster import pretend_nvml
from tests.services.cluster.ray_nodes import SMALL, ray_nodes
from tests.services.jobs import tiny_job
from tests.tiny import save_model

KEYED_REWARD = """
import os

def graded(completion, key):
    return len(os.environ["GRADER_HOST"])
"""


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "modules").mkdir()
    shutil.copy(pretend_nvml.__file__, home / "modules" / "pynvml.py")
    path = os.pathsep.join(filter(None, [str(home / "modules"), os.environ.get("PYTHONPATH")]))

    def add():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", path)
            patch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
            patch.setenv("NCCL_IB_HCA", "the-node-s")
            patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
            return cluster.add_node(num_cpus=16, num_gpus=8, **SMALL)

    with ray_nodes(home, head_cpus=0) as cluster:
        cluster.add_gpu_node, cluster.gpu_nodes = add, [add(), add()]
        with ray_cluster():
            yield cluster


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8}
    model = save_model(tmp_path_factory.mktemp("model"), "qwen3", **sizes)
    return lambda folder, **settings: tiny_job(folder, model, device="auto", **settings)


def on_cluster(job, visit):
    """Reserves the job's layout, and returns what `visit` makes of it."""

    async def run():
        plan, layout = await lay_out(make_plan(job), print, is_shared=True)
        async with reserve(layout.bundles, 120, print) as reservation:
            return await visit(plan, layout, reservation)

    return asyncio.run(run())


async def places(plan, layout, reservation):
    """Asks Ray where each actor's options lead. The tasks share workers, which start slowly."""
    where = ray.remote(lambda: ray.get_runtime_context().get_node_id())

    async def place(role, assignment):
        options = actor_options(role, assignment, plan, layout, reservation)
        node = await where.options(num_cpus=0, scheduling_strategy=options["scheduling_strategy"]).remote()
        return node, options["runtime_env"]["env_vars"]["CUDA_VISIBLE_DEVICES"]

    return {
        role: [await place(role, each) for each in layout.assignments[role]]
        for role in ("trainer", "rollout")
    }


@pytest.mark.usefixtures("nodes")
def test_tensor_groups_and_engines_that_fit_a_node_lie_on_one(job, tmp_path):
    trainer = on_cluster(job(tmp_path, gpus="all", trainer={"parallel": {"tensor": 8}}), places)["trainer"]
    assert len(set(trainer)) == 16
    assert [len({node for node, _ in group}) for group in (trainer[:8], trainer[8:])] == [1, 1]

    apart = on_cluster(job(tmp_path, gpus=16, placement="separate", rollout={"tensor": 2}), places)
    (trainers,), (rollouts,) = ({node for node, _ in own} for own in apart.values())
    assert trainers != rollouts
    for own in apart.values():
        assert sorted(",".join(gpus for _, gpus in own).split(",")) == list("01234567")
    assert [gpus for _, gpus in trainer[:8]] == list("01234567")


@pytest.mark.usefixtures("nodes")
def test_actors_get_what_they_need_of_the_job_s_environment_and_ray_stores_no_secret(
    job, tmp_path, monkeypatch
):
    class Reader(LoggingActor):
        async def environment(self):
            return dict(os.environ)

    async def environments(plan, layout, reservation):
        found = {}
        for role in ("trainer", "rollout", "reward"):
            options = actor_options(role, layout.assignments[role][0], plan, layout, reservation)
            group = ActorGroup(role, Reader, [options], tmp_path, 120)
            (found[role],) = await group.call(Reader.environment)
            group.kill()
        return found

    secrets = {
        name: f"the-value-of-{name}" for name in ("HF_TOKEN", "JUDGE", "GRADER", "AWS_SECRET_ACCESS_KEY")
    }
    others = {"NCCL_DEBUG": "INFO", "NCCL_IB_HCA": "the-head-s", "GRADER_HOST": "grader", "UNRELATED": "1"}
    for name, value in (secrets | others).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "keyed.py").write_text(KEYED_REWARD)
    judge = {
        "url": "http://127.0.0.1:9/v1",
        "model": "judge",
        "rubric": "Is it good?",
        "key_variable": "JUDGE",
    }
    rewards = [
        {"name": "judge", "options": judge},
        {"name": "keyed.py:graded", "options": {"key": "${env:GRADER}"}},
    ]
    found = on_cluster(job(tmp_path, reward=rewards, checkpoint={"url": "s3://bucket/run"}), environments)

    assert {
        role: own.keys() & (secrets | others).keys() - {"NCCL_IB_HCA"} for role, own in found.items()
    } == {
        "trainer": {"HF_TOKEN", "NCCL_DEBUG", "AWS_SECRET_ACCESS_KEY"},
        "rollout": {"HF_TOKEN", "NCCL_DEBUG"},
        "reward": {"HF_TOKEN", "JUDGE", "GRADER", "GRADER_HOST"},
    }
    assert (found["reward"]["JUDGE"], found["trainer"]["NCCL_IB_HCA"]) == (secrets["JUDGE"], "the-node-s")
    assert found["rollout"]["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:False"
    stored = ray._private.state.state._connect_and_get_accessor().get_actor_table(None, None)
    session = Path(ray._private.worker._global_node.get_session_dir_path())
    stored += [path.read_bytes() for path in (session / "logs").rglob("*") if path.is_file()]
    assert any(b"OMP_NUM_THREADS" in each for each in stored)
    assert not any(b"the-value-of-" in each for each in stored)


def test_the_token_of_a_login_is_hidden_once_actors_have_it(job, tmp_path, monkeypatch):
    plan, token = make_plan(job(tmp_path)), "hf_the_token_of_a_login"
    monkeypatch.setattr(huggingface_hub, "get_token", lambda: token)
    assert passed_variables("environment", plan).secrets == {"HF_TOKEN": token}
    assert token not in redact(f"a tool printed {token}")


@pytest.mark.full
def test_a_job_waits_for_the_replacement_of_a_lost_node_and_does_not_take_the_cpu(nodes, job, tmp_path):
    async def run():
        plan, layout = await lay_out(make_plan(job(tmp_path, gpus="all")), replace_node, is_shared=True)
        async with reserve(layout.bundles, 1, replace_node, is_patient=True) as reservation:
            return plan.layout_keys, len(set(reservation.nodes.values()))

    def replace_node(message):
        waits.append(message)
        nodes.add_gpu_node()

    waits = []
    for node in nodes.gpu_nodes:
        nodes.remove_node(node)
    while len(live_nodes()) > 1:
        time.sleep(0.2)
    keys, used = asyncio.run(run())
    assert [message.partition(":")[0] for message in waits] == ["waiting for a lost node's replacement"] * 2
    assert (keys["device"], keys["rollout.replicas"] * keys["rollout.tensor"], used) == ("cuda", 16, 2)
    assert not lost_nodes()


@pytest.fixture
def own_machine(job, tmp_path, monkeypatch):
    def layout(gpus, **settings):
        monkeypatch.setenv("PRETEND_GPUS", json.dumps(gpus))
        return asyncio.run(lay_out(make_plan(job(tmp_path, **settings)), print, is_shared=False))[1]

    monkeypatch.setattr(hardware, "pynvml", pretend_nvml)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return layout


def test_a_job_on_its_own_cluster_takes_every_visible_gpu(own_machine, monkeypatch):
    assert own_machine({}).gpus == 8
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,7")
    assert own_machine({}).gpus == 3


def test_an_old_gpu_or_driver_is_refused(own_machine):
    t4 = {"name": "Tesla T4", "capability": [7, 5], "gib": 15}
    with pytest.raises(
        BadInput, match=r"Tesla T4 has compute capability 7\.5.*`precision=float32 trainer\.kernels"
    ):
        own_machine(t4)
    plain = {"precision": "float32", "trainer": {"kernels": "torch"}, "rollout": {"engine": "transformers"}}
    assert own_machine(t4, **plain).precision == "float32"
    with pytest.raises(BadInput, match=r"capability 7\.0, and torch needs 7\.5"):
        own_machine({"capability": [7, 0]}, **plain)
    with pytest.raises(BadInput, match=r"driver supports CUDA 12\.4, and torch needs CUDA 13"):
        own_machine({"cuda": 12040})


@pytest.mark.parametrize("weak", [{"capability": [7, 5]}, {"gib": 1}])
def test_a_refusal_among_unequal_gpus_says_how_to_choose_some(own_machine, monkeypatch, weak):
    monkeypatch.setattr(pretend_nvml, "nvmlDeviceGetName", lambda index: "T400" if index == 7 else "A100")
    with pytest.raises(BadInput, match=r"GPUs differ.*CUDA_VISIBLE_DEVICES"):
        own_machine(weak)
