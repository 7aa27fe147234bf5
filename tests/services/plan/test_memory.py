"""Memory plans for models and GPUs that a test machine does not have."""

import math
import re
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from typer.testing import CliRunner

from benchmarks import layouts
from benchmarks.shapes import demand_of, qwen3
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput
from paceline.services.cli.main import app
from paceline.services.plan.layout import make_layout
from paceline.services.plan.limits import cluster
from paceline.services.plan.limits.cluster import GIB, H100_GIB, Cluster
from paceline.services.plan.memory.budget import DoesNotFit, budget_cpu, budget_gpu, plan_memory
from paceline.services.plan.memory.engine_estimate import EngineEstimate
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.memory.rollout_estimate import RolloutEstimate
from paceline.services.plan.plan import make_plan
from paceline.services.plan.search.advice import plan_cluster
from paceline.workers.runtime import hardware
from tests.services.jobs import tiny_job
from tests.tiny import PACKED_MODELS, UNLISTED_MODELS

KL = {"algorithm": {"kl_coef": 0.1}}


def cluster_of(gpus, gpu_gib=H100_GIB):
    return replace(Cluster.of(gpus), gpu_bytes=int(gpu_gib * GIB))


def planned(name, gpu_gib=H100_GIB, gpus=1, **settings):
    return plan_cluster(demand_of(qwen3(name), 128, **settings), cluster_of(gpus, gpu_gib)).memory


def training_gib(name, checkpointing="selective", **trainer):
    memory_inputs = demand_of(qwen3(name), 128, trainer=trainer)
    return (
        EngineEstimate(memory_inputs, memory_inputs.job.trainer, "bfloat16").training(16384, checkpointing)
        / GIB
    )


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3-tied", "qwen3_moe"])
def test_offloading_frees_what_a_real_model_and_its_optimizer_hold(tmp_path, tiny, architecture):
    model = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    moments = sum(state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes for state in optimizer.state.values())
    weights = sum(parameter.nbytes for parameter in model.parameters())
    inputs = MemoryInputs.of(make_plan(tiny_job(tmp_path, tiny(architecture))))
    resting = EngineEstimate(inputs, inputs.job.trainer, "float32").resting
    assert resting("none") - resting("optimizer") == moments
    assert resting("optimizer") - resting("all") == weights


def test_the_kv_cache_grows_by_what_a_real_model_stores_for_a_token(tmp_path, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    layers = model(torch.arange(10)[None]).past_key_values.layers
    inputs = MemoryInputs.of(make_plan(tiny_job(tmp_path, tiny())))
    short, long = (RolloutEstimate(replace(inputs, max_length=n), "float32").least_cache for n in (20, 30))
    assert long - short == sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)


@pytest.mark.parametrize("block_size", [None, 32, 64, 128])
@pytest.mark.parametrize(("prompt", "new"), [(128, 1024), (143, 1011), (15, 11), (255, 2)])
def test_a_gpu_s_kv_cache_holds_a_whole_step_at_its_longest_with_little_to_spare(prompt, new, block_size):
    rollout = {"max_new_tokens": new, "vllm": {"block_size": block_size}}
    inputs = demand_of(qwen3("0.6B"), prompt, prompts_per_step=32, rollout=rollout)
    block, booked_by_a_burst = block_size or 16, 7
    shared, rest = divmod(prompt, block)
    blocks = 32 * shared + 256 * math.ceil((rest + new + booked_by_a_burst) / block)
    held = plan_cluster(inputs, cluster_of(1)).memory.cache_bytes / (2 * inputs.shape.kv_cache_values * block)
    assert blocks < held <= blocks + 256 * 3


def test_without_a_trainer_a_gpu_holds_a_model_that_it_could_not_train():
    inputs, capacity = demand_of(qwen3("8B"), 128), 24 * GIB
    with pytest.raises(DoesNotFit):
        budget_gpu(inputs, make_layout(inputs.job, Cluster.of(1)), capacity)
    layout = make_layout(inputs.job, Cluster.of(1), has_trainer=False)
    memory = budget_gpu(inputs, layout, capacity)
    assert (layout.gpus, layout.assignments["trainer"]) == (1, [])
    assert 2 * inputs.shape.parameters + memory.cache_bytes < memory.peak_bytes < capacity
    with pytest.raises(DoesNotFit, match=r"raise 'gpus' or rollout\.tensor"):
        budget_gpu(inputs, layout, 16 * GIB)


