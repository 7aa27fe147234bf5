"""A user's custom loss or advantage must meet the contract, and then matches the built-in one."""

import pytest
import torch

from paceline.protocol.batch import Batch, TokenScores
from paceline.protocol.config.algorithms import DpoSpec, GrpoSpec, GspoSpec, PpoSpec, RlooSpec, SftSpec
from paceline.protocol.errors import BadInput, JobFailed
from paceline.workers.algorithms.advantages import sample_advantages
from paceline.workers.algorithms.contract import check_contract
from paceline.workers.algorithms.registry import make_objective
from tests.workers.algorithms import by_verl
from tests.workers.algorithms.samples import MAX_NEW_TOKENS, given, off_value, with_gaps, with_reference
from tests.workers.algorithms.updates import SCALAR, SPLITS, Expected, assert_matches, update

pytestmark = pytest.mark.usefixtures("one_rank")
CLIPPED = "-torch.minimum((r := {}.exp()) * advantage, r.clamp(0.8, 1.2) * advantage)"
MEAN_LOG_RATIO = "(sample_sum(logprob - old_logprob) / sample_sum(torch.ones_like(logprob)))"
SHARED = {"kl_coef": 0.1, "sampler_correction": "token"}
PAIR = "chosen_logprob, rejected_logprob"


def as_expected(done):
    return Expected(done.result.loss, done.gradients, done.result.loss_metrics)


def assert_trains_like(on, folder, spec, batch, expected):
    check_contract(spec)
    for layout, budget in SPLITS:
        assert_matches(on(layout, update, folder, spec, batch, {"token_budget": budget}), expected)


@pytest.mark.parametrize(
    ("built_in", "parameters", "result"),
    [
        (
            GrpoSpec(**SHARED, entropy_coef=0.3),
            "logprob, old_logprob, advantage",
            CLIPPED.format("logprob.sub_(old_logprob)"),  # in place, which the KL term must not see
        ),
        (
            GspoSpec(**SHARED, clip=0.2, clip_high=0.2),
            "logprob, old_logprob, advantage, sample_sum",
            CLIPPED.format(f"({MEAN_LOG_RATIO}.detach() + logprob - logprob.detach())"),
        ),
    ],
    ids=["by-token", "by-sample"],
)
def test_a_policy_loss_gives_the_built_in_result_however_it_is_split(
    on, tiny, own, built_in, parameters, result
):
    batch = with_gaps(given(5, 3))
    expected = by_verl.policy_update(tiny(), built_in, batch)
    del expected.metrics["clip_fraction"]
    spec = GrpoSpec(
        **built_in.model_dump(include={*SHARED, "entropy_coef", "aggregation"}), loss=own(parameters, result)
    )
    assert_trains_like(on, tiny(), spec, batch, expected)


def test_a_loss_may_train_the_entropy_and_read_the_reference(tiny, own):
    batch, built_in = with_gaps(given()), GrpoSpec(**SHARED, entropy_coef=0.3, kl_estimator="k1")
    by_verl.policy_update(tiny(), built_in, batch)
    batch.tokens.advantage[:], batch.tokens.sampler_logprob = 0, batch.tokens.old_logprob
    loss = own("logprob, reference_logprob, entropy", "0.1 * (logprob - reference_logprob) - 0.3 * entropy")
    spec = GrpoSpec(**SHARED, kl_in="reward", kl_estimator="k1", loss=loss)
    check_contract(spec)
    expected = as_expected(update(tiny(), built_in, batch, {}))
    del expected.metrics["clip_fraction"]
    assert_matches([update(tiny(), spec, batch, {})], expected)


def test_an_sft_loss_gives_the_built_in_result_however_it_is_split(on, tiny, own):
    batch, spec = with_gaps(given()), SftSpec(loss=own("logprob, *, scale=1", "-scale * logprob"))
    assert_trains_like(on, tiny(), spec, batch, as_expected(update(tiny(), SftSpec(), batch, {})))


