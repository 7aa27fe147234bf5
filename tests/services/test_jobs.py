"""Whole jobs on real Ray actors. Starting one takes half a minute, so each serves several tests."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file

from protocol.errors import JobFailed
from protocol.messages import Command
from services.data.order import draws
from tests.services.jobs import records, run_job, tiny_job, trainer_state
from workers.actors.inbox_actor import NAMESPACE, inbox_name

pytestmark = pytest.mark.usefixtures("cluster")


def inbox(job_id):
    return ray.get_actor(inbox_name(job_id), namespace=NAMESPACE)


def send(kind):
    return lambda job_id: ray.get(inbox(job_id).send.remote(Command(kind=kind)))


def live_actors():
    return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]


@pytest.mark.vllm
class TestWithVllm:
    @pytest.fixture(scope="class")
    def run(self, tmp_path_factory, tiny):
        folder = tmp_path_factory.mktemp("vllm")
        job = tiny_job(
            folder,
            tiny("qwen3-tied"),
            algorithm={"kl_coef": 0.02},
            rollout={"engine": "vllm", "temperature": 0.8},
            trainer={"parallel": {"fsdp": 2}, "profile_step": 2},
            sync={"transport": "gloo", "bucket_mib": 0.05},
            checkpoint={"every": 1, "keep": 2},
        )

        def look(job_id):
            self.__class__.actors = Counter(actor["ActorClassName"] for actor in live_actors())
            self.__class__.status = ray.get(inbox(job_id).status.remote())

        assert run_job(job, {2: look}).state == "succeeded"
        return folder / "run"

    def test_each_role_has_its_own_actors_and_the_inbox_serves_the_status(self, run):
        roles = {"TrainerActor": 2, "ReferenceActor": 1, "RolloutActor": 1, "RewardActor": 1, "InboxActor": 1}
        assert self.actors == roles
        assert (self.status.state, self.status.step, self.status.steps) == ("running", 1, 4)

    def test_its_logprobs_follow_the_trainers_and_leave_the_base_models(self, run):
        metrics = records(run, "metrics")
        assert [step["step"] for step in metrics] == [1, 2, 3, 4]
        assert max(max(step["logprob_gap"], step["probe_gap"]) for step in metrics) < 1e-4
        assert metrics[0]["kl"] < 1e-8  # The reference is the base model, at the same temperature.
        assert min(step["kl"] for step in metrics[1:]) > 1e-2

    def test_the_run_folder_holds_every_step_and_the_newest_checkpoints(self, run):
        assert Counter(sample["step"] for sample in records(run, "samples")) == {1: 8, 2: 8, 3: 8, 4: 8}
        assert [evaluation["step"] for evaluation in records(run, "evals")] == [0, 4]
        assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000003", "step-000004"]
        assert len(list((run / "traces" / "step-2").iterdir())) == 2
        for step in records(run, "metrics"):
            assert min(step["grad_norm"], step["tokens_per_second"], step["peak_memory_gib"]) > 0
            assert set(step["phase_seconds"]) == {"sample", "score", "train", "sync", "eval"}

    def test_the_export_holds_the_trained_weights_and_loads_in_a_new_process(self, run, tiny):
        exported, state = (
            load_file(run / "model/model.safetensors"),
            trainer_state(run / "checkpoints/step-000004"),
        )
        for name, base in load_file(tiny("qwen3-tied") / "model.safetensors").items():
            assert torch.equal(exported[name], state[f"weight/{name}"])
            assert not torch.equal(exported[name], base)
        check = (
            "import sys, transformers as t;"
            "model, problems = t.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True);"
            "assert not any(problems.values()), problems;"
            "assert model.lm_head.weight is model.model.embed_tokens.weight;"
            "assert t.AutoTokenizer.from_pretrained(sys.argv[1]).chat_template"
        )
        subprocess.run([sys.executable, "-c", check, run / "model"], check=True)
        assert "Held-out reward at step 4" in (run / "model/README.md").read_text()

    def test_nothing_of_the_job_is_left(self, run):
        assert not live_actors()
        assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
        assert not [child for child in psutil.Process().children(recursive=True) if "VLLM" in child.name()]


class TestResume:
    SETTINGS = {  # noqa: RUF012
        "algorithm": {"kl_coef": 0.02},
        "optimizer": {"schedule": "cosine", "warmup_steps": 1},
        "deterministic": True,
        "rows": 5,  # so that the resume falls inside an epoch, and a later step reaches into the next
    }

    @pytest.fixture(scope="class")
    def runs(self, tmp_path_factory, tiny):
        folders = [tmp_path_factory.mktemp(name) for name in ("straight", "resumed")]
        straight, resumed = (tiny_job(folder, tiny(), **self.SETTINGS) for folder in folders)
        with ThreadPoolExecutor() as threads:  # Two jobs that start at once must not collide.
            first = threads.submit(run_job, straight)
            stopped = run_job(resumed, {2: send("cancel")})
        assert (first.result().state, stopped.state, stopped.step) == ("succeeded", "cancelled", 2)
        assert run_job(resumed).state == "succeeded"
        return [folder / "run" for folder in folders]

    def test_four_steps_equal_two_and_two(self, runs):
        straight, resumed = runs
        for name in ("samples", "evals"):
            assert records(resumed, name) == records(straight, name)
        for key in ("step", "lr", "loss", "grad_norm", "kl"):
            assert [m[key] for m in records(resumed, "metrics")] == [
                m[key] for m in records(straight, "metrics")
            ]
        states = (trainer_state(run / "checkpoints/step-000004") for run in runs)
        torch.testing.assert_close(*states, atol=0, rtol=0)

    def test_the_sampler_resumes_from_the_checkpoint_and_the_reference_from_the_base(self, runs):
        third = records(runs[1], "metrics")[2]
        assert third["logprob_gap"] < 1e-4 < 1e-2 < third["kl"]

    def test_a_finished_job_is_left_as_it_is(self, runs, tiny):
        before = records(runs[0], "metrics")
        assert run_job(tiny_job(runs[0].parent, tiny(), **self.SETTINGS)).state == "succeeded"
        assert records(runs[0], "metrics") == before


class TestOverlap:
    """Sampling runs two steps ahead on two replicas. The trainer is killed, and the job is run again."""

    @pytest.fixture(scope="class")
    def run(self, tmp_path_factory, tiny):
        def kill_the_trainer(_):
            (trainer,) = (actor for actor in live_actors() if actor["ActorClassName"] == "TrainerActor")
            psutil.Process(trainer["Pid"]).kill()

        folder = tmp_path_factory.mktemp("overlap")
        settings = {
            "rows": 20,
            "steps": 10,
            "rollout": {"max_staleness": 2, "replicas": 2},
            "placement": "separate",
        }
        with pytest.raises(JobFailed, match="trainer rank 0 died in 'train'"):
            run_job(tiny_job(folder, tiny(), **settings), {3: send("checkpoint"), 5: kill_the_trainer})
        assert run_job(tiny_job(folder, tiny(), **settings, optimizer={"lr": 1e-3})).state == "succeeded"
        return folder / "run"

    def test_no_sample_is_older_than_max_staleness(self, run):
        ages = {sample["step"] - 1 - sample["policy_version"] for sample in records(run, "samples")}
        assert min(ages) == 0 < max(ages) <= 2

    def test_every_row_is_trained_on_exactly_once(self, run):
        trained = [sample["row"] for sample in records(run, "samples") if sample["index"] == 0]
        assert trained == [draw.row for draw in draws(seed=0, rows=20, start=0, count=20, group_size=4)]
        assert sorted(trained) == list(range(20))

    def test_a_changed_learning_rate_is_applied_and_logged(self, run):
        assert [step["lr"] for step in records(run, "metrics")] == [3e-3] * 3 + [1e-3] * 7
        assert any(
            "optimizer.lr: 0.001 (it was 0.003)" in event["message"] for event in records(run, "events")
        )


def test_a_reward_that_always_raises_fails_the_job_with_its_message(tmp_path, tiny):
    with pytest.raises(JobFailed, match=r"KeyError: 'no such grader' \(rewards.py, line 6\)"):
        run_job(tiny_job(tmp_path, tiny(), reward="rewards.py:broken"))
    assert "no such grader" in (tmp_path / "run/status.json").read_text()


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
    assert first["reward_mean"] < 0.6 < 0.9 < last["reward_mean"]
