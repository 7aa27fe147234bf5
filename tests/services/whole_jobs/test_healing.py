"""Jobs whose real processes are killed or stopped, beside jobs that nothing touches."""

import asyncio
import itertools
import os
import time
from dataclasses import replace

import pytest
import ray

from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import Command
from paceline.services.controller.groups import actor_group
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.job import run_plan
from paceline.services.controller.rollout import update_group
from paceline.services.controller.supervisor import Supervisor
from paceline.services.data.order import draws
from paceline.services.plan.plan import make_plan
from paceline.workers.runtime.hardware import oom_kills
from tests.services.faults import KILL, PHASES, STOP, Blow, assaulted, messages, outcome, survive
from tests.services.jobs import inbox, live_actors, records, run_job, send, tiny_job

pytestmark = pytest.mark.usefixtures("warm_cluster")
# A busy machine may miss this deadline by itself, which costs a further restart.
IMPATIENT = {"timeouts": {"call": 12}}
HEALING = {"recovery": {"restarts": 20, "backoff_seconds": 0}}
REPEATABLE = HEALING | {"deterministic": True, "checkpoint": {"every": 3}, "eval": {"every": 5}}


def pair_of_runs(factory, model, blows, **settings):
    folders = [factory.mktemp(name) for name in ("unbroken", "broken")]
    unbroken, broken = (tiny_job(folder, model, **REPEATABLE | settings) for folder in folders)
    run_job(unbroken)
    actors = survive(broken, blows, gap=3)
    return *(folder / "run" for folder in folders), actors


class TestOneOfEachKind:
    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, tmp_path_factory, tiny):
        blows = [
            Blow(1, "sync", KILL, "rollout"),
            Blow(4, "training", STOP, "trainer", spares_save=True, hurries=True),
            Blow(7, "sampling", KILL, "reward"),
            Blow(10, "sampling", KILL, "reference"),
            Blow(13, "sync", KILL, "trainer", spares_save=True),
        ]
        return pair_of_runs(tmp_path_factory, tiny(), blows, steps=15, algorithm={"kl_coef": 0.02})

    def test_weights_samples_and_metrics_are_those_of_an_unbroken_run(self, runs):
        assert outcome(runs[1]) == outcome(runs[0])

    def test_only_the_loss_of_a_learner_costs_steps(self, runs):
        assert "rollout rank 0 died in 'receive_weights'" in messages(runs[1], "replica_lost")[0]
        assert "replica 0 has verified version 2" in messages(runs[1], "replica_ready")[0]
        assert messages(runs[1], "resumed") == ["resuming after step 3", "resuming after step 12"]

    def test_no_loss_costs_another_role_its_actors(self, runs):
        assert runs[2] == {"rollout": 2, "trainer": 3, "reward": 2, "reference": 2}

    def test_events_name_the_process_and_the_call(self, runs):
        hang, death = messages(runs[1], "recovering")
        assert hang.startswith("trainer rank 0 is stopped, and trainer rank 0 did not answer")
        assert "'train' within 5 s" in hang
        assert death.startswith("trainer rank 0 died in")
        reward, reference = messages(runs[1], "role_lost")
        assert reward.startswith("reward rank 0 died in 'score'")
        assert reference.startswith("reference rank 0 died in 'score'")
        assert [each.split()[0] for each in messages(runs[1], "role_ready")] == ["reward", "reference"]
        assert not live_actors()


def test_engines_that_sample_ahead_outlive_the_trainer_and_serve_its_older_weights(tmp_path, tiny):
    settings = {"rollout": {"max_staleness": 2, "max_new_tokens": 40}, "checkpoint": {"every": 4}}
    job = tiny_job(tmp_path, tiny(), rows=32, steps=9, **HEALING | settings)
    actors = survive(job, [Blow(6, "training", KILL, "trainer", spares_save=True)])
    assert actors == {"trainer": 2, "rollout": 1, "reward": 1}
    samples = records(tmp_path / "run", "samples")
    assert {sample["policy_version"] for sample in samples if sample["step"] == 5} == {4}
    trained = [sample["row"] for sample in samples if sample["index"] == 0]
    assert trained == [draw.row for draw in draws(seed=0, rows=32, start=0, count=18, group_size=4)]