def test_a_pair_loss_gives_the_built_in_result_however_it_is_split(on, tiny, own):
    sides = [f"({s}_logprob - {s}_reference_logprob) / {s}_length" for s in ("chosen", "rejected")]
    names = (
        f"{PAIR}, chosen_reference_logprob, rejected_reference_logprob, chosen_length, rejected_length, beta"
    )
    spec = DpoSpec(sft_weight=0.5, loss=own(names, f"({sides[0]} - {sides[1]} - 1 / (2 * beta)) ** 2"))
    batch = with_reference(given(), tiny(seed=1))
    expected = as_expected(update(tiny(), DpoSpec(sft_weight=0.5, loss="ipo"), batch, {}))
    assert_trains_like(on, tiny(), spec, batch, expected)
    assert_matches([update(tiny(), spec, batch, {"share_prompts": False})], expected)


def test_a_loss_may_return_plain_zeros_where_it_has_nothing_to_learn(tiny, own):
    result = "-logprob * advantage if advantage.any() else torch.zeros_like(logprob)"
    spec, batch = GrpoSpec(loss=own("logprob, advantage", result)), given()
    check_contract(spec)
    batch.tokens.advantage = torch.zeros(len(batch.tokens))
    done = update(tiny(), spec, batch, {}).result
    assert (done.loss, done.grad_norm, done.skipped) == (0, 0, None)


def test_sample_sum_counts_the_tokens_that_meet_a_condition(own):
    spec = SftSpec(loss=own("logprob, sample_sum", "-logprob / sample_sum(logprob < -1)"))
    batch, logprob = Batch.from_token_ids([5], [[6, 7, 8], [9]]), torch.tensor([-4.0, -0.5, -2.0, -3.0])
    scores = TokenScores(logprob=logprob, entropy=logprob, batch_size=logprob.shape)
    terms = make_objective(spec).terms(scores, batch.tokens, batch.sample_of_tokens())
    assert terms.tolist() == [2, 0.25, 1, 3]


def test_the_critic_keeps_its_own_loss(classifier, own):
    batch = given()
    off_value(batch, batch.tokens.sampler_logprob)
    expected = as_expected(update(classifier(), PpoSpec(), batch, SCALAR))
    assert_matches([update(classifier(), PpoSpec(loss=own("logprob", "-logprob")), batch, SCALAR)], expected)


def test_an_advantage_gives_the_built_in_result_and_sees_only_scored_samples(own):
    spec = RlooSpec(
        advantage=own("rewards", "(rewards - rewards.mean()) * len(rewards) / max(1, len(rewards) - 1)")
    )
    check_contract(spec)
    for rewards in ([1.0, None, 0.0, 0.5], [None] * 4):
        actual, expected = (
            sample_advantages(rewards, given(1, 4), s, MAX_NEW_TOKENS) for s in (spec, RlooSpec())
        )
        assert actual == pytest.approx(expected)


def test_an_advantage_is_given_the_lengths_of_the_scored_samples(own):
    spec, group = GrpoSpec(advantage=own("lengths", "lengths.tolist()")), given(1, 3)
    first, _, last = group.completion_lengths.tolist()
    assert sample_advantages([1.0, float("nan"), 0.0], group, spec, MAX_NEW_TOKENS) == [first, None, last]


