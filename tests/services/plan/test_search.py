"""Layouts that are derived for models and clusters that a test machine does not have."""

import random
import re
from dataclasses import replace
from functools import cache

import pytest

from benchmarks.shapes import demand_of, qwen3
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput
from paceline.services.client.shipping import as_request
from paceline.services.plan.limits.cluster import GIB, Cluster
from paceline.services.plan.limits.feasibility import check_layouts
from paceline.services.plan.memory.budget import DoesNotFit, budget_gpu
from paceline.services.plan.search.advice import plan_cluster
from paceline.services.plan.search.layouts import Search, layout_keys
from paceline.services.run.manifest import job_settings

KL = {"algorithm": {"kl_coef": 0.1}}
OVERLAPPED = {"rollout": {"max_staleness": 1}}
EIGHT, SHARED = Cluster.of(8), replace(Cluster.of(16), is_shared=True)


@cache
def model(name, lora):
    return demand_of(qwen3(name), 512, lora={} if lora else None)


def inputs_of(name, **settings):
    """A model's parameters are counted once."""
    base = {"model": "none", "data": {"train": "none"}, "reward": "exact", "prompts_per_step": 64}
    job = JobSpec.model_validate(base | settings)
    length = 512 + job.rollout.max_new_tokens
    return replace(model(name, "lora" in settings), job=job, longest_trained=length - 1, max_length=length)


def laid_out(name, cluster, recorded=None, **settings):
    job, layout, _ = plan_cluster(inputs_of(name, **settings), cluster, recorded)
    return layout.describe(job).partition("; actors: ")[2].partition(", 1 reward")[0], layout


def spelt_out(job):
    """The job that a user would have to write to get this layout."""
    settings = job.model_dump()
    for key, value in job.layout_keys().items():
        *sections, name = key.split(".")
        section = settings
        for inner in sections:
            section = section[inner]
        section[name] = value
    return JobSpec.model_validate(settings)


def random_case(draw):
    settings = draw.choice([{}, KL, {"algorithm": "ppo"}, {"algorithm": "dpo", "reward": []}])
    if "reward" not in settings:
        rollout = {"max_new_tokens": draw.choice([512, 4096, 16384]), "max_staleness": draw.choice([0, 0, 1])}
        settings = settings | {"rollout": rollout}
    if draw.random() < 0.3:
        settings = settings | {"lora": {}}
    gpus = draw.choice([draw.randint(1, 64), 2 ** draw.randint(0, 6), 8 * draw.randint(1, 8)])
    cluster = Cluster.of(gpus, node_gpus=draw.choice([8, 8, 4]))
    sizes = {"gpu_bytes": draw.choice([23, 79, 79, 139]) * GIB, "host_bytes": draw.choice([256, 2048]) * GIB}
    name = draw.choice(["0.6B", "4B", "8B", "32B", "235B-A22B"])
    return inputs_of(name, gpus=gpus, **settings), replace(cluster, **sizes)


@pytest.mark.parametrize("cases", [80, pytest.param(1000, marks=pytest.mark.full)])
def test_every_derived_layout_is_valid_fits_and_uses_every_gpu_or_is_refused_with_numbers(cases):
    draw, refusals = random.Random(cases), []
    for inputs, cluster in (random_case(draw) for _ in range(cases)):
        try:
            job, layout, memory = Search(inputs, cluster).choose()
        except DoesNotFit as refusal:
            refusals.append((inputs.shape.parameters, cluster, str(refusal)))
            continue
        job = spelt_out(job)
        check_layouts(job, inputs.shape)
        assert budget_gpu(replace(inputs, job=job), layout, cluster.gpu_bytes, cluster.host_bytes) == memory
        assert memory.peak_bytes < cluster.gpu_bytes - GIB

        widths = [bundle.get("GPU", 0) for bundle in layout.bundles]
        assert sum(widths) == cluster.gpus and max(widths) <= cluster.node_gpus
        held = {
            role: [(each.bundle, gpu) for each in assignments for gpu in each.gpus]
            for role, assignments in layout.assignments.items()
        }
        every_gpu = [(bundle, gpu) for bundle, width in enumerate(widths) for gpu in range(width)]
        assert len(held["rollout"]) == job.algorithm.is_online * job.rollout.replicas * job.rollout.tensor
        if layout.colocated:
            assert all(held[role] == every_gpu for role in job.engines())
            assert held["rollout"] == every_gpu[: len(held["rollout"])]
            assert not job.algorithm.is_online or cluster.gpus - len(held["rollout"]) < job.rollout.tensor
        else:
            assert sorted(gpu for own in held.values() for gpu in own) == every_gpu
        for role, spec in job.engines().items():
            bundles, tensor = [bundle for bundle, _ in held[role]], spec.parallel.tensor
            assert len(bundles) == spec.parallel.ranks
            assert all(
                len(set(bundles[first : first + tensor])) == 1 for first in range(0, len(bundles), tensor)
            )

    assert 0.1 < len(refusals) / cases < 0.5
    for parameters, cluster, message in refusals:
        assert re.search(r"needs [\d,.]+ GiB", message), message
        # With twice the memory that a policy's and a critic's state take, 80 GB GPUs must do.
        assert cluster.gpu_bytes < 79 * GIB or cluster.gpus * cluster.gpu_bytes < 64 * parameters + 80 * GIB