def test_engines_that_share_a_gpu_sleep_while_the_trainer_starts_again(tmp_path, tiny, monkeypatch):
    """The CPU has no such memory plan, so it is given one."""
    calls, submit, train = [], ActorGroup._submit, Supervisor._run_on_new_roles

    def with_sleep(supervisor, resume):
        supervisor._memory = replace(supervisor._memory, sleep=True, offload=True, offload_weights=True)
        return train(supervisor, resume)

    def note_and_submit(group, rank, call, args):
        calls.append(call)
        return submit(group, rank, call, args)

    monkeypatch.setattr(Supervisor, "_run_on_new_roles", with_sleep)
    monkeypatch.setattr(ActorGroup, "_submit", note_and_submit)
    job = tiny_job(tmp_path, tiny(), checkpoint={"every": 2, "background": False}, **HEALING)
    assert survive(job, [Blow(2, "sync", KILL, "trainer", spares_save=True)])["rollout"] == 1
    later = calls[calls.index("abort_requests") :]
    order = ["sleep", "start", "offload_weights", "load", "receive_weights", "verify", "sample"]
    assert sorted(order, key=later.index) == order


@pytest.mark.full
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    ("role", "settings"),
    [
        ("rollout", {"rollout": {"replicas": 2}}),
        ("reward", {}),
        ("trainer", {"trainer": {"parallel": {"fsdp": 2}}}),
        ("reference", {"algorithm": {"kl_coef": 0.02}, "reference": {"parallel": {"fsdp": 2}}}),
        ("critic", {"algorithm": {"name": "ppo", "group_size": 2}}),
    ],
)
def test_every_signal_in_every_phase_changes_no_bit(tmp_path_factory, tiny, role, settings):
    cases = enumerate(itertools.product((KILL, STOP), PHASES))
    blows = [Blow(1 + 3 * place, phase, signal, role) for place, (signal, phase) in cases]
    unbroken, broken, actors = pair_of_runs(tmp_path_factory, tiny(), blows, steps=42, **IMPATIENT | settings)
    assert outcome(broken) == outcome(unbroken)
    kind = {"rollout": "replica_lost", "trainer": "recovering", "critic": "recovering"}.get(role, "role_lost")
    assert len(messages(broken, kind)) >= len(blows)
    assert kind == "recovering" or not messages(broken, "resumed")
    assert role == "rollout" or actors["rollout"] == 1


def test_a_pool_that_grows_shrinks_and_loses_replicas_trains_on_each_prompt_once(tmp_path, tiny):
    """Sampling runs ahead, so requests are under way throughout."""

    def scale(job_id, step, assault):
        if step in (1, 12):
            ray.get(inbox(job_id).send.remote(Command(kind="scale", replicas=2 if step == 1 else 1)))

    job = tiny_job(tmp_path, tiny(), rows=32, steps=16, rollout={"max_staleness": 2}, **HEALING)
    with assaulted([Blow(6, "sync", STOP, "rollout", hurries=True)], scale) as assault:
        assert run_plan(make_plan(job), assault).state == "succeeded"
    run = tmp_path / "run"
    trained = [sample["row"] for sample in records(run, "samples") if sample["index"] == 0]
    assert trained == [draw.row for draw in draws(seed=0, rows=32, start=0, count=32, group_size=4)]
    assert 0 < max(sample["step"] - 1 - sample["policy_version"] for sample in records(run, "samples")) <= 2
    assert messages(run, "scale") == [f"going from {a} to {b} rollout replicas" for a, b in ((1, 2), (2, 1))]
    assert "rollout rank 0 is stopped" in messages(run, "replica_lost")[0]
    assert any("replica 1 has verified" in message for message in messages(run, "replica_ready"))
    assert not messages(run, "recovering")
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


