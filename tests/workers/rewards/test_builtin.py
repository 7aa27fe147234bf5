from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.workers.rewards.builtin import maths
from paceline.workers.rewards.builtin.choices import chosen_letter
from paceline.workers.rewards.builtin.numbers import final_number
from paceline.workers.rewards.builtin.registry import choice, exact, math, numeric
from paceline.workers.rewards.calls import Context
from tests.workers.rewards.in_process import Scorer
from tests.workers.rewards.rig import request, totals

PIECES = [*"AB c019-.,/$(){}*:\n", "####", "\\boxed{", "Answer: ", " or ", "\\frac{1}{2}"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@pytest.fixture(autouse=True)
def patient_math_verify(monkeypatch):
    monkeypatch.setattr(maths, "_STEP_SECONDS", 300)


def scored(name, answer, *completions, columns=None, **options):
    row = Row(prompt="?", answer=answer, columns=columns or {})
    return Scorer([RewardSpec(name=name, options=options)]).score(request(*completions, row=row))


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
        (r"\boxed{1000000000001}", "1e12", 0),
        ("1000000000001.0", "1000000000000", 0),
        ("It is 18 m².", "18", 1),
        ("It is 18°C.", "18", 1),
        (r"\boxed{5 cm²}", "5", 1),
        (r"\boxed{7^{th}}", "7", 1),
        (r"\boxed{7^{\text{th}}}", "7", 1),
        (r"\boxed {7} in 2 steps", "7", 1),
        (r"\fbox{7} in 2 steps", "7", 1),
        ("答案是-7", "-7", 1),
        ("共有7个苹果", "7", 1),
        ("\\boxed{7}\nI was told to use <answer> tags", "7", 1),
        ("\\boxed{7}\nI was told to use <answer></answer> tags", "7", 1),
        (r"\boxed{101₂}", "1012", 0),
        ("答案是1e3。", "1000", 1),
        ("#### 1: Setup\nSo it is 9.", "9", 1),
        ("#### 1 Setup\nSo it is 9.", "9", 1),
        ("#### Q1\nSo it is 9.", "9", 1),
        ("#### (a) Speed\nSo it is 9.", "9", 1),
        ("#### 2 ways to solve\nSo it is 9.", "9", 1),
        ("3 * 6\n#### 18 dollars each\nI checked it 2 times.", "18", 1),
        ("#### Answer: 72\nI checked it 2 times.", "72", 1),
        ("Answer: Let's think step by step. 16-3-4=9.\n#### 18", "18", 1),
    ],
)
@pytest.mark.parametrize("match", [numeric, math], ids=["numeric", "math"])
def test_numbers_are_compared_by_value(match, completion, answer, reward):
    assert match(completion, answer) == reward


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
        (r"\boxed{3.1 \times 10^{-19}}", "3.1e-19"),
        ("It is 3 \N{MULTIPLICATION SIGN} 10⁸ m/s²", "3e8"),
        (r"\boxed{12 \text{ cm}^2}", "12"),
        (r"\boxed{90^\circ}", "90"),
        ("2½", "2.5"),
        (r"\boxed{3 + 4 = 7}", "7"),
        ("#### **72**", "72"),
        ("<answer>7</answer> after 3 tries", "7"),
        ("\\boxed{25}\n#### 3 ways to check it\n5 by 5", "25"),
        ("#### 第1步\n得 25", "25"),
        ("\\boxed{25}\n\n#### Check", "25"),
        ("5 moles of CO₂", "5"),
        (r"\boxed{\frac{1.5}{3}}", "0.5"),
        ("It is 5!", "5"),
        (r"\boxed{5!}", None),
        (r"\boxed{\frac{\pi}{2}}", None),
        (r"It is \frac{\sqrt{3}}{2}", None),
        (r"\boxed{\frac{1}{\sqrt2}}", None),
        (r"\boxed{\frac{1}{2}^2}", None),
        (r"\boxed{(1/2)^2}", None),
        (r"\boxed{3 \text{ or } 4}", None),
        (r"\boxed{3, 4}", None),
        (r"\boxed{2\pi}", None),
        (r"\boxed{2^{10}}", None),
        (r"\boxed{3 + 4}", None),
        (r"\boxed{3x}", None),
        (r"\boxed{3m+1}", None),
        (r"\boxed{x + 3}", None),
        (r"\boxed{3(x+1)}", None),
        (r"\boxed{3\theta}", None),
        (r"\boxed{\sin 3}", None),
        (r"\boxed{3m}", "3"),
        ("#### 3a.m.", "3"),
        ("#### 3-year", "3"),
        ("1.e5", "100000"),
        ("It is √2", None),
        ("<answer>12", None),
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


