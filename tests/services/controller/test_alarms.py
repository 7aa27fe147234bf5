import pytest

from paceline.protocol.errors import JobFailed
from paceline.services.controller.reports.alarms import MAX_SKIPPED_STEPS, NO_SIGNAL_STEPS, Alarms
from tests.services.records import metrics


def warnings(alarms, errors=(), **changes):
    return dict(alarms.check(metrics(**changes), list(errors)))


def test_equal_rewards_for_many_steps_warn_of_no_signal_and_then_only_rarely():
    alarms = Alarms("float32")
    raised = {step: found for step in range(1, 61) if (found := warnings(alarms, no_signal_share=1))}
    assert list(raised) == [5, 55]
    assert raised[5]["no_signal"].startswith("no reward signal for 5 steps")


def test_tool_calls_that_mostly_fail_warn_in_the_third_step():
    alarms = Alarms("float32")
    raised = [
        warnings(alarms, tool_failure_share=share).get("tool_failures") for share in (1, 0.5, 1, 1, 0.75)
    ]
    assert raised == [None] * 4 + ["75% of the tool calls fail (see logs/environment-0.log)"]


def test_one_group_with_signal_restarts_the_count():
    alarms = Alarms("float32")
    shares = ([1] * (NO_SIGNAL_STEPS - 1) + [0.75]) * 3
    assert not any(warnings(alarms, no_signal_share=share) for share in shares)


@pytest.mark.parametrize(
    ("precision", "gap", "staleness", "rings"),
    [
        ("float32", 0.02, 0, True),
        ("float32", 1e-5, 0, False),
        ("float32", None, 0, True),
        ("bfloat16", 0.02, 0, False),
        ("bfloat16", 0.2, 0, True),
        ("bfloat16", 0.2, 1, False),
        ("bfloat16", 0.6, 1, True),
    ],
)
def test_a_gap_rings_above_the_noise_and_when_it_is_not_finite(precision, gap, staleness, rings):
    assert ("logprob_gap" in warnings(Alarms(precision), logprob_gap=gap, staleness=staleness)) == rings


def test_every_skipped_update_is_reported_with_its_reason():
    alarms = Alarms("float32")
    assert "unscored or masked" in warnings(alarms, skipped="no_tokens")["skipped_update"]
    assert "not finite" in warnings(alarms, skipped="non_finite_gradient")["skipped_update"]


@pytest.mark.parametrize(
    "stalled",
    [
        {"skipped": "no_tokens"},
        {"skipped": "non_finite_gradient"},
        {"skipped": "non_finite_gradient", "updates": 1, "value_mean": 0.5},  # only the critic
    ],
)
def test_endless_skipped_updates_fail_the_job(stalled):
    alarms, partly = Alarms("float32"), {"skipped": "non_finite_gradient", "updates": 3}
    almost = [stalled] * (MAX_SKIPPED_STEPS - 1)
    for step in [*[{"skipped": "critic_warmup"}] * 50, *[partly] * 50, *almost, {"updates": 1}, *almost]:
        warnings(alarms, **step)
    with pytest.raises(JobFailed, match="20 steps in a row have skipped their update"):
        warnings(alarms, **stalled)


def test_reward_errors_are_counted_and_not_repeated_every_step():
    alarms = Alarms("float32")
    assert warnings(alarms, ["boom", "bang"]) == {
        "reward_error": "2 samples failed to score (see logs/reward-errors.log): boom"
    }
    assert warnings(alarms, ["boom"]) == {}


def first_warning(kind, steps, alarms=None):
    alarms = alarms or Alarms("bfloat16")
    return next((number for number, step in enumerate(steps, 1) if kind in warnings(alarms, **step)), None)


@pytest.mark.parametrize(
    ("kind", "key", "before", "after", "step"),
    [
        ("entropy_collapse", "entropy", 2.0, 0.05, 30),
        ("entropy_collapse", "entropy", 2.0, 0.5, None),
        ("entropy_collapse", "entropy", 0.06, 0.05, None),
        ("growing_gap", "logprob_gap", 0.01, 0.06, 25),
        ("growing_gap", "logprob_gap", 0.001, 0.01, None),  # within bfloat16's noise
        ("truncation", "truncated_share", 0.1, 0.8, 25),
        ("truncation", "truncated_share", 0.1, 0.4, None),
        ("repeated_skips", "skipped", None, "non_finite_gradient", 23),
        ("repeated_skips", "skipped", None, "critic_warmup", None),
    ],
)
def test_a_change_after_twenty_steps_rings_once_it_has_lasted(kind, key, before, after, step):
    assert first_warning(kind, [{key: before}] * 20 + [{key: after}] * 20) == step


def test_a_resumed_run_compares_with_its_own_beginning():
    alarms = Alarms("bfloat16", first=[metrics(entropy=2.0)] * 10)
    assert first_warning("entropy_collapse", [{"entropy": 0.05}] * 20, alarms) == 10


def test_a_limit_of_a_few_tokens_is_meant_to_cut():
    assert (
        first_warning("truncation", [{"truncated_share": 1}] * 9, Alarms("float32", max_new_tokens=4)) is None
    )