@pytest.mark.parametrize(
    ("name", "cluster", "settings", "expected"),
    [
        ("8B", EIGHT, KL, "8 trainer (fsdp 8), 8 reference (fsdp 8), 8 rollout"),
        ("8B", EIGHT, OVERLAPPED, "4 trainer (fsdp 4), 4 rollout"),
        ("8B", EIGHT, KL | OVERLAPPED, "4 trainer (fsdp 4), 1 reference, 3 rollout"),
        ("8B", EIGHT, {"prompts_per_step": 4}, "8 trainer (fsdp 8), 4 rollout (tensor 2)"),
        ("8B", EIGHT, {"prompts_per_step": 1}, "8 trainer (fsdp 8), 2 rollout (tensor 4)"),
        ("0.6B", EIGHT, {"prompts_per_step": 2}, "8 trainer (fsdp 8), 8 rollout"),
        ("8B", EIGHT, {"gpus": "4"}, "4 trainer (fsdp 4), 4 rollout"),
        ("0.6B", SHARED, {"gpus": "all"}, "16 trainer (fsdp 8 x replicate 2), 16 rollout"),
        ("0.6B", SHARED, {}, "1 trainer, 1 rollout"),
        ("32B", SHARED, {"gpus": 16}, "16 trainer (fsdp 16), 8 rollout (tensor 2)"),
        # Keys that are set win, even at their defaults.
        ("8B", EIGHT, {"trainer": {"parallel": {"tensor": 2}}}, "8 trainer (fsdp 4 x tensor 2), 8 rollout"),
        ("8B", EIGHT, {"trainer": {"parallel": {"fsdp": 4}}}, "4 trainer (fsdp 4), 4 rollout"),
        ("8B", EIGHT, {"rollout": {"replicas": 1}}, "8 trainer (fsdp 8), 1 rollout (tensor 8)"),
        (
            "8B",
            EIGHT,
            {"placement": "separate", "rollout": {"replicas": 2, "tensor": 1}},
            "6 trainer (fsdp 6), 2 rollout",
        ),
    ],
)
def test_common_jobs_get_the_layout_that_a_user_would_write(name, cluster, settings, expected):
    assert laid_out(name, cluster, **settings)[0] == expected


def test_a_job_says_when_it_leaves_gpus_or_replicas_unused():
    assert "takes 1 of the 16 GPUs, the fewest that fit" in laid_out("0.6B", SHARED)[1].warnings[0]
    assert not laid_out("0.6B", EIGHT)[1].warnings
    few = {"prompts_per_step": 2}
    assert "only 2 of the 8 replicas will sample" in laid_out("0.6B", EIGHT, **few)[1].warnings[0]


def test_pools_bound_each_role():
    nodes = [{"CPU": 64, "GPU": 2, "small": 1}, {"CPU": 64, "GPU": 8, "large": 1}]
    pools = {"trainer": "small", "rollout": "large"}
    assert laid_out("0.6B", Cluster(nodes, 10), gpus="all", pools=pools)[0] == "2 trainer (fsdp 2), 8 rollout"


@pytest.mark.parametrize(("training", "sampling"), [(1, 1), (3, 1), (3, 3), (4, 2), (1, 7), (2, 6)])
@pytest.mark.parametrize("algorithm", [{}, {"kl_coef": 0.01}, {"name": "ppo", "kl_coef": 0.01}])
def test_two_pools_are_each_filled_and_the_trainer_gets_the_most_of_its_own(training, sampling, algorithm):
    nodes = [{"CPU": 64, "GPU": 8, pool: 1} for pool in ["a"] * training + ["b"] * sampling]
    settings = {"gpus": "all", "pools": {"trainer": "a", "rollout": "b"}, "algorithm": algorithm}
    job, layout, _ = plan_cluster(inputs_of("4B", **settings), Cluster(nodes, 8 * len(nodes)))
    ranks = [spec.parallel.ranks for spec in job.engines().values()]
    assert (sum(ranks), job.rollout.replicas * job.rollout.tensor) == (8 * training, 8 * sampling)
    assert job.trainer.parallel.ranks == max(ranks)
    assert not layout.warnings


