"""An episode with branches trains as one sample, and each of its calls as if it were alone."""

import pytest
import torch

from paceline.protocol.config.algorithms import DistillSpec, DrGrpoSpec, GrpoSpec, GspoSpec, PpoSpec
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.controller.rollout.trajectory import CallRecord, Episode, Trajectory
from paceline.workers.algorithms.advantages import sample_advantages, set_advantages
from tests.tiny import VOCABULARY
from tests.workers import reference
from tests.workers.algorithms import by_verl, plain
from tests.workers.algorithms.samples import off_policy, off_value
from tests.workers.algorithms.updates import (
    SCALAR,
    Expected,
    assert_matches,
    distillation_setup,
    learn,
    score_as_teacher,
    update,
)
from tests.workers.episode_groups import branch_of, calls_alone, flat_batch, random_episodes

pytestmark = pytest.mark.usefixtures("one_rank")
GSPO = GspoSpec(clip=0.2, clip_high=0.1, epochs=2, minibatches=1, entropy_coef=0.1, kl_coef=0.1)
AMPLE = {"token_budget": 1024}
TIGHT = {"token_budget": 2, "stretches_budget": True}  # A row holds no more than the longest branch.


def episodes():
    batch, sampled = random_episodes(seed=0)  # Its trees are five deep, and one group shares no prompt.
    return batch, sampled, flat_batch(sampled)


def with_fields_of(flat, batch):
    mask = batch.tokens.loss_mask
    for name, values in flat.tokens.items():
        if name not in ("ids", "loss_mask"):
            setattr(batch.tokens, name, values.new_zeros(len(mask)).masked_scatter(mask, values))
    return batch


def policy_case(folder, spec):
    (batch, sampled, flat), model = episodes(), reference.load(folder)
    policy = torch.distributions.Categorical(logits=calls_alone(sampled, lambda ids: model(ids).logits))
    logprob = policy.log_prob(flat.tokens.ids)
    loss, metrics = by_verl.policy_loss(spec, off_policy(flat, logprob), logprob, policy.entropy())
    return with_fields_of(flat, batch), Expected.of(model, loss, metrics)


@pytest.mark.parametrize(
    ("variant", "layout", "settings"),
    [
        ("llama-tied", "", AMPLE),
        ("llama-tied", "", TIGHT),
        ("llama-tied", "", AMPLE | {"share_prompts": False}),
        ("llama-tied", "fsdp=2", AMPLE),
        ("llama-tied", "fsdp=2", TIGHT),
        ("llama-tied", "context=2", AMPLE),
        ("mistral", "", AMPLE),
        ("qwen3_5_text", "", AMPLE),
        ("gptj", "", AMPLE),
        pytest.param("qwen3_5_text", "fsdp=2", TIGHT, marks=pytest.mark.full),
        pytest.param("llama-tied", "tensor=2", TIGHT, marks=pytest.mark.full),
        pytest.param("llama-tied", "pipeline=2", TIGHT, marks=pytest.mark.full),
    ],
)
def test_a_loss_on_whole_episodes_has_the_gradient_of_each_call_alone(on, tiny, variant, layout, settings):
    batch, expected = policy_case(tiny(variant), GSPO)
    assert_matches(on(layout, update, tiny(variant), GSPO, batch, settings), expected, evaluation=False)


@pytest.mark.parametrize(
    "spec", [GrpoSpec(aggregation="sequence"), GrpoSpec(sampler_correction="sequence"), DrGrpoSpec()]
)
def test_an_episode_counts_once_wherever_it_is_split(on, tiny, spec):
    batch, expected = policy_case(tiny(), spec)
    whole, split = (update(tiny(), spec, batch, settings) for settings in (AMPLE, TIGHT))
    assert_matches([whole, split], expected, evaluation=False)
    assert whole.result.tokens_computed < split.result.tokens_computed


def test_a_critic_values_each_token_in_its_own_context(classifier):
    (batch, sampled, flat), model = episodes(), plain.load_classifier(classifier())
    values = model.score(calls_alone(sampled, lambda ids: model.base_model(ids).last_hidden_state))[:, 0]
    expected = Expected.of(model, *by_verl.value_loss(PpoSpec(), off_value(flat, values), values))
    assert_matches([update(classifier(), PpoSpec(), with_fields_of(flat, batch), SCALAR | TIGHT)], expected)


def test_a_student_meets_its_teacher_in_each_tokens_own_context(tiny):
    (batch, sampled, _), spec = (
        episodes(),
        DistillSpec(teacher="t", source="student", divergence="reverse_kl"),
    )
    student, teacher = (reference.load(tiny(variant)) for variant in ("llama-tied", "qwen3"))
    own, target = (
        calls_alone(sampled, lambda ids, model=model: model(ids).logits).log_softmax(1)
        for model in (student, teacher)
    )
    expected = reference.gradients(student, (own.exp() * (own - target.detach())).sum(1).mean())
    settings = {"distillation": distillation_setup(spec, VOCABULARY)}
    from_teacher = score_as_teacher(tiny("qwen3"), batch, settings | TIGHT)
    reference.assert_same_tensors(
        learn(tiny(), spec, batch, from_teacher, settings | AMPLE).gradients, expected
    )


def interleaved():
    """The agent calls the model, asks it something aside, and goes on with its first conversation."""
    main = branch_of([5, 6, 10, 11, 7, 30, 31], [False, False, True, True, False, True, True])
    aside = branch_of([8, 9, 9, 20], [False, False, False, True])
    calls = [
        CallRecord(None, [], {}, *sizes, "stop", branch)
        for *sizes, branch in ((2, 2, 0), (3, 1, 1), (5, 2, 0))
    ]
    return Trajectory([main, aside], episode=Episode(calls=calls))


def test_returns_run_over_an_episodes_calls_in_the_order_of_time():
    batch, spec = group_batch([interleaved()], 2), PpoSpec(gamma=0.5, gae_lambda=1, whiten=False, kl_coef=0)
    batch.tokens.old_value = torch.zeros(len(batch.tokens))
    set_advantages(batch, torch.tensor([16.0]), spec)
    assert batch.sampled_ids() == [[10, 11, 20, 30, 31]]
    assert batch.tokens.advantage[batch.tokens.loss_mask].tolist() == [1, 2, 4, 8, 16]


def test_the_length_penalty_measures_the_longest_branch_past_the_rows_prompt():
    other = Trajectory([branch_of([4, 4, 12], [False, False, True])], episode=Episode())
    batch, spec = group_batch([interleaved(), other], 2), PpoSpec(overlong_penalty=1, overlong_tokens=4)
    assert (batch.longest, batch.response_lengths().tolist()) == (7, [5, 1])
    assert sample_advantages([0.0, 0.0], batch, spec, max_new_tokens=6) == [-0.75, 0]
