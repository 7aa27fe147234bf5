import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from paceline.protocol.records import EvalRecord, Event, JobStatus
from paceline.services.cli.display import Display
from paceline.services.cli.text import plain
from tests.services.records import metrics, sample

MARKED_UP = "[/b][red]:smile:\x1b[2J\x9b\u202e"
AS_SHOWN = r"[/b][red]:smile:\x1b[2J\x9b\u202e"


@pytest.fixture
def screen():
    return io.StringIO()


@pytest.fixture
def display(screen):
    with Display(Console(file=screen, width=200, force_terminal=False)) as display:
        display.on_status(JobStatus(id="a", name="job", state="running", steps=25))
        yield display


@given(st.text(st.characters(max_codepoint=0xA0)))
def test_no_control_character_reaches_the_terminal(text):
    assert plain(text).plain.replace("\N{NO-BREAK SPACE}", " ").isprintable()


def test_scripts_and_emoji_are_shown_as_they_are():
    assert plain("Zoë 日本語 👩\u200d🔧").plain == "Zoë 日本語 👩\u200d🔧"


def test_line_ends_are_escaped_unless_kept():
    assert (plain("a\r\nb").plain, plain("a\r\nb", keep_lines=True).plain) == ("a\\r\\nb", "a\\r\nb")


def test_long_text_keeps_both_ends():
    assert plain("abc" + "x" * 99 + "def", limit=6).plain == "abc … def"


def test_markup_and_escape_sequences_stay_text_in_tables_and_events(display, screen):
    prompt = [{"role": "user", "content": MARKED_UP}]
    display.on_samples([sample(prompt=prompt, completion=MARKED_UP, answer=MARKED_UP)] * 2)
    for level in ("info", "warning"):
        display.on_event(Event(step=1, level=level, kind="any", message=MARKED_UP))
    assert screen.getvalue().count(AS_SHOWN) == 6
    assert "\x1b" not in screen.getvalue()


def test_the_table_shows_the_best_and_worst_sample_of_the_groups_with_most_signal(display, screen):
    flat = [sample(row=row, prompt=f"flat{row}") for row in range(3) for _ in range(2)]
    outcomes = {"middling": 0.0, "right": 1.0, "wrong": -1.0}
    mixed = [
        sample(row=3, completion=text, reward=value, advantage=value) for text, value in outcomes.items()
    ]
    display.on_samples(flat + mixed)
    rows = [line.split() for line in screen.getvalue().splitlines()]
    first = rows.index(["2+2=", "right", "4", "1.000", "+1.00"])
    assert rows[first + 1] == ["wrong", "-1.000", "-1.00"]
    assert "flat2" not in screen.getvalue()


def test_the_table_shows_turns_reasoning_calls_each_reward_and_chosen_columns(display, screen):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [
        {"role": "assistant", "content": "<think>Add.</think>", "tool_calls": [call]},
        {"role": "tool", "content": MARKED_UP},
        {"role": "assistant", "content": "Four."},
    ]
    display.on_samples([sample(turns=turns, rewards={"exact": 1, "judge": None}, columns={"level": "easy"})])
    shown = [
        "thinks: Add.",
        "call: add(a=2)",
        f"tool: {AS_SHOWN}",
        "model: Four.",
        "exact 1.00",
        "judge unscored",
    ]
    assert [text for text in (*shown, "level", "easy") if text not in screen.getvalue()] == []


def test_the_table_shows_an_agents_calls_and_branches_and_one_failure(display, screen):
    def call(parent, asked, replied, branch):
        messages, reply = [{"role": "user", "content": asked}], {"role": "assistant", "content": replied}
        sizes = {"prompt_tokens": 3, "sampled_tokens": 2, "finish_reason": "stop"}
        return {"parent": parent, "messages": messages, "reply": reply, "branch": branch} | sizes

    calls = [call(None, "Hi", "A", 0), call(0, "More", "B", None), call(None, MARKED_UP, "C", 1)]
    best = sample(turns=[], calls=calls, branches=2, advantage=1.0)
    failed = sample(turns=[], reward=None, advantage=None, error=f"the agent raised {MARKED_UP}")
    display.on_samples([best, failed, sample(advantage=-1.0)])
    shown = [
        "3 calls in 2 branches",
        "#1 follows 0, not trained",
        "#2 begins anew, branch 1",
        f"user: {AS_SHOWN}",
        "model: C",
        f"error: the agent raised {AS_SHOWN}",
    ]
    assert [text for text in shown if text not in screen.getvalue()] == []


@pytest.mark.parametrize(("step", "is_shown"), [(1, True), (2, False), (10, True), (25, True)])
def test_a_table_comes_first_last_and_now_and_then(display, screen, step, is_shown):
    display.on_samples([sample(step, reward=None, advantage=None, answer=None)] * 2)
    assert ("unscored" in screen.getvalue()) == is_shown


def test_a_step_and_an_evaluation_take_one_line_each(display, screen):
    phases = {"sample": 1, "train": 2, "eval": 9}
    display.on_eval(EvalRecord(step=3, reward_mean=None, prompts=8, unscored=8, truncated_share=0))
    display.on_metrics(metrics(3, reward_mean=0.5, kl=0.0, step_seconds=3, phase_seconds=phases))
    assert screen.getvalue().splitlines() == [
        "step  3  reward 0.500  kl 0.000  3.0 s (sample 1.0, train 2.0)",
        "held-out reward at step 3: unscored (8 prompts, 8 unscored)",
    ]


def test_failed_and_unscored_samples_are_counted_in_the_lines(display, screen):
    display.on_eval(EvalRecord(step=3, reward_mean=0.2, prompts=20, failed=16, unscored=0, held_out=False))
    display.on_metrics(metrics(3, reward_mean=0.5, failed=51, unscored=52))
    assert screen.getvalue().splitlines() == [
        "step  3  reward 0.500  51 failed  52 unscored  0.0 s ()",
        "training-set reward at step 3: 0.200 (20 prompts, 16 failed)",
    ]


def test_a_terminal_gets_a_progress_bar(screen, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with Display(Console(file=screen, width=100, force_terminal=True)) as display:
        display.on_status(JobStatus(id="a", name="job", state="running", step=12, steps=25))
    assert "12/25" in screen.getvalue()