@given(
    st.integers(-(10**15), 10**15),
    st.sampled_from(["{}", "{:,}", "{}.0", "{:,}.00"]),
    st.sampled_from(
        ["{}", "3 and 4 give {}.", "#### {}\n2 checks agree", "7 is wrong: \\boxed{{{}}}, in 2 steps"]
    ),
)
def test_an_integer_is_found_however_it_is_written_and_framed(number, spelling, frame):
    text = frame.format(spelling.format(number))
    assert (numeric(text, str(number)), numeric(text, str(number + 1))) == (1, 0)


@given(st.fractions(-1000, 1000, max_denominator=100), st.sampled_from(["{}/{}", "\\frac{{{}}}{{{}}}"]))
def test_a_fraction_is_found_in_a_box(number, spelling):
    text = f"With 5 parts, it is $\\boxed{{{spelling.format(number.numerator, number.denominator)}}}$."
    assert final_number(text) == number
    assert (math(text, str(number)), math(text, str(number + 1))) == (1, 0)


@given(TEXTS, st.integers(0, 10**6))
def test_nothing_before_the_last_mark_changes_the_number(before, number):
    assert final_number(f"{before}\n#### {number}") == final_number(f"{before}\\boxed{{{number}}}") == number


@given(TEXTS, TEXTS, st.sampled_from([numeric, exact, choice]))
def test_any_two_texts_score_0_or_1_either_way_round(first, second, match):
    assert match(first, second) == match(second, first) in (0, 1)