@pytest.mark.parametrize(
    ("spec", "parameters", "result", "message"),
    [
        (GrpoSpec(), "logprobs", "-logprobs", "asks for 'logprobs', .* did you mean 'logprob'"),
        (
            GrpoSpec(),
            "logprob, reference_logprob",
            "logprob",
            "'reference_logprob', .* set algorithm.kl_coef",
        ),
        (SftSpec(), "logprob, advantage", "logprob", "asks for 'advantage', .* known: entropy, logprob"),
        (DpoSpec(), "logprob", "logprob", "asks for 'logprob', which this job does not offer"),
        (GrpoSpec(), "*values", "values[0]", r"cannot take '\*values'"),
        (GrpoSpec(), "**values", "values", r"cannot take '\*\*values'"),
        (GrpoSpec(), "logprob", "1 / 0", r"raised ZeroDivisionError: division by zero \(mine.py, line 4\)"),
        (GrpoSpec(), "logprob", "__import__('sys').exit(3)", "raised SystemExit: 3"),
        (GrpoSpec(), "logprob", "logprob.mean()", r"one loss per token, unreduced, not shape \[\]"),
        (GrpoSpec(), "logprob", "None", "one loss per token, unreduced, not None"),
        (DpoSpec(), PAIR, "chosen_logprob.sum()", "one loss per pair, unreduced"),
        (GrpoSpec(), "logprob", "logprob.detach()", "has no gradient"),
        (GrpoSpec(), "entropy", "entropy", "has no gradient"),
        (GrpoSpec(kl_coef=0.1), "old_logprob, advantage", "-old_logprob * advantage", "has no gradient"),
        (DpoSpec(), PAIR, "(chosen_logprob < rejected_logprob).float()", "has no gradient"),
        (GrpoSpec(), "logprob", "logprob.log()", "NaN or infinity"),
        (GrpoSpec(), "logprob, advantage", "logprob / advantage", "NaN or infinity"),
        (
            GrpoSpec(),
            "logprob, old_logprob",
            "(logprob - old_logprob).square().sqrt()",
            "NaN .* first update",
        ),
        (
            GrpoSpec(),
            "logprob, advantage",
            "logprob * (advantage - advantage.mean())",
            "one token's .* 'sample_sum'",
        ),
        (SftSpec(), "logprob", "logprob / len(logprob)", "one token's loss depends on the others"),
        (SftSpec(), "logprob", "logprob * torch.rand_like(logprob)", "or on chance"),
        (SftSpec(), "logprob, sample_sum", "sample_sum(logprob) / len(logprob)", "one sample's loss depends"),
        (DpoSpec(), PAIR, "chosen_logprob - rejected_logprob.mean()", "one pair's loss depends"),
        (SftSpec(), "logprob", "logprob.exp().mul_(2)", "cannot be differentiated: .* inplace operation"),
    ],
)
def test_a_bad_loss_is_refused_with_its_reason(own, spec, parameters, result, message):
    with pytest.raises(BadInput, match=f"^algorithm.loss: .*mine.py:f.* ?{message}"):
        check_contract(spec.model_copy(update={"loss": own(parameters, result)}))


@pytest.mark.parametrize(
    ("parameters", "result", "message"),
    [
        ("scores", "scores", "asks for 'scores', .* known: lengths, rewards"),
        ("rewards", "rewards[9]", "raised IndexError"),
        ("rewards", "rewards.mean()", "one finite number per reward"),
        ("rewards", "'high'", "one finite number per reward; .* it gave 'high'"),
        ("rewards", "None", "one finite number per reward; .* it gave None"),
        (
            "rewards",
            "(rewards - rewards.mean()) / rewards.std()",
            r"for \[0.35, 0.35, 0.35, 0.35\] it gave .*nan",
        ),
        ("rewards", "rewards / (len(rewards) - 1)", r"for \[1.0\] it gave .*inf"),
    ],
)
def test_a_bad_advantage_is_refused_with_its_reason(own, parameters, result, message):
    with pytest.raises(BadInput, match=f"^algorithm.advantage: mine.py:f .*{message}"):
        check_contract(GrpoSpec(advantage=own(parameters, result)))


def test_a_missing_file_or_function_is_refused(own, tmp_path):
    with pytest.raises(BadInput, match=r"^algorithm.loss: .*absent.py does not exist"):
        check_contract(SftSpec(loss=f"{tmp_path}/absent.py:f"))
    with pytest.raises(BadInput, match="has no function 'ff'; did you mean 'f'"):
        check_contract(SftSpec(loss=own("logprob", "logprob") + "f"))


def test_a_loss_that_fails_only_in_training_names_its_line(tiny, own):
    spec = SftSpec(loss=own("logprob", "-logprob if logprob.min() > -2 else 1 / 0"))
    check_contract(spec)
    with pytest.raises(JobFailed, match=r"mine.py:f raised ZeroDivisionError.* line 4"):
        update(tiny(), spec, given(), {})
