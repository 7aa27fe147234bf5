import textwrap
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.errors import BadInput
from protocol.job import RewardSpec
from protocol.messages import RewardRequest, Row
from workers.rewards.builtin import exact, final_number, numeric
from workers.rewards.scorer import Scorer

ROW = Row(prompt="2 + 2?", answer="4", columns={"tests": ["a", "b"]})


@pytest.fixture
def scorer(tmp_path):
    def scorer(source, **weights):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        specs = (weights or {"f": 1}).items()
        return Scorer([RewardSpec(name=f"{tmp_path}/mine.py:{name}", weight=share) for name, share in specs])

    return scorer


def score(scorer, *completions, row=ROW):
    count = len(completions)
    request = RewardRequest(
        row=row, completions=completions, completion_ids=[[7, 2]] * count, truncated=[False] * count
    )
    return scorer.score(request)


def totals(scorer, *completions):
    return [reward.total for reward in score(scorer, *completions)]


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("1,080", "1080", 1),
        ("1080", "1,080", 1),
        ("27.0", "27", 1),
        ("-3", "3", 0),
        ("0.5", "0", 0),
        ("0", "0", 1),
        ("", "0", 0),
        ("", "", 0),
        ("no idea", "no number", 0),
        ("So she has 72.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("5", "1e-5", 0),
        ("9007199254740993", "9007199254740992", 0),
    ],
)
def test_numeric_compares_values(completion, answer, reward):
    assert numeric(completion, answer) == reward


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 then 4, so 7.", "7"),
        ("$1,234,567.50", "1234567.5"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("10-3", "3"),
        ("x = -$3", "-3"),
        ("\N{MINUS SIGN}3", "-3"),
        ("it is \N{EN DASH}3", "-3"),
        ("3/4", "0.75"),
        ("1/1,000", "0.001"),
        ("1/2.5", "0.4"),
        ("2.5e-3", "0.0025"),
        ("3eggs", "3"),
        ("#### 5 apples in 2 bags", "5"),
        (r"\boxed{1} or \boxed{\text{only }2} of 3", "2"),
        (r"\boxed{-\dfrac{1}{2}}", "-0.5"),
        (r"\boxed{2\frac{1}{2}}", "2.5"),
        (r"-2 \frac{1}{2}", "-2.5"),
        (r"\boxed{\$1{,}080}", "1080"),
        (r"\boxed{1,\!080}", "1080"),
        ("#### Step 1\nAdd them.\n\\boxed{72}", "72"),
        ("\\boxed{1}\n#### 2", "2"),
        (r"so \boxed{12", None),
        ("7 ####", None),
        ("1/0", None),
        ("1e999999999", None),
        pytest.param("9" * 5000, None, id="5000 digits"),
    ],
)
def test_the_final_number_is_read_as_a_person_would(text, number):
    assert final_number(text) == (number and Fraction(number))


@given(st.lists(st.sampled_from([*"019٣²-.,/$e {}", "####", "\\boxed{", "\\frac{1}{2}"])).map("".join))
def test_any_text_matches_itself_exactly_when_it_holds_a_number(text):
    assert numeric(text, text) == (final_number(text) is not None)


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [(" Paris\n", "Paris", 1), ("paris", "Paris", 0), ("27.0", "27", 0), ("0", "0", 1), ("", " ", 0)],
)
def test_exact_ignores_only_outer_space(completion, answer, reward):
    assert exact(completion, answer) == reward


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
    assert (rewards[1].parts, rewards[1].error) == ({"f": None}, None)


def test_in_a_weighted_sum_none_drops_one_part_and_a_fault_the_sample(scorer):
    source = """
        def f(completion): return 1
        def g(completion): return None if completion == "none" else float(completion)
    """
    rewards = score(scorer(source, f=2, g=-10), "3", "none", "nan", "inf", "raises", "1e308")
    assert [reward.total for reward in rewards] == [-28, 2, None, None, None, None]
    assert rewards[0].parts == {"f": 1, "g": 3}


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