@given(TEXTS, st.sampled_from("ABCD"))
def test_a_boxed_letter_wins_over_all_before_it(before, letter):
    assert chosen_letter(f"{before} \\boxed{{{letter}}}", "ABCD") == letter


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"so \boxed{\frac{1}{2}}", "0.5", 1),
        (r"It is $\frac12$", r"\frac{1}{2}", 1),
        (r"**Answer:** $2\sqrt{3}$.", r"\sqrt{12}", 1),
        ("3 cases.\nAnswer: 25", "025", 1),
        ("1+x", "x + 1", 1),
        ("x + 1", "1", 0),
        (r"\boxed{1}", "abc + 1", 0),
        (r"\boxed{\{1,2\}}", r"\{2,1\}", 1),
        (r"\boxed{[2,5)}", "[2,5]", 0),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{New York}", "New York", 1),
        (r"\boxed{4}", r"As $2+2=4$, we get $\boxed{4}$ in 1 step.", 1),
        (r"\boxed{1}, \boxed{2}", "2", 0),
        ("#### 72\nThat took 3 steps", "72", 1),
        ("#### Step 1\nWe get 72", "72", 1),
        (r"12, so \boxed{12", "12", 0),
        (r"\boxed{0.333333}", "1/3", 1),
        (r"\boxed{0.577350}", r"\frac{1}{\sqrt{3}}", 1),
        (r"\boxed{0.333}", "1/3", 0),
        (r"\boxed{3.333333 \times 10^{-9}}", r"\frac{1}{3 \cdot 10^8}", 1),
        (r"\boxed{6.022141e23}", r"6.02214076 \times 10^{23}", 1),
        (r"\boxed{6.03e23}", r"6.02 \times 10^{23}", 0),
        (r"\boxed{1000001}", "1000000.0", 0),
        (r"\boxed{1234567.88}", "1234567.89", 0),
        (r"\boxed{0}", "1e-9", 0),
        (r"\boxed{(1, 2e-9)}", "(1, 3e-9)", 0),
        (r"\boxed{(1, 2e-9)}", r"(1, 2 \cdot 10^{-9})", 1),
        (r"\boxed{x = 2e-9}", "x = 3e-9", 0),
        (r"\boxed{\frac{x}{3^{60}}}", r"\frac{x}{3^{70}}", 0),
        (r"\boxed{\begin{pmatrix} 1e-9 \\ 1 \end{pmatrix}}", r"\begin{pmatrix} 2e-9 \\ 1 \end{pmatrix}", 0),
        (r"\boxed{\begin{pmatrix} 0.5 \\ 1 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 1 \end{pmatrix}", 1),
        (r"\boxed{\sqrt{2} + \sqrt{3}}", r"\sqrt{5 + 2\sqrt{6}}", 1),
        (r"\boxed{12.5\%}", "0.125", 1),
        (r"\boxed{12.5\%}", "12.5", 1),
        (r"\boxed{12.5\%}", r"0.125\%", 0),
        (r"So it is 12.5\%.", "0.125", 1),
        (r"\boxed{1.e5}", "100000", 1),
        (r"\boxed{3e8m/s}", "3e8", 1),
        ("It is 3e8m/s", "300000000", 1),
        ("答案\N{FULLWIDTH COLON}7", "7", 1),
        (r"\boxed{\infty}", "5", 0),
        ("So the speed is 7e3.", "7000", 1),
        (r"\boxed{2e^3}", r"2 \cdot e^{3}", 1),
        ("The length is 3√2.", r"\sqrt{18}", 1),
        (r"The length is 3\sqrt{2}.", "3", 0),
        (r"\boxed{πr²}", r"\pi r^2", 1),
        (r"\boxed{∛27 + √(2+2)}", "5", 1),
        (r"\boxed{¾}", "0.75", 1),
        ("\\boxed{(\N{MINUS SIGN}∞, 2]}", r"(-\infty, 2]", 1),
        (r"\boxed{x ≥ 2}", r"x \ge 2", 1),
        (r"\boxed{\text{may}}", "May", 1),
        (r"\boxed{on}", "no", 0),
        (r"\boxed{Amy, Bob}", "May, Bob", 0),
        (r"\boxed{\text{Bob and Amy}}", "Amy, Bob", 1),
        (r"\boxed{Amy}, \boxed{May}", "May", 0),
        ("<answer>New York</answer>", "New York", 1),
        (r"\boxed{是}", "是", 1),
        (r"\boxed{yx}", "xy", 1),
        (r"\boxed{cba}", "abc", 1),
        (r"\boxed{nTR}", "nRT", 1),
        (r"\boxed{IR}", "RI", 1),
        (r"\boxed{uvw}", "wvu", 1),
        (r"\boxed{IV}", "VI", 0),
        (r"\boxed{XL}", "LX", 0),
        (r"\boxed{HT}", "TH", 0),
        (r"\boxed{\text{Alice, Bob, Carol}}", "Carol, Bob, Alice", 0),
        (r"\boxed{\text{Alice, Bob, Carol}}", "alice, bob, carol", 1),
        (r"\boxed{\frac{2e-1}{e}}", r"2-\frac1e", 1),
        (r"\boxed{1+2e}", "2e+1", 1),
        (r"\boxed{20}", "2e+1", 1),
        (r"\boxed{4e - 5}", "4e-5", 0),
        ("\\boxed{\N{DOUBLE-STRUCK CAPITAL R}}", r"\mathbb{R}", 1),
        (r"\boxed{x₁+x₂}", "x_1+x_2", 1),
        (r"\boxed{0.027778}", "1/36", 1),
        (r"\boxed{0.000333}", "1/3000", 1),
        (r"\boxed{0.027777}", "1/36", 0),
        (r"\boxed{0.000001}", "1/800000", 0),
        (r"\boxed{1.267651e30}", "2^{100}", 1),
        (r"The speed is 3.0 \times 10^{8} m/s.", "3e8", 1),
        (r"\boxed{1} <answer>2</answer>", "2", 1),
        (r"I use <answer> tags. \boxed{2}", "2", 1),
        (r"<answer>So it is \boxed{2} in 3 ways</answer>", "2", 1),
        ("#### 1. 解答\n得 $x + 1$", "x + 1", 1),
    ],
)
def test_math_compares_expressions(completion, answer, reward):
    assert math(completion, answer) == reward