@pytest.mark.full
def test_a_replica_that_lives_but_hangs_in_a_sync_costs_no_step(tmp_path, tiny, monkeypatch):
    """As in a deadlock: no process is stopped or gone, and every end of the link misses its deadline.

    The trainer is slow to get free, as a large model's is, and is asked about a save meanwhile.
    """
    monkeypatch.setattr(update_group, "_ABORT_SECONDS", 3)

    def never_receive(actor):
        actor._replica.receive_weights = lambda *_: asyncio.Event().wait()

    def slow_down(actor):
        saver, source = actor._trainer.background, actor._source

        def publish(version):
            del saver.is_done, source.publish
            try:
                return source.publish(version)
            finally:
                time.sleep(8)

        saver.is_done, source.publish = lambda: False, publish

    def jam(job_id, step, assault):
        if step == 2 and not messages(run, "recovering"):
            ray.get(assault._groups["rollout"]._actors[1].__ray_call__.remote(never_receive))
            ray.get(assault._groups["trainer"]._actors[0].__ray_call__.remote(slow_down))
            send("checkpoint")(job_id)

    run, settings = tmp_path / "run", {"rollout": {"replicas": 2}, "sync": {"bucket_mib": 0.01}}
    survive(tiny_job(tmp_path, tiny(), steps=40, **HEALING | IMPATIENT | settings), [], on_step=jam)
    assert messages(run, "recovering") == []
    [message] = messages(run, "replica_lost")
    assert message.startswith("rollout rank 1 did not answer 'receive_weights'")
    assert messages(run, "checkpoint")[0].startswith("saved step 2 ")


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.vllm_cpu
@pytest.mark.parametrize("child", ["", "VLLM::EngineCor"], ids=["actor", "engine"])
def test_real_vllm_is_killed_in_a_sync_and_leaves_no_process(tmp_path, tiny, child):
    settings = {"rollout": {"engine": "vllm", "replicas": 2, "max_staleness": 1}}
    blows = [Blow(1, "sync", KILL, "rollout", 0, child), Blow(3, "sampling", KILL, "rollout", 1, child)]
    survive(tiny_job(tmp_path, tiny("qwen3-tied"), steps=7, **settings), blows)
    assert len(messages(tmp_path / "run", "replica_lost")) == 2
    assert not messages(tmp_path / "run", "recovering")
    assert max(step["probe_gap"] for step in records(tmp_path / "run", "metrics")) < 1e-4


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.vllm_cpu
def test_real_vllm_outlives_a_trainer_that_is_killed_under_its_requests(tmp_path, tiny):
    rollout = {"engine": "vllm", "max_staleness": 2, "max_new_tokens": 40}
    blows = [Blow(3, "sync", KILL, "trainer", spares_save=True)]
    job = tiny_job(tmp_path, tiny("qwen3-tied"), steps=6, rollout=rollout, checkpoint={"every": 2})
    assert survive(job, blows) == {"trainer": 2, "rollout": 1, "reward": 1}
    third = records(tmp_path / "run", "metrics")[2]
    assert (third["staleness"], third["logprob_gap"] < 1e-4) == (0, True)


@pytest.mark.full
def test_a_lost_rank_takes_only_its_own_role_along(tmp_path_factory, tiny):
    algorithm = {"name": "ppo", "group_size": 2, "kl_coef": 0.02}
    blows = [Blow(1, "sampling", KILL, "reference", rank=1), Blow(4, "training", KILL, "critic")]
    unbroken, broken, actors = pair_of_runs(
        tmp_path_factory, tiny(), blows, steps=6, algorithm=algorithm, reference={"parallel": {"fsdp": 2}}
    )
    assert outcome(broken) == outcome(unbroken)
    assert actors == {"trainer": 2, "critic": 2, "reference": 4, "rollout": 1, "reward": 1}


@pytest.mark.full
def test_a_role_that_may_not_start_again_ends_the_job_after_a_save(tmp_path, tiny):
    blows = [Blow(1, "sampling", KILL, "reward")]
    job = tiny_job(tmp_path, tiny(), recovery={"restarts": 0})
    with assaulted(blows) as assault, pytest.raises(JobFailed, match=r"^reward rank 0 died in 'score'"):
        run_plan(make_plan(job), assault)
    assert messages(tmp_path / "run", "checkpoint")[-1].startswith("saved step 1 ")


@pytest.mark.full
def test_a_spent_budget_fails_the_job_with_the_first_cause(tmp_path, tiny):
    blows = [Blow(1, "training", KILL, "trainer"), Blow(1, "sync", KILL, "trainer")]
    job = tiny_job(tmp_path, tiny(), recovery={"restarts": 1})
    with (
        assaulted(blows) as assault,
        pytest.raises(JobFailed, match=r"(?s)^trainer rank 0 died in 'train'.*last time trainer rank 0"),
    ):
        run_plan(make_plan(job), assault)