@pytest.mark.parametrize(
    ("name", "gpu_gib", "settings", "expected"),
    [
        ("0.6B", H100_GIB, KL, (False, "none", "selective")),
        ("0.6B", H100_GIB, {"trainer": {"compile": False}}, (False, "none", "none")),
        ("0.6B", H100_GIB, {"trainer": {"idle_offload": "optimizer"}}, (True, "optimizer", "selective")),
        ("0.6B", 24, {}, (True, "none", "selective")),
        ("0.6B", 27, {"rollout": {"max_staleness": 1}}, (False, "none", "full")),
        ("4B", H100_GIB, {}, (True, "none", "full")),
        ("4B", H100_GIB, {"prompts_per_step": 64}, (True, "optimizer", "selective")),
        (
            "4B",
            H100_GIB,
            {"prompts_per_step": 64, "algorithm": {"minibatches": 4}},
            (True, "optimizer", "full"),
        ),
        ("4B", 77, {}, (True, "optimizer", "selective")),
        ("4B", 72, {}, (True, "optimizer", "selective")),
        ("8B", 93, {}, (True, "optimizer", "full")),  # The weights and moments would never fit together.
        ("8B", H100_GIB, {"lora": {}} | KL, (False, "none", "selective")),
        ("8B", 48, {"lora": {}, "prompts_per_step": 64}, (True, "all", "selective")),
        ("8B", 44, {"lora": {}, "prompts_per_step": 64} | KL, (True, "optimizer", "selective")),
        ("8B", H100_GIB, {"trainer": {"cpu_offload": True}}, (False, "none", "selective")),
    ],
)
def test_memory_is_saved_only_as_far_as_needed(name, gpu_gib, settings, expected):
    memory = planned(name, gpu_gib, **settings)
    assert (memory.sleep, memory.offloading, memory.checkpointing) == expected
    assert max(memory.gpu_bytes.values()) <= memory.peak_bytes < gpu_gib * GIB
    assert memory.trainer_budget >= 4096


@pytest.mark.parametrize("axis", ["fsdp", "tensor", "context", "pipeline"])
def test_each_axis_lowers_a_rank_s_memory_but_replicas_do_not(axis):
    two, four = (training_gib("8B", parallel={axis: degree}) for degree in (2, 4))
    assert two / 2 < four < two < training_gib("8B")
    assert training_gib("8B", parallel={axis: 2, "replicate": 2}) == two


def test_each_memory_setting_shows_in_the_estimate():
    sharded = {"parallel": {"fsdp": 8}}
    usual = training_gib("8B", **sharded)
    assert training_gib("8B", "full", **sharded) < usual < training_gib("8B", "none", **sharded)
    assert training_gib("8B", reshard_after_forward=False, **sharded) > usual + 10
    assert training_gib("8B", cpu_offload=True, **sharded) < usual - 15
    together, spread = (training_gib("235B-A22B", parallel={"fsdp": 64, "expert": n}) for n in (1, 8))
    assert spread < together - 10


def test_experts_that_no_axis_divides_evenly_are_counted_on_the_fullest_rank():
    def resting(ranks):
        memory_inputs = demand_of(AutoConfig.for_model("mixtral"), 128, trainer={"parallel": {"fsdp": ranks}})
        return EngineEstimate(memory_inputs, memory_inputs.job.trainer, "bfloat16").resting() / GIB

    assert resting(16) == pytest.approx(resting(8) / 2, rel=0.02)
    assert resting(24) == pytest.approx(resting(8), rel=0.03)


@pytest.mark.parametrize("architecture", [*PACKED_MODELS, *UNLISTED_MODELS])
def test_every_architecture_gets_a_plan(architecture):
    config = AutoConfig.for_model(architecture, num_hidden_layers=4)
    memory_inputs = demand_of(config, 128, trainer={"parallel": {"fsdp": 64}}, placement="separate")
    memory = plan_cluster(memory_inputs, cluster_of(65, 1000)).memory
    assert memory.gpu_bytes["rollout"] > 2 * memory_inputs.shape.parameters
    assert memory.gpu_bytes["trainer"] > 16 * memory_inputs.shape.parameters / 64


