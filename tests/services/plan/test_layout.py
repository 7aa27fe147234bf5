"""Seats for cards that a test machine does not have."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from paceline.protocol.config.engines import EngineSpec
from paceline.protocol.errors import BadInput
from paceline.services.controller.groups.actor_options import actor_options
from paceline.services.plan import layout as layout_module
from paceline.services.plan.layout import compiles, make_layout
from paceline.services.plan.limits.cluster import Cluster
from paceline.services.plan.user_code import UserCode
from tests.services.jobs import tiny_job


@pytest.fixture
def job(tmp_path, tiny):
    return lambda **settings: tiny_job(tmp_path, tiny(), device="auto", **settings)


def test_on_one_gpu_every_role_takes_a_fraction_of_it(job):
    layout = make_layout(job(algorithm={"kl_coef": 0.1}), Cluster.of(1))
    assert (layout.colocated, layout.transport, layout.precision) == (True, "ipc", "bfloat16")
    assert sum(bundle.get("GPU", 0) for bundle in layout.bundles) == 1
    claims = [
        assignment.gpu_claim
        for role in ("trainer", "reference", "rollout")
        for assignment in layout.assignments[role]
    ]
    assert len(claims) == 3
    assert 0 < min(claims) <= sum(claims) <= 1


def test_an_engine_that_fits_a_node_gets_one_bundle(job):
    overlapped = job(
        rollout={"max_staleness": 1, "replicas": 2, "tensor": 2}, trainer={"parallel": {"fsdp": 4}}
    )
    apart, together = (make_layout(overlapped, Cluster.of(8), colocated=shares) for shares in (False, True))
    assert (apart.transport, [bundle.get("GPU") for bundle in apart.bundles]) == (
        "nccl",
        [4, 2, 2, None],
    )
    assert (together.transport, [bundle.get("GPU") for bundle in together.bundles]) == ("ipc", [4, None])
    assert len({(assignment.bundle, assignment.gpus) for assignment in together.assignments["trainer"]}) == 4


@pytest.mark.parametrize(
    ("nodes", "parallel", "expected"),
    [
        ([8, 8], {"fsdp": 2, "tensor": 8}, [8, 8]),
        ([8, 4, 4], {"fsdp": 8, "tensor": 2}, [4, 4, 4, 4]),
        ([6, 6], {"fsdp": 2, "tensor": 4}, [4, 4]),
        ([1, 1], {"tensor": 2}, [1, 1]),
    ],
)
def test_bundles_are_as_wide_as_the_nodes_allow_and_hold_whole_tensor_groups(job, nodes, parallel, expected):
    cluster = Cluster([{"CPU": 64, "GPU": gpus} for gpus in nodes], sum(nodes))
    layout = make_layout(job(trainer={"parallel": parallel}), cluster)
    assert [bundle["GPU"] for bundle in layout.bundles[:-1]] == expected


def test_gpus_that_would_idle_while_others_sample_are_named(job):
    trainer = {"parallel": {"fsdp": 4}}
    assert "only 1 of the trainer's 4 GPUs" in make_layout(job(trainer=trainer), Cluster.of(4)).warnings[0]
    assert not make_layout(
        job(trainer=trainer, rollout={"replicas": 4}, prompts_per_step=4), Cluster.of(4)
    ).warnings


def test_a_family_that_vllm_cannot_prove_samples_with_transformers(job):
    layout = make_layout(job(), Cluster.of(1), architecture="falcon_h1")
    assert (make_layout(job(), Cluster.of(1), architecture="phi3").rollout_engine, layout.rollout_engine) == (
        "vllm",
        "transformers",
    )
    assert "'falcon_h1' weights cannot be verified" in layout.warnings[0]


def test_vllm_is_refused_for_qwen3_5_in_float32_on_a_cpu(job):
    asking = job(rollout={"engine": "vllm"})
    with pytest.raises(BadInput, match="only in bfloat16"):
        make_layout(asking, Cluster.of(0), architecture="qwen3_5_moe_text")
    assert make_layout(asking, Cluster.of(1), architecture="qwen3_5").rollout_engine == "vllm"
    assert make_layout(asking, Cluster.of(0), architecture="qwen3").rollout_engine == "vllm"


def test_top_p_is_refused_on_vllm_without_a_gpu(job):
    asking = job(rollout={"engine": "vllm", "top_p": 0.9})
    with pytest.raises(BadInput, match="reports only on a GPU"):
        make_layout(asking, Cluster.of(0))
    assert make_layout(asking, Cluster.of(1)).rollout_engine == "vllm"


@pytest.mark.parametrize(
    ("gpus", "architecture", "rollout", "reason"),
    [
        (1, "olmoe", {}, "cannot be replayed"),
        (0, "mixtral", {"engine": "vllm"}, "no experts on a CPU"),
        (1, "mixtral", {"vllm": {"enable_prefix_caching": False}}, "without prefix caching"),
    ],
)
def test_routes_are_replayed_unless_the_job_is_told_why_not(job, gpus, architecture, rollout, reason):
    def layout(architecture, **rollout):
        spec = job(precision="bfloat16", rollout=rollout)
        return make_layout(spec, Cluster.of(gpus), architecture=architecture, has_experts=True)

    assert layout("qwen3_moe").replays_routes
    assert not layout("qwen3_moe", routing_replay=False).replays_routes
    without = layout(architecture, **rollout)
    assert (without.replays_routes, reason in without.warnings[-1]) == (False, True)
    with pytest.raises(BadInput, match=reason):
        layout(architecture, **rollout, routing_replay=True)


@pytest.mark.parametrize("architecture", ["qwen3_5", "deepseek_v3"])
def test_on_a_gpu_float32_takes_transformers_where_vllm_has_no_kernel(job, architecture):
    layout = make_layout(job(precision="float32"), Cluster.of(1), architecture=architecture)
    assert layout.rollout_engine == "transformers"
    assert f"'{architecture}' only in bfloat16" in layout.warnings[0]
    with pytest.raises(BadInput, match="set precision: bfloat16"):
        make_layout(
            job(precision="float32", rollout={"engine": "vllm"}), Cluster.of(1), architecture=architecture
        )


@pytest.mark.parametrize(("precision", "products"), [("float32", "ieee"), ("bfloat16", None)])
def test_a_float32_rollout_engine_on_a_gpu_does_not_round_its_products(job, precision, products):
    plan = SimpleNamespace(code=UserCode(), job=job(precision=precision))
    layout = make_layout(plan.job, Cluster.of(1))
    reservation = SimpleNamespace(node_cpus={0: 2}, hardware={0: SimpleNamespace(gpu_ids="0")}, strategy=str)
    options = actor_options("rollout", layout.assignments["rollout"][0], plan, layout, reservation)
    assert options["runtime_env"]["env_vars"].get("TRITON_F32_DEFAULT") == products


def test_without_vllm_a_gpu_job_says_how_to_get_it(job):
    on_gpu, on_cpu = (make_layout(job(), replace(Cluster.of(gpus), has_vllm=False)) for gpus in (1, 0))
    assert (on_gpu.rollout_engine, on_cpu.rollout_engine, on_cpu.warnings) == (
        "transformers",
        "transformers",
        [],
    )
    assert ".[vllm]" in on_gpu.warnings[0]


@pytest.mark.parametrize(("transport", "gpus"), [("nccl", 0), ("gloo", 1)])
def test_a_transport_that_cannot_link_the_roles_is_refused(job, transport, gpus):
    with pytest.raises(BadInput, match="cannot link"):
        make_layout(job(sync={"transport": transport}), Cluster.of(gpus))


def test_under_lora_the_reference_takes_no_seat(job):
    assert not make_layout(job(algorithm={"kl_coef": 0.1}, lora={}), Cluster.of(1)).assignments["reference"]


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        (
            {"trainer": {"idle_offload": "optimizer"}},
            0,
            "trainer.idle_offload: optimizer has no effect on the CPU",
        ),
        ({"trainer": {"cpu_offload": True}}, 0, "trainer.cpu_offload has no effect on the CPU"),
        ({"trainer": {"idle_offload": "all"}, "pools": {"rollout": "other"}}, 3, "placed on separate ones"),
    ],
)
def test_an_offload_that_would_do_nothing_is_refused(job, settings, gpus, message):
    with pytest.raises(BadInput, match=message):
        make_layout(job(**settings), Cluster.of(gpus))


@pytest.mark.parametrize(
    ("wanted", "on_torchtitan", "device", "expected"),
    [
        (None, True, "cuda", True),
        (None, True, "cpu", False),
        (None, False, "cuda", False),
        (True, True, "cpu", True),
        (False, True, "cuda", False),
    ],
)
def test_only_torchtitan_blocks_on_a_gpu_compile_unasked(wanted, on_torchtitan, device, expected):
    shape = SimpleNamespace(on_torchtitan=on_torchtitan)
    assert compiles(EngineSpec(compile=wanted), shape, device) == expected


def test_waiting_samples_cannot_take_all_of_a_replicas_calls(job):
    plan = SimpleNamespace(code=UserCode(), job=job())
    layout = make_layout(plan.job, Cluster.of(0))
    reservation = SimpleNamespace(node_cpus={0: 2}, strategy=str)
    trainer, rollout = (
        actor_options(role, layout.assignments[role][0], plan, layout, reservation)
        for role in ("trainer", "rollout")
    )
    assert rollout["max_concurrency"] > 100_000
    assert "max_concurrency" not in trainer  # Its calls must run in order.


@pytest.mark.parametrize(
    ("build", "gpus", "warns"), [("1.0", 0, True), ("1.0+cpu", 0, False), ("1.0", 1, False)]
)
def test_a_vllm_for_gpus_is_warned_of_on_the_cpu(job, monkeypatch, build, gpus, warns):
    monkeypatch.setattr(layout_module.importlib.metadata, "version", lambda name: build)
    layout = make_layout(job(rollout={"engine": "vllm"}), Cluster.of(gpus))
    assert any("needs a GPU" in warning for warning in layout.warnings) == warns
