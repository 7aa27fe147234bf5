"""From a file to what a reward makes of its rows."""

import json

import pytest

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.config.rewards import RewardSpec
from paceline.protocol.messages import RewardRequest
from paceline.services.data.rows.scored_rows import read_completions
from paceline.services.data.rows.store import RowStore
from paceline.workers.rewards.builtin.registry import MATCHES
from tests.services.data_files import read_rows
from tests.workers.rewards.in_process import Scorer


def written(folder, *rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize("answer", [42, False, ["NYC", "New York"], "025"])
def test_trls_rewards_get_question_and_answer_as_the_file_has_them(tmp_path, answer):
    code = (
        f"def f(completions, question, answer, **rest): return [(question, answer) == (['q'], [{answer!r}])]"
    )
    (tmp_path / "r.py").write_text(code)
    ((_, row),) = read_rows([written(tmp_path, {"question": "q", "answer": answer})])
    request = RewardRequest(row=row, completions=[""], completion_ids=[[]], truncated=[False])
    assert Scorer([RewardSpec(name=f"{tmp_path}/r.py:f")]).score(request)[0].total == 1


def test_verls_json_text_is_decoded_for_scoring_without_a_prompt(tmp_path):
    row = {"completion": "4", "reward_model": '{"ground_truth": 4}', "extra_info": '{"index": 1}'}
    (given,) = read_completions(written(tmp_path, row))
    assert (given.row.answer, given.row.columns["extra_info"]) == ("4", {"index": 1})


def test_a_system_column_opens_an_online_conversation_too(tmp_path):
    source = SourceSpec(path=written(tmp_path, {"system": "S", "prompt": "q"}))
    plain, chat = (RowStore([source], None, chat=chat)[0][1].prompt for chat in (False, True))
    assert (plain, [turn["content"] for turn in chat]) == ("q", ["S", "q"])


@pytest.mark.parametrize("title", ["Question, answers and notes\n", "Question,,\nexported 2024,,\n"])
def test_a_title_that_begins_with_a_columns_name_is_no_header(tmp_path, title):
    (tmp_path / "rows.csv").write_text(f"{title}prompt,answer,x\nhi,1,\n")
    assert [(row.prompt, row.answer) for _, row in read_rows([str(tmp_path / "rows.csv")])] == [("hi", "1")]


@pytest.mark.parametrize(
    ("name", "completion", "answer"),
    [
        ("numeric", r"<think>maybe \boxed{3}</think> The answer is 4.", "4"),
        ("choice", r"<think>maybe \boxed{A}</think> The answer is B.", "B"),
        ("math", r"<think>So it is \boxed{3}. Hmm, wait.</think>\boxed{5}", "5"),
        ("numeric", "#### Step 1\nAdd 2. The answer is 42.", "42"),
        ("numeric", "#### Solution\nShe has 16 eggs, so the answer is 18.", "18"),
        ("numeric", "#### 5 apples\nin 2 bags", "5"),
        ("numeric", r"\boxed{\frac12}", "0.5"),
        ("numeric", r"\boxed{1\,000}", "1000"),
        ("numeric", r"\boxed{- 5}", "-5"),
    ],
)
def test_reasoning_headings_and_spellings_do_not_hide_the_answer(name, completion, answer):
    assert MATCHES[name](completion, answer) == 1