def test_math_that_cannot_be_worked_out_is_the_samples_failure(monkeypatch):
    monkeypatch.setattr(maths, "_STEP_SECONDS", 1)
    (reward,) = scored("math", "4", r"\boxed{9^{9^{9^{9}}}}")
    assert (reward.total, reward.is_at_fault) == (None, True)
    assert "math-verify gave up after 1 s" in reward.error


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("B", "B"),
        (" b.", "B"),
        ("(C) Paris", "C"),
        ("D. 42", "D"),
        ("B\nAs Paris is the capital.", "B"),
        ("A is wrong, so the answer is **C**.", "C"),
        ("Answer: A\nNo wait. Answer: (D)", "D"),
        ("The answer is A because it is", "A"),
        ("The correct answer is option B: Paris", "B"),
        ("Answer: B, I think", "B"),
        ("<answer>C</answer>", "C"),
        ("\\boxed{A}? No.\n<answer>C</answer>", "C"),
        (r"\boxed{\text{B}}", "B"),
        ("#### A", "A"),
        ("So (B) it must be", "B"),
        ("A cat", None),
        ("I think so", None),
        ("The answer is a cat", None),
        ("Answer: I don't know", None),
        ("The answer is A or B", None),
        ("Answer: (A), (B)", None),
        ("A) 1\nB) 2\nC) 3", None),
        ("e.g. Paris", None),
        ("Answer: Z", None),
        ("", None),
    ],
)
def test_the_chosen_letter_is_read_as_a_person_would(text, letter):
    assert chosen_letter(text, "ABCDEFGHIJ") == letter


@pytest.mark.parametrize(
    ("name", "options", "answer", "completions"),
    [
        ("numeric", {}, "4", ["4", "5", "no idea"]),
        ("exact", {}, "x", ["x", "y", " "]),
        ("math", {}, "4", ["2^2", "5", "no idea"]),
        ("choice", {"letters": "ABCD"}, "b", ["B", "C", "E"]),
        (
            "regex",
            {"pattern": "<a>(.*?)</a>", "compare": "numeric"},
            "4",
            ["<a>1</a><a>4.0</a> 9", "<a>5</a>", "4"],
        ),
        ("regex", {"pattern": "yes|no", "compare": "exact"}, "no", ["I say no!", "yes", "maybe"]),
    ],
)
def test_an_unparsed_answer_is_told_from_a_wrong_one(name, options, answer, completions):
    rewards = scored(name, answer, *completions, **options)
    assert [(reward.total, reward.unparsed) for reward in rewards] == [(1, False), (0, False), (0, True)]


@pytest.mark.parametrize(
    ("name", "options", "answer"),
    [
        ("numeric", {}, "4"),
        ("math", {}, "4"),
        ("exact", {}, "Lima"),
        ("choice", {}, "B"),
        ("by_source", {}, "4"),
        ("regex", {"pattern": r"^(\w+)$", "compare": "exact"}, "Lima"),
        ("regex", {"pattern": r"(?s)</think>\s*(\w+)", "compare": "exact"}, "Lima"),
    ],
)
def test_only_the_answer_part_of_a_reply_is_judged(name, options, answer):
    scorer = Scorer([RewardSpec(name=name, options=options)])
    row = Row(prompt="?", answer=answer, columns={"data_source": "math"})
    right = f"<think>\\boxed{{1}}</think>{answer}"
    unfinished = [
        f"<think>{answer}",
        f"<think>{answer}</think>",
        f"<think>a</think>{answer}\n<think>{answer}",
    ]
    as_text = scorer.score(request(right, *unfinished, row=row))
    assert [(reward.total, reward.unparsed) for reward in as_text] == [(1, False), *[(0, True)] * 3]
    parsed = scorer.score(request(right, answer, row=row, answers=[answer, None]))
    assert [(reward.total, reward.unparsed) for reward in parsed] == [(1, False), (0, True)]


