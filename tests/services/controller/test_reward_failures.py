import pytest

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.config.job import JobSpec
from paceline.protocol.episodes import StepResult
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import Reward, Row
from paceline.services.controller.evaluation.figures import Slice, figures_of
from paceline.services.controller.rollout.trajectory import Episode
from paceline.services.controller.scoring.group_scorer import (
    ScoredGroup,
    has_group_baseline,
    penalized_as_one,
    with_advantages,
)
from paceline.services.controller.scoring.reward_failures import WINDOW, FailureWatch, TracebackLog, penalized
from tests.services.records import sample
from tests.workers.rewards.in_process import Scorer
from tests.workers.rewards.rig import own, request, totals

SCORED, ABSTAINED = Reward(total=1, parts={}), Reward(total=None, parts={}, abstains=True)
FAILED = Reward(total=None, parts={}, error="it raised KeyError", traceback="Traceback: line 3")


def test_a_high_share_of_failures_stops_the_job_with_the_traceback():
    watch = FailureWatch(0.5)
    watch.check([FAILED] * 49 + [SCORED] * 41 + [ABSTAINED] * 10)
    with pytest.raises(JobFailed, match=r"50 of the last 100 .* it raised KeyError\nTraceback: line 3"):
        watch.check([FAILED] * 50 + [SCORED] * 50)


def test_small_steps_are_judged_together():
    watch = FailureWatch(0.5)
    for _ in range(WINDOW // 4 - 1):
        watch.check([FAILED, FAILED, FAILED, SCORED])
    with pytest.raises(JobFailed, match=f"of the last {WINDOW}"):
        watch.check([FAILED, SCORED, SCORED, SCORED])


@pytest.fixture
def graded(tmp_path):
    """A completion is its own reward, and a second part takes 0.1 off for each space."""
    source = """
        def f(completion): return None if completion == "none" else float(completion)
        def spaces(completion): return -completion.count(" ")
    """
    scorer = Scorer([own(tmp_path, source), own(tmp_path, source, "spaces", weight=0.1)])
    return lambda *completions: scorer.score(request(*completions))


def group(rewards):
    batch = Batch.of_group([1], [Completion([3, 2], [0.0] * 2, [0] * 2, False)] * len(rewards))
    return ScoredGroup(None, Row(prompt="?"), batch, [""] * len(rewards), rewards, [None] * len(rewards))


def job_of(algorithm):
    return JobSpec(model="m", data={"train": "rows.jsonl"}, reward="exact", algorithm=algorithm)


@pytest.mark.parametrize(
    ("completions", "expected"),
    [
        (["1", "0.5", "x"], [1, 0.5, 0]),
        (["1", "-1", "x"], [1, -1, -1]),
        (["x"], [0]),
        (["1", "-0.1", "x     "], [1, -0.1, -0.5]),  # Its other part's penalty stays.
        (["1", "nan", "inf"], [1, None, None]),
    ],
)
def test_a_sample_that_breaks_its_grader_does_no_better_than_any_other(graded, completions, expected):
    assert totals(penalized(graded(*completions), "penalize")) == expected


def test_skip_leaves_a_failed_sample_unscored(graded):
    assert totals(penalized(graded("1", "-1", "x"), "skip")) == [1, -1, None]


@pytest.mark.parametrize(
    "algorithm", ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo"]
)
def test_every_algorithm_treats_a_failed_sample_as_the_worst_wrong_one(graded, algorithm):
    job, completions = job_of(algorithm), ["1", "-1", "x"]
    parts = [completions] if has_group_baseline(job) else [[each] for each in completions]
    groups = [with_advantages(group(penalized(graded(*each), "penalize")), job) for each in parts]
    if not has_group_baseline(job):
        groups = penalized_as_one(groups, job, trains=True)
    right, wrong, failed = (advantage for each in groups for advantage in each.advantages)
    assert failed == wrong < 0 < right


def test_an_episode_is_at_fault_for_its_environments_failure_once_it_has_had_a_turn():
    failure, turns = StepResult(error="it raised"), [{"role": "assistant", "content": "x"}]
    episodes = [
        Episode(turns=turns, reward=-0.5),
        Episode(turns=turns, reward=0.75, failure=failure),
        Episode(turns=turns, reward=-2, failure=failure),
        Episode(failure=failure),
    ]
    rewards = [episode.own_reward() for episode in episodes]
    assert totals(penalized(rewards, "penalize")) == [-0.5, -0.5, -2, None]


@pytest.mark.parametrize("on_failure", ["penalize", "skip"])
@pytest.mark.parametrize(
    ("completions", "mean"),
    [(["1"] * 4 + ["x"] * 16, 0.2), (["1"] * 4 + ["nan"] * 16, 0.2), (["1", "-1", "x", "nan"], -0.5)],
)
def test_a_held_out_figure_covers_all_its_rows(graded, on_failure, completions, mean):
    job = JobSpec(model="m", data={"train": "r.jsonl"}, reward="exact", scoring={"on_failure": on_failure})
    groups = penalized_as_one([group(graded(each)) for each in completions], job, trains=False)
    rewards = [each.rewards[0] for each in groups]
    samples = [[sample(reward=each.total, rewards=each.parts, error=each.error)] for each in rewards]
    record, _ = figures_of({"all": Slice(len(samples), samples, range(len(samples)))}, job)
    assert (record.reward_mean, record.failed) == (mean, sum(each in ("x", "nan") for each in completions))


def test_nan_counts_towards_the_share_of_failures(graded):
    with pytest.raises(JobFailed, match=r"51 of the last 64 .* reward 'f' gave NaN"):
        FailureWatch(0.5).check(graded(*["nan"] * 51, *["1"] * 13))


def test_each_distinct_traceback_is_logged_once_also_across_a_resume(graded, tmp_path):
    for step in (1, 2):
        TracebackLog(tmp_path).add(step, graded("1", f"x{step}", "y", "nan"))
    text = (tmp_path / "reward-errors.log").read_text()
    assert [text.count(part) for part in ("Traceback", "gave NaN", "first at step 1", "step 2")] == [
        1,
        1,
        2,
        0,
    ]
