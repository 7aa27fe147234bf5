"""Seats and memory shares for cards that a test machine does not have."""

from dataclasses import replace

import pytest

from protocol.errors import BadInput
from services.controller import layout as layout_module
from services.controller.layout import make_layout
from services.controller.memory import GIB, plan_memory
from services.plan import make_plan
from tests.services.jobs import tiny_job

SMALL = {"layers": 28, "hidden": 1024, "feed_forward": 3072, "heads": 16, "kv_heads": 8, "head_dim": 128}
MEDIUM = SMALL | {"hidden": 2048, "feed_forward": 6144}  # Qwen3-1.7B


@pytest.fixture
def job(tmp_path, tiny):
    return lambda **settings: tiny_job(tmp_path, tiny(), device="auto", **settings)


def test_on_one_gpu_every_role_takes_a_fraction_of_it(job):
    layout = make_layout(job(algorithm={"kl_coef": 0.1}), cluster_gpus=1)
    assert (layout.colocated, layout.transport, layout.precision) == (True, "ipc", "bfloat16")
    assert sum(bundle.get("GPU", 0) for bundle in layout.bundles) == 1
    claims = [seat.gpu_claim for role in ("trainer", "reference", "rollout") for seat in layout.seats[role]]
    assert len(claims) == 3
    assert 0 < min(claims) <= sum(claims) <= 1


def test_overlapped_sampling_gets_its_own_gpus_where_there_are_enough(job):
    overlapped = job(
        rollout={"max_staleness": 1, "replicas": 2, "tensor": 2}, trainer={"parallel": {"fsdp": 4}}
    )
    apart, together = make_layout(overlapped, 8), make_layout(overlapped, 4)
    assert (apart.transport, [bundle.get("GPU") for bundle in apart.bundles]) == (
        "nccl",
        [1, 1, 1, 1, 2, 2, None],
    )
    assert (together.transport, [bundle.get("GPU") for bundle in together.bundles]) == ("ipc", [2, 2, None])
    assert len({(seat.bundle, seat.gpus) for seat in together.seats["trainer"]}) == 4


def test_without_vllm_a_gpu_job_says_how_to_get_it(job, monkeypatch):
    monkeypatch.setattr(layout_module.importlib.util, "find_spec", lambda name: None)
    on_gpu, on_cpu = make_layout(job(), 1), make_layout(job(), 0)
    assert (on_gpu.sampler, on_cpu.sampler, on_cpu.warnings) == ("transformers", "transformers", [])
    assert ".[vllm]" in on_gpu.warnings[0]


@pytest.mark.parametrize(("transport", "gpus"), [("nccl", 0), ("gloo", 1)])
def test_a_transport_that_cannot_link_the_roles_is_refused(job, transport, gpus):
    with pytest.raises(BadInput, match="cannot link"):
        make_layout(job(sync={"transport": transport}), gpus)


def memory_for(job, sizes, card_gib):
    plan = make_plan(job(prompts_per_step=32, algorithm={"group_size": 8}, rollout={"max_new_tokens": 480}))
    shape = replace(plan.model.shape, vocabulary=151_936, **sizes)
    return plan_memory(
        replace(plan, model=replace(plan.model, shape=shape)), make_layout(plan.job, 1), card_gib * GIB
    )


@pytest.mark.parametrize(
    ("sizes", "card_gib", "sleep", "offload"),
    [
        (SMALL, 80, False, False),
        (MEDIUM, 80, False, False),
        (MEDIUM, 48, True, False),
        (MEDIUM, 44, True, True),
    ],
)
def test_roles_take_turns_only_when_memory_needs_it(job, sizes, card_gib, sleep, offload):
    memory = memory_for(job, sizes, card_gib)
    assert (memory.sleep, memory.offload) == (sleep, offload)
    assert memory.trainer_budget >= 512
    assert memory.cache_bytes >= card_gib * GIB / 5


def test_a_model_that_cannot_fit_is_refused_with_what_to_change(job):
    with pytest.raises(BadInput, match=r"does not fit 24 GiB .* raise trainer\.parallel\.fsdp"):
        memory_for(job, MEDIUM, 24)