@pytest.mark.parametrize(
    ("name", "gpus", "settings", "message"),
    [
        (
            "8B",
            1,
            {},
            r"does not fit 79.1 GiB .* needs 85.* 2 GPUs with `gpus=2`, or 1 GPU and \d+ GiB of host",
        ),
        (
            "4B",
            8,
            KL | {"gpus": 1, "trainer": {"idle_offload": "none"}},
            "reference 10.* with `gpus=1 trainer.idle_offload=auto`$",
        ),
        ("8B", 8, {"trainer": {"parallel": {"fsdp": 16}}}, "GPUs is 8, and the job needs 16.*fsdp=null`$"),
        ("0.6B", 1, {"trainer": {"token_budget": 900_000}}, "1 GPU with `gpus=1 trainer.token_budget=null`$"),
        ("235B-A22B", 8, {}, r"It would fit (\d\d) GPUs with `gpus=\1`"),
    ],
)
def test_a_refusal_gives_overrides_that_fit(tmp_path, name, gpus, settings, message):
    memory_inputs = demand_of(qwen3(name), 128, **settings)
    with pytest.raises(BadInput, match=message) as refusal:
        plan_cluster(memory_inputs, Cluster.of(gpus))
    (tmp_path / "job.yaml").write_text(dump_job(memory_inputs.job))
    options = re.findall(r"(\d+) GPUs? [^`]*`([^`]+)`", str(refusal.value).partition("It would fit")[2])
    assert options
    for count, overrides in options:
        job = load_job(tmp_path / "job.yaml", overrides.split())
        assert plan_cluster(replace(memory_inputs, job=job), Cluster.of(int(count))).layout.gpus == int(count)


def test_a_job_that_nothing_fits_is_told_so():
    with pytest.raises(BadInput, match="No layout of up to 512 such GPUs fits"):
        planned("32B", 2)


def test_a_run_plans_for_its_own_device(tmp_path, tiny):
    plan = make_plan(tiny_job(tmp_path, tiny(), device="auto", lora={"rank": 4}))
    on_cpu = plan_memory(plan, make_layout(plan.job, Cluster.of(0)), None)
    assert (on_cpu.checkpointing, on_cpu.offloading, on_cpu.gpu_bytes) == ("none", "none", {})
    with pytest.raises(BadInput, match=r"does not fit 3 GiB .* Other processes may hold memory"):
        plan_memory(plan, make_layout(plan.job, Cluster.of(1)), 3 * GIB)


def test_a_job_on_the_cpu_shrinks_to_fit_its_host_or_is_refused():
    text = demand_of(qwen3("0.6B"), 1200, device="cpu", algorithm={"group_size": 4})
    encoder = replace(text.shape, encoder_layers=12, encoder_input_values=16 * 768)  # SmolVLM's
    counts = replace(text.parameter_counts, trains_vision_encoder=True)
    images = replace(text, shape=encoder, parameter_counts=counts, largest_visual=1088, largest_tile=64)
    layout = make_layout(text.job, Cluster.of(0))

    def need(inputs):
        return sum(budget_cpu(inputs, layout, math.inf).cpu_bytes.values())

    frozen = replace(images, parameter_counts=text.parameter_counts)
    assert need(images) - need(frozen) >= 3247 * 12 * 16 * 768 * 4 - 1  # each block's input, for a whole row
    assert 0 < need(replace(images, is_tiled=True)) - need(frozen) < 1.1 * GIB  # all blocks, for one tile
    assert budget_cpu(text, layout, math.inf).trainer_budget == 2048

    choices = []

    def tighten(capacity):
        memory = budget_cpu(images, layout, capacity)
        choices.append((memory.trainer_budget, memory.checkpointing))
        tighten(sum(memory.cpu_bytes.values()) - 1)

    with pytest.raises(DoesNotFit, match=r"free host memory: it needs [\d.]+ GiB \(trainer [\d.]+, rollout"):
        tighten(math.inf)
    # A whole group stays in one row for as long as it can.
    assert list(dict.fromkeys(choices)) == [(3247, "none"), (3247, "full"), (1711, "full")]


CGROUPS = [
    ("0::/job/step", "", "memory.max", "anon {}\nshmem 100", "memory.events"),
    (
        "4:memory:/job/step\n0::/",
        "memory",
        "memory.limit_in_bytes",
        "total_rss {}\ntotal_shmem 100",
        "memory.oom_control",
    ),
]


@pytest.mark.parametrize("files", CGROUPS, ids=["v2", "v1"])
def test_a_limit_on_any_enclosing_cgroup_counts(tmp_path, monkeypatch, files):
    membership, root, limit, used, counter = files
    (own := tmp_path / root / "job/step").mkdir(parents=True)
    (tmp_path / "memberships").write_text(membership)
    for group, most, taken in ((own, "max", 200), (own.parent, "5000", 900)):
        (group / limit).write_text(most)
        (group / "memory.stat").write_text(used.format(taken))
    (own / counter).write_text("under_oom 0\noom_kill 3\n")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(hardware, "_MEMBERSHIPS", tmp_path / "memberships")
    assert hardware.free_host_bytes() == 4000
    assert hardware.oom_kills(hardware.oom_counter()) == 3


