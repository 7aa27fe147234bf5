"""What is checked of teachers, critics and reward models, and planned for them, before any actor starts."""

import json
import re
from dataclasses import replace

import pytest
from rich.console import Console
from transformers import AutoModelForSequenceClassification

from benchmarks.shapes import demand_of, qwen3
from paceline.protocol.config.algorithms import ALGORITHMS
from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.services.cli.summary import plan_summary
from paceline.services.plan.layout import make_layout
from paceline.services.plan.limits.cluster import Cluster
from paceline.services.plan.memory.inputs import ParameterCounts
from paceline.services.plan.plan import make_plan
from paceline.services.plan.search.advice import plan_cluster
from paceline.workers.hf.shape import ModelShape
from tests.services.jobs import offline_job, tiny_job
from tests.tiny import make_tokenizer, save_model


@pytest.fixture
def classifier(tiny, tmp_path):
    def classifier(labels=1):
        folder = tmp_path / "classifier"
        AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=labels).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return str(folder)

    return classifier


def distilling(tmp_path, tiny, teacher, **settings):
    return make_plan(offline_job(tmp_path, tiny(), {"name": "distill", "teacher": str(teacher)} | settings))


def test_a_teacher_with_two_ids_swapped_is_refused(tiny, tmp_path):
    file = save_model(tmp_path / "teacher") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(
        BadInput, match=r"needs the tokenizer of 'model', but '[ab]' is id 1\d there, and 1\d here"
    ):
        distilling(tmp_path, tiny, file.parent)


def test_a_teacher_that_differs_in_padding_is_accepted_and_its_context_binds(tiny, tmp_path):
    assert (
        distilling(tmp_path, tiny, save_model(tmp_path / "wide", vocab_size=128)).distillation.vocabulary
        == 101
    )
    with pytest.raises(BadInput, match="at most 8 fit"):
        distilling(tmp_path, tiny, save_model(tmp_path / "short", max_position_embeddings=8))
    with pytest.raises(BadInput, match="top_k: 101 is all of 101 tokens"):
        distilling(tmp_path, tiny, tiny(), top_k=101)


def test_a_reward_model_needs_one_trained_score_and_is_no_policy(tiny, tmp_path, classifier):
    assert make_plan(tiny_job(tmp_path, tiny(), reward=classifier())).others["reward_model"]
    with pytest.raises(BadInput, match="is a reward model or a classifier"):
        make_plan(tiny_job(tmp_path, classifier()))
    with pytest.raises(BadInput, match="has no trained score head"):
        make_plan(tiny_job(tmp_path, tiny(), reward=str(tiny())))
    with pytest.raises(BadInput, match=r"the reward model: .*score.weight is \(2, 64\)"):
        make_plan(tiny_job(tmp_path, tiny(), reward=classifier(labels=2)))


def test_each_role_is_laid_out_against_its_own_model(tiny, tmp_path):
    critic = {"model": str(tiny("gemma2")), "parallel": {"tensor": 2}}
    with pytest.raises(BadInput, match=r"critic\.parallel\.tensor: 2 is not supported"):
        make_plan(tiny_job(tmp_path, tiny(), algorithm={"name": "ppo"}, critic=critic))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"algorithm": {"name": "ppo", "critic_warmup": 4}},
            "critic_warmup: 4 takes all of the job's 4 steps",
        ),
        ({"algorithm": "ppo", "critic": {"token_budget": 4}}, "critic.token_budget: 4 cannot hold"),
        (
            {"algorithm": {"loss": "rewards.py:letters"}},
            "algorithm.loss: rewards.py:letters asks for 'completion'",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_the_plan(tiny, tmp_path, settings, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        make_plan(tiny_job(tmp_path, tiny(), **settings))


def test_a_micro_batch_must_hold_one_side_of_a_pair(tiny, tmp_path):
    assert make_plan(offline_job(tmp_path, tiny(), "dpo", trainer={"token_budget": 16})).longest_trained == 23
    with pytest.raises(BadInput, match="cannot hold the longest sample, which may take 16 tokens"):
        make_plan(offline_job(tmp_path, tiny(), "dpo", trainer={"token_budget": 15}))


def test_kl_in_the_loss_is_never_k1_unless_asked_for(tiny, tmp_path):
    algorithm = {"name": "ppo", "kl_coef": 0.1, "kl_in": "loss"}
    jobs = (tiny_job(tmp_path, tiny(), algorithm=algorithm | own) for own in ({}, {"kl_estimator": "k1"}))
    assert [job.algorithm.kl_estimator for job in jobs] == ["k3", "k1"]


def test_five_roles_share_one_gpu_and_an_offline_job_gets_no_rollout_engine(tiny, tmp_path):
    ppo = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "reward": "org/judge", "device": "auto"}
    layout = make_layout(tiny_job(tmp_path, tiny(), **ppo), Cluster.of(1))
    claims = [
        assignment.gpu_claim for assignments in layout.assignments.values() for assignment in assignments
    ]
    assert (len(claims), layout.gpus) == (5, 1) and sum(claims) <= 1
    assert make_layout(tiny_job(tmp_path, tiny(), **ppo, placement="separate"), Cluster.of(8)).gpus == 5
    offline = offline_job(tmp_path, tiny(), "dpo", device="auto")
    assert (
        make_layout(offline, Cluster.of(1)).describe(offline)
        == "1 GPU, colocated, bfloat16; actors: 1 trainer, 1 reference"
    )


def with_role(memory_inputs, role, name, **head):
    shape = ModelShape.of(qwen3(name), **head)
    return replace(memory_inputs, others={role: (shape, ParameterCounts.of(shape, None))})


def test_memory_is_planned_for_a_critic_and_a_teacher_and_not_for_a_missing_rollout_engine():
    def ppo(name):
        return with_role(demand_of(qwen3(name), 128, algorithm="ppo"), "critic", name, scalar_head=True)

    assert plan_cluster(ppo("0.6B"), Cluster.of(1)).memory.gpu_bytes["critic"] > 18 * 0.59e9
    with pytest.raises(BadInput, match=r"critic \d+.*It would fit 2 GPUs with `gpus=2`"):
        plan_cluster(ppo("4B"), Cluster.of(1))

    student = demand_of(qwen3("0.6B"), 128, algorithm={"name": "distill", "teacher": "t"}, reward=[])
    memory = plan_cluster(with_role(student, "reference", "8B"), Cluster.of(1)).memory
    assert memory.gpu_bytes.keys() == {"trainer", "reference"}
    assert memory.gpu_bytes["reference"] > 2 * 8.1e9 and not memory.cache_bytes


def test_every_example_passes_its_check(pytestconfig, tmp_path, tiny, classifier):
    names, console = set(), Console(width=200, record=True)
    for file in (pytestconfig.rootpath / "examples/algorithms").glob("*.yaml"):
        stand_ins = {
            "distill": [f"algorithm.teacher={tiny()}"],
            "grpo_on_reward_model": [f"reward={classifier()}"],
        }
        job = load_job(file, [f"model={tiny()}", f"output={tmp_path}/out", *stand_ins.get(file.stem, [])])
        console.print(plan_summary(make_plan(job), gpus=1))
        names.add(job.algorithm.name)
    assert names == set(ALGORITHMS)
    assert re.search(r"its rejected +\d\d</s>", console.export_text())


def test_a_noisy_ratio_gets_a_warning(tmp_path, tiny):
    (warning,) = make_plan(tiny_job(tmp_path, tiny(), lora={"dropout": 0.1})).warnings
    assert warning.startswith("lora.dropout is noise")