@pytest.mark.full
def test_a_cancel_outlasts_a_fault_in_its_save(tmp_path, tiny):
    def cancel(job_id, step, assault):
        if step == 2:
            send("cancel")(job_id)

    with assaulted([Blow(2, "saving", KILL, "trainer")], cancel) as assault:
        assert run_plan(make_plan(tiny_job(tmp_path, tiny(), steps=50)), assault).state == "cancelled"
    assert not assault.blows
    assert len(records(tmp_path / "run", "metrics")) <= 2


SHORT_OF_MEMORY = """
import torch
import torch.distributed as dist

def loss(logprob, advantage):
    if logprob.requires_grad and len(logprob) > 32 and dist.is_initialized() and dist.get_rank() == 1:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return -advantage * logprob
"""


@pytest.mark.full
def test_ranks_that_run_out_of_memory_start_again_with_a_smaller_budget(tmp_path, tiny):
    (tmp_path / "own.py").write_text(SHORT_OF_MEMORY)
    trainer, algorithm = (
        {"parallel": {"fsdp": 2}, "token_budget": 64},
        {"loss": "own.py:loss", "group_size": 8},
    )
    survive(tiny_job(tmp_path, tiny(), trainer=trainer, algorithm=algorithm), [])
    [message] = messages(tmp_path / "run", "recovering")
    assert "trainer rank 1 failed in 'train': OutOfMemoryError" in message
    assert "with trainer.token_budget: 32" in message


LIMITED = """
import psutil
import torch

def loss(logprob, advantage):
    process = psutil.Process()
    if logprob.requires_grad and len(logprob) > {most} and process.pid != {controller}:
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**31, psutil.RLIM_INFINITY))
        torch.empty(2**32, dtype=torch.uint8)
    return -advantage * logprob
"""


def limited_job(folder, model, most_tokens, **settings):
    """A row with more trained tokens asks for more memory than the trainer's process may have."""
    (folder / "own.py").write_text(LIMITED.format(most=most_tokens, controller=os.getpid()))
    algorithm = {"loss": "own.py:loss", "group_size": 8}
    return tiny_job(folder, model, algorithm=algorithm, recovery={"backoff_seconds": 0}, **settings)


def survive_kills_for_memory(job, blows, monkeypatch):
    """The kills are real. The kernel's count of them is not, as only an exhausted host could raise it."""
    monkeypatch.setattr(actor_group, "oom_kills", lambda counter: oom_kills(counter) + 1)
    survive(job, blows)


def test_a_lack_of_host_memory_shrinks_the_work(tmp_path, tiny, monkeypatch):
    job = limited_job(tmp_path, tiny(), 32, steps=2, trainer={"token_budget": 64})
    survive_kills_for_memory(job, [Blow(1, "sampling", KILL, "rollout")], monkeypatch)
    assert "went on with trainer.token_budget" in messages(tmp_path / "run", "out_of_memory")[0]
    [message] = messages(tmp_path / "run", "recovering")
    assert "rollout rank 0 died in 'sample': its node ran out of memory" in message
    assert "full activation checkpointing" in message


@pytest.mark.full
def test_a_kill_for_memory_is_found_behind_any_role_or_peer(tmp_path, tiny, monkeypatch):
    blows = [
        Blow(1, "training", KILL, "trainer", rank=1),
        Blow(2, "sampling", KILL, "reference"),
        Blow(3, "sync", KILL, "trainer"),
    ]
    settings = {"trainer": {"parallel": {"fsdp": 2}}, "algorithm": {"kl_coef": 0.02}}
    survive_kills_for_memory(tiny_job(tmp_path, tiny(), **settings), blows, monkeypatch)
    told = messages(tmp_path / "run", "recovering")
    for message, budget in zip(told, ("2,048", "1,024", "512"), strict=True):
        assert "its node ran out of memory" in message
        assert f"with {budget} tokens per micro-batch" in message


@pytest.mark.full
def test_a_job_fails_with_the_cause_once_nothing_can_shrink(tmp_path, tiny):
    job = limited_job(tmp_path, tiny(), 0, trainer={"token_budget": 16})
    with pytest.raises(JobFailed, match=r"(?s)trainer rank 0 ran out of host memory.*cannot shrink any"):
        run_job(job)
    assert "full activation checkpointing" in messages(tmp_path / "run", "recovering")[0]