def test_an_engine_that_fits_one_node_is_split_only_if_its_keys_leave_no_other_way():
    settings = KL | {"rollout": {"max_staleness": 1, "tensor": 4}}
    layout = laid_out("8B", Cluster.of(40), **settings)[1]
    assert len({each.bundle for each in layout.assignments["reference"]}) == 1
    assert not layout.warnings
    sizes = {role: {"parallel": {"fsdp": 5}} for role in ("trainer", "reference")}
    forced = laid_out("8B", Cluster.of(16), gpus=16, **KL, **sizes, rollout={"max_staleness": 1, "tensor": 2})
    assert "5 ranks may lie on several nodes" in forced[1].warnings[0]


def test_keys_that_cannot_fill_the_gpus_are_named():
    with pytest.raises(
        BadInput, match=r"uses 8 GPUs with trainer\.parallel\.tensor: 2, trainer.*pipeline: 3"
    ):
        laid_out(
            "8B", EIGHT, gpus=8, placement="colocated", trainer={"parallel": {"tensor": 2, "pipeline": 3}}
        )


def test_a_resume_keeps_its_layout_until_the_job_or_the_cluster_rules_it_out():
    job, layout, _ = plan_cluster(inputs_of("8B", gpus=4, prompts_per_step=2), EIGHT)
    recorded = layout_keys(job, layout)
    described, kept = laid_out("8B", EIGHT, recorded)
    assert described == "4 trainer (fsdp 4), 2 rollout (tensor 2)"
    assert "takes 4 of the 8 GPUs, as it did before" in kept.warnings[0]
    assert laid_out("8B", EIGHT, recorded, gpus="all")[1].gpus == 8
    assert laid_out("8B", EIGHT, recorded, gpus=6)[1].gpus == 6
    assert not laid_out("8B", EIGHT, recorded, **OVERLAPPED)[1].colocated
    assert laid_out("8B", EIGHT, recorded, deterministic=True)[1].rollout_engine == "transformers"
    assert laid_out("8B", Cluster.of(3), recorded)[1].gpus == 3
    assert laid_out("8B", EIGHT, recorded, gpus=4, rollout={"tensor": 1})[0].endswith("4 rollout")


@pytest.mark.parametrize(
    "keys",
    [{"rollout": {"replicas": 1}}, {"trainer": {"parallel": {"tensor": 4}}}, {"placement": "separate"}],
)
def test_a_resume_derives_a_key_that_was_removed(keys):
    job, layout, _ = plan_cluster(inputs_of("8B", **keys), EIGHT)
    recorded = layout_keys(job, layout)
    assert laid_out("8B", EIGHT, recorded, **keys)[1] == layout
    assert laid_out("8B", EIGHT, recorded)[0] == "8 trainer (fsdp 8), 8 rollout"


def test_an_evaluation_takes_at_most_the_job_s_gpus():
    def taken(cluster, **settings):
        return Search(inputs_of("8B", gpus=8, **settings), cluster, has_trainer=False).choose().layout.gpus

    assert (taken(SHARED), taken(Cluster.of(1)), taken(EIGHT, rollout={"replicas": 4, "tensor": 1})) == (
        8,
        1,
        4,
    )


def test_a_stored_or_submitted_job_holds_only_the_layout_keys_that_were_set(tmp_path):
    job = plan_cluster(inputs_of("8B", rollout={"tensor": 1}), EIGHT).job
    (tmp_path / "job.yaml").write_text(dump_job(job))
    stored = load_job(tmp_path / "job.yaml")
    for copy in (stored, JobSpec(**as_request(job)), JobSpec(**job_settings(job))):
        assert list(filter(copy.is_set, copy.layout_keys())) == ["rollout.tensor"]
    assert (job.trainer.parallel.fsdp, stored.trainer.parallel.fsdp) == (8, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": 0}, "from 1 to 4,096"),
        ({"gpus": "many"}, "use all, auto"),
        ({"gpus": 2, "device": "cpu"}, "cpu"),
    ],
)
def test_a_bad_number_of_gpus_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        inputs_of("0.6B", **settings)


def test_offloading_is_held_against_the_host_s_memory():
    def memory(host_gib, **settings):
        return plan_cluster(
            inputs_of("4B", **settings), replace(Cluster.of(1), host_bytes=host_gib * GIB)
        ).memory

    assert (memory(64).offloading, memory(32).offloading) == ("optimizer", "none")
    assert memory(32).cache_bytes < memory(64).cache_bytes
    with pytest.raises(BadInput, match=r"needs 30\.0 GiB of host memory on one node, and 28\.0 are usable"):
        memory(32, trainer={"idle_offload": "optimizer"})
