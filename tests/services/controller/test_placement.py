import asyncio
import time
from dataclasses import replace

import pytest
import ray

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import JobStatus
from paceline.services.cluster.nodes import AUTOSCALER_NODES, declared_nodes
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.placement import lay_out, reserve
from paceline.services.plan.limits.cluster import fits, total_gpus
from paceline.services.plan.plan import make_plan
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.resume import Resume
from tests.services import faults
from tests.services.jobs import live_actors, run_job, tiny_job

pytestmark = pytest.mark.usefixtures("cluster")


def live_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def test_a_bundle_that_fits_no_node_is_refused_with_need_and_supply(tmp_path, tiny):
    need_and_supply = r"needs 1 x \[0.2 CPU, 1 GPU\], .* nodes have 1 x \[4 CPU, 0 GPU\]"
    with pytest.raises(BadInput, match=need_and_supply):
        run_job(tiny_job(tmp_path, tiny(), device="cuda"))
    assert not live_groups()
    assert not [actor for actor in live_actors() if actor["ActorClassName"] != "InboxActor"]


def test_a_run_that_was_on_gpus_waits_for_them_and_never_takes_the_cpu_unasked(tmp_path, tiny):
    def device_alone(job):
        return asyncio.run(lay_out(make_plan(job), print, is_shared=False, was_on_gpus=True))[1].device

    job = tiny_job(tmp_path, tiny(), device="auto", timeouts={"start": 1})
    plan, folder = replace(make_plan(job), layout_keys={"device": "cuda"}), RunFolder.of(job)
    with folder.claim() as info:  # It started on GPUs, and saved no checkpoint.
        status = JobStatus(id=info.id, name=job.name, state="starting", step=0, steps=plan.steps)
        Resume().apply(RunLogger(folder, status, Observer()), plan)
    with pytest.raises(JobFailed, match="no resources came free"):
        run_job(job)
    assert "waiting for a GPU node, as none is known" in faults.messages(folder.path, "waiting")[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with pytest.raises(BadInput, match="shows no GPU, and the run was on GPUs before"):
            device_alone(job)
        assert device_alone(tiny_job(tmp_path, tiny(), device="cpu")) == "cpu"


def test_resources_that_are_enough_only_in_sum_do_not_fit():
    nodes = [{"CPU": 8, "GPU": 1}] * 2
    assert fits([{"CPU": 1, "GPU": 1}] * 2, nodes)
    assert not fits([{"CPU": 1, "GPU": 2}], nodes)


def test_a_job_behind_another_says_that_it_waits_and_gives_up_at_its_deadline():
    messages = []

    async def scenario():
        async with reserve([{"CPU": 3}], 30, messages.append):
            with pytest.raises(JobFailed, match=r"no resources came free within timeouts\.start: 1 s"):
                async with reserve([{"CPU": 3}], 1, messages.append):
                    pass

    asyncio.run(scenario())
    assert "waiting for other jobs" in messages[-1]
    assert not live_groups()


def test_a_job_waits_for_nodes_that_an_autoscaler_can_add_and_says_so(monkeypatch):
    monkeypatch.setenv(AUTOSCALER_NODES, '[{"CPU": 8, "GPU": 1, "count": 3}]')
    assert total_gpus(declared_nodes()) == 3
    messages = []

    async def ask(gpus):
        async with reserve([{"CPU": 1, "GPU": gpus}], 1, messages.append):
            pass

    with pytest.raises(JobFailed, match="no resources came free"):
        asyncio.run(ask(1))
    assert "waiting for the autoscaler" in messages[-1]
    with pytest.raises(BadInput, match="must fit on one node"):
        asyncio.run(ask(2))
    monkeypatch.setenv(AUTOSCALER_NODES, "{GPU: 1}")
    with pytest.raises(BadInput, match="must list each kind of node"):
        declared_nodes()


def test_a_missed_deadline_names_the_role_the_rank_and_the_call(tmp_path):
    class Sleeper:
        def __init__(self, log):
            self._seconds = 3600 if log.name == "reference-1.log" else 0

        def ready(self):
            pass

        def score(self):
            time.sleep(self._seconds)

    async def scenario():
        await group.call(Sleeper.ready)
        group.deadline = 2
        await group.call(Sleeper.score)

    group = ActorGroup("reference", Sleeper, [{"num_cpus": 0}] * 2, tmp_path, deadline=120)
    with pytest.raises(JobFailed, match="reference rank 1 did not answer 'score' within 2 s"):
        asyncio.run(scenario())
    group.kill()