@given(st.integers(1, 9999), st.integers(-60, 60))
def test_math_tells_neighbours_apart_at_any_scale(digits, power):
    answer = f"{digits / 1000}e{power}"
    same, next_one = (rf"\boxed{{{each / 1000} \times 10^{{{power}}}}}" for each in (digits, digits + 1))
    assert (math(same, answer), math(next_one, answer)) == (1, 0)


def test_a_pattern_alone_checks_the_format_and_needs_no_answer():
    rewards = scored("regex", None, "<think>\n</think>", "4", pattern="(?s)^<think>.*</think>")
    assert [(reward.total, reward.unparsed) for reward in rewards] == [(1, False), (0, False)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, -0.25, -0.5, -1]), ({"free_tokens": 2, "max_tokens": 6}, [0, 0, -0.5, -1])],
)
def test_the_length_penalty_falls_in_a_line(options, expected):
    scorer = Scorer([RewardSpec(name="length", options=options)], Context(max_new_tokens=8))
    assert totals(scorer.score(request(*"abcd", completion_ids=[[1] * n for n in (0, 2, 4, 8)]))) == expected


def test_a_length_penalty_that_could_never_apply_is_refused():
    with pytest.raises(BadInput, match="always be 0"):
        Scorer([RewardSpec(name="length", options={"free_tokens": 8})], Context(max_new_tokens=8))


@pytest.mark.parametrize(
    ("source", "reward"),
    [
        ("openai/gsm8k", 0),
        ("DigitalLearningGmbH/MATH-lighteval", 1),
        ("HuggingFaceH4/MATH-500", 1),
        ("math_dapo", 1),
        ("aime24", 1),
        ("Maxwell-Jia/AIME_2024", 1),
        ("mine", 1),
        ("codeforces", None),
    ],
)
def test_the_data_source_picks_the_scorer(source, reward):
    columns, sources = {"data_source": source}, {"mine": "math"}
    assert totals(scored("by_source", "4", r"\boxed{2^2}", columns=columns, sources=sources)) == [reward]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "numeric", "options": {"pattern": "x"}}, "'numeric' takes no options"),
        ({"name": "regex"}, "pattern: this key is required"),
        ({"name": "regex", "pattern": "x"}, "did you mean 'options: {pattern"),
        ({"name": "regex", "options": {"patern": "x"}}, "did you mean 'pattern'"),
        ({"name": "regex", "options": {"pattern": "("}}, "no regular expression"),
        ({"name": "regex", "options": {"pattern": "(a)(b)", "compare": "exact"}}, "one group"),
        ({"name": "length", "options": {"free_tokens": 9, "max_tokens": 9}}, "must be below"),
        ({"name": "choice", "options": {"letters": "1234"}}, "letters: string should match"),
        ({"name": "by_source", "options": {"sources": {"a": "judge"}}}, "sources.a: input should be"),
        ({"name": "judge", "options": {"model": "m"}}, "url: this key is required"),
        ({"name": "judge", "options": {"model": "m", "url": "127.0.0.1:1"}}, "write it as http"),
        ({"name": "org/model", "options": {"a": 1}}, "takes no 'options'"),
        ({"name": "a.py", "reward_kwargs": {}}, "did you mean 'options'"),
    ],
)
def test_options_that_would_not_work_are_refused_with_the_job(spec, message):
    with pytest.raises(ValidationError, match=message):
        RewardSpec.model_validate(spec)
