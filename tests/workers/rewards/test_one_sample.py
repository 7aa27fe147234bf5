import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.errors import BadInput
from tests.workers.rewards.in_process import Scorer
from tests.workers.rewards.rig import request


@pytest.fixture
def scorer(tmp_path):
    def scorer(source, **weights):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        specs = (weights or {"f": 1}).items()
        return Scorer([RewardSpec(name=f"{tmp_path}/mine.py:{name}", weight=share) for name, share in specs])

    return scorer


def score(scorer, *completions):
    return scorer.score(request(*completions))


def totals(scorer, *completions):
    return [reward.total for reward in score(scorer, *completions)]


def test_a_right_answer_scores_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(totals, Scorer([RewardSpec(name="numeric")]), "It is 4.", "5", "").result()
    assert scores == [1, 0, 0]


def test_a_reward_gets_by_name_what_it_asks_for(scorer):
    source = """
        def f(tests, truncated, *, completion, completion_ids, prompt, answer, absent=3):
            return (tests, truncated, completion, completion_ids, prompt, answer, absent) == (
                ["a", "b"], False, "x", [7, 2], "2 + 2?", "4", 3
            )
        def g(completion, **rest):
            return sorted(rest) == ["answer", "completion_ids", "prompt", "tests", "truncated"]
    """
    assert score(scorer(source, f=1, g=1), "x")[0].parts == {"f": 1, "g": 1}


@pytest.mark.parametrize("missing", ["None", "float('nan')", "float('inf')", "-float('inf')"])
def test_a_reward_that_is_no_finite_number_leaves_the_sample_unscored(scorer, missing):
    rewards = score(
        scorer(f"def f(completion): return int(completion) if completion else {missing}"), "1", "", "0", "1"
    )
    assert [reward.total for reward in rewards] == [1, None, 0, 1]
    assert (rewards[1].parts, rewards[1].is_at_fault) == ({"f": None}, False)
    assert (rewards[1].error is None) == (missing == "None")


def test_in_a_weighted_sum_none_drops_one_part_and_a_fault_the_sample(scorer):
    source = """
        def f(completion): return 1
        def g(completion): return None if completion == "none" else float(completion)
    """
    rewards = score(scorer(source, f=2, g=-10), "3", "none", "nan", "inf", "raises", "1e308")
    assert [reward.total for reward in rewards] == [-28, 2, None, None, None, None]
    assert rewards[0].parts == {"f": 1, "g": 3}
    assert [reward.error is not None for reward in rewards] == [False] * 2 + [True] * 4
    assert [reward.is_at_fault for reward in rewards] == [False] * 4 + [True, False]


def test_the_failure_of_a_part_that_is_only_logged_is_counted_and_costs_nothing(scorer):
    (reward,) = score(scorer("def f(completion): return 1\ndef g(completion): 1 / 0", f=1, g=0), "x")
    assert (reward.total, reward.is_at_fault) == (1, False)
    assert "ZeroDivisionError" in reward.error


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", "reward 'f' raised ZeroDivisionError: division by zero (mine.py, line 2)"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("return '1'", "it returned '1', not a number or None"),
        ("return [1.0]", "it returned [1.0], not a number or None"),
    ],
)
def test_a_failing_reward_says_why_and_spares_the_other_samples(scorer, body, message):
    failed, fine = score(scorer(f"def f(completion):\n  if completion: {body}\n  return 1"), "x", "")
    assert (failed.total, fine.total, fine.error) == (None, 1, None)
    assert message in failed.error


def test_a_reward_cannot_change_the_row_for_the_next_sample(scorer):
    assert totals(scorer("def f(completion, tests): tests.pop(); return len(tests)"), "x", "y") == [1, 1]


def test_an_async_reward_keeps_one_event_loop(scorer):
    source = """
        import asyncio
        loops = set()
        async def f(completion):
            loops.add(asyncio.get_running_loop())
            return len(loops)
    """
    assert totals(scorer(source), "x", "y") == [1, 1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(response, **rest): ...", "must have a parameter called 'completion'"),
        ("def f(answer, /, completion): ...", "called with named arguments"),
        ("f = max", "no signature"),
        ("class f:\n  def __call__(self, completion): ...", "make an instance"),
    ],
)
def test_a_reward_that_cannot_be_called_is_refused_at_once(scorer, source, message):
    with pytest.raises(BadInput, match=message):
        scorer(source)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["numerical"], "did you mean 'numeric'"),
        (["mine"], "file.py:function"),
        (["exact"] * 2, "two rewards"),
    ],
)
def test_unknown_and_repeated_names_are_refused(names, message):
    with pytest.raises(BadInput, match=message):
        Scorer([RewardSpec(name=name) for name in names])


def test_turns_are_those_of_the_episode_or_else_the_one_reply(scorer):
    turns = [{"role": role, "content": "x"} for role in ("assistant", "tool", "assistant")]
    counting = scorer("def f(completion, turns): return len(turns) + (turns[-1]['content'] == completion)")
    assert counting.score(request("x", turns=[turns]))[0].total == 4
    assert totals(counting, "y") == [2]


def test_a_plain_reward_may_run_an_event_loop_or_return_a_coroutine(scorer):
    source = """
        import asyncio
        def f(completion): return asyncio.run(asyncio.sleep(0, 3))
        def g(completion): return asyncio.sleep(0, 4)
    """
    assert score(scorer(source, f=1, g=1), "x")[0].parts == {"f": 3, "g": 4}