@pytest.fixture
def check(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(cluster, "visible_gpus", list)
    (tmp_path / "job.yaml").write_text(dump_job(tiny_job(tmp_path, tiny(), device="auto", **KL)))

    def run(*arguments):
        command = ["check", str(tmp_path / "job.yaml"), *arguments]
        return " ".join(CliRunner().invoke(app, command, catch_exceptions=False).output.split())

    return run


def test_check_prints_each_role_s_memory_on_a_cluster(check):
    printed = check("--gpus", "4", "--gpu-gib", "40", "prompts_per_step=4")
    assert "on the cluster 4 GPUs, colocated" in printed
    assert "4 trainer (fsdp 4), 4 reference (fsdp 4), 4 rollout" in printed
    for role in ("trainer", "reference", "rollout"):
        assert re.search(rf"{role} memory \d+\.\d GiB per GPU", printed)
    assert "of 40.0 GiB" in printed


def test_a_cluster_s_plan_needs_no_weights_and_counts_offloaded_state(check, tiny, tmp_path):
    bare = shutil.copytree(tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    qwen3("4B").save_pretrained(bare)
    printed = check(
        "--gpus", "2", f"model={bare}", "trainer.parallel.fsdp=2", "trainer.idle_offload=optimizer"
    )
    assert "weights not read" in printed
    assert "host memory 30.0 GiB" in printed  # two float32 moments for each of 4.02 billion parameters
    with pytest.raises(BadInput, match="no readable safetensors weights"):
        check(f"model={bare}")


def test_not_fitting_this_machine_is_only_a_warning(check):
    assert "warning on this machine, the number of GPUs is 0" in check("device=cuda")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "--gpus 2 trainer.parallel.fsdp=4",
            "GPUs is 2, and the job needs 4 for .*fsdp: 4. It would fit 2 GPUs",
        ),
        ("--gpu-gib 1", "does not fit 1 GiB"),
        ("--gpu-gib nan", "--gpu-gib must be above 0"),
        ("--gpus 1 device=cpu", "no effect on a job with device: cpu"),
    ],
)
def test_check_refuses_what_a_named_cluster_cannot_run(check, arguments, message):
    with pytest.raises(BadInput, match=message):
        check(*arguments.split())


def test_the_manual_s_table_is_the_calculated_one(pytestconfig):
    assert f"\n\n{layouts.table()}\n\n" in (pytestconfig.rootpath / "docs/memory.md").read_text()


@pytest.mark.parametrize(("cache_gib", "sequences"), [(None, 256), (1, 7)])
def test_the_cache_holds_the_states_of_every_sequence_that_vllm_may_run(cache_gib, sequences):
    config = AutoConfig.for_model("qwen3_5_text", hidden_size=256, intermediate_size=256)
    rollout = {"max_new_tokens": 4, "cache_gib": cache_gib}
    memory = plan_cluster(demand_of(config, 16, prompts_per_step=32, rollout=rollout), Cluster.of(1)).memory
    state = 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    assert memory.max_sequences == sequences
    assert memory.cache_bytes > sequences * 2 * config.layer_types.count("linear_attention") * state


def test_linear_attention_gets_longer_rows_where_they_fit():
    memory_inputs = demand_of(
        AutoConfig.for_model("qwen3_5_text", hidden_size=256, intermediate_size=256), 128
    )
    assert plan_cluster(memory_inputs, cluster_of(1, 139)).memory.trainer_budget == 32_768
    assert plan_cluster(memory_inputs, cluster_of(1, 24)).memory.trainer_budget < 16_384


@pytest.mark.parametrize(
    ("gpus", "prompts", "staleness", "sequences"),
    [(1, 32, 0, 256), (1, 32, 1, 512), (2, 32, 2, 256), (2, 32, 3, 512), (2, 4, 2, 96)],
)
def test_rollouts_that_run_ahead_queue_unless_they_share_the_gpu(gpus, prompts, staleness, sequences):
    memory_inputs = demand_of(
        qwen3("0.6B"), 16, prompts_per_step=prompts, rollout={"max_staleness": staleness}
    )
    assert plan_cluster(memory_inputs, cluster_of(gpus, 79)).memory.max_sequences == sequences
