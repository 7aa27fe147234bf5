"""The rows of verl, TRL, ShareGPT and Alpaca, with no settings."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.protocol.config.data import DataSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.prompts import PromptEncoder
from paceline.services.data.readers.blocks import Columns
from paceline.services.data.rows.conventions import standardise
from paceline.services.data.rows.examples import Example, to_example
from paceline.services.data.rows.prompt_rows import row_fields
from paceline.services.data.rows.regular_blocks import regular_examples, regular_prompts
from paceline.services.data.tokenized_examples import OfflineEncoder
from tests.services.data_files import (
    CALL,
    TOOL_TEMPLATE,
    TOOLS,
    assistant,
    encoded,
    examples_of,
    read_rows,
    rows_of,
    user,
    verl_row,
    write,
)
from tests.tiny import make_tokenizer

Q, A, B, SYSTEM = user("q"), assistant("a"), assistant("b"), {"role": "system", "content": "s"}
HUMAN, GPT = {"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}


@pytest.mark.parametrize(
    ("truth", "answer"), [("025", "025"), (7, "7"), (["a", "b"], None), ({"n": 1}, None)]
)
@pytest.mark.parametrize("form", ["a.jsonl", "a.parquet", "text.jsonl", "text.parquet", "text.csv"])
def test_a_verl_row_keeps_what_its_reward_reads(tmp_path, form, truth, answer):
    record = written = verl_row("q", truth)
    if form.startswith("text"):
        written = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in record.items()
        }
    (row,) = rows_of(write(tmp_path / form, [written]))
    assert row == Row(prompt=record.pop("prompt"), answer=answer, columns=record)


def test_a_verl_rows_own_answer_column_stays_its_answer(tmp_path):
    (row,) = rows_of(write(tmp_path / "a.jsonl", [verl_row("q", 7) | {"answer": "so 7", "extra_info": None}]))
    assert (row.answer, row.column("reward_model.ground_truth"), row.columns["extra_info"]) == ("so 7", 7, {})


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({"prompt": [Q], "solution": "x"}, [Q], None),
        ({"prompt": "q", "completion": "x", "reward_model": "a name"}, "q", None),
        ({"prompt": json.dumps([Q])}, json.dumps([Q]), None),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "q"}]}]}, [Q], None),
        ({"problem": "q", "answer": 1}, "q", "1"),
        ({"messages": [SYSTEM, Q]}, [SYSTEM, Q], None),
        ({"messages": [Q, B, Q, A]}, [Q, B, Q], "a"),
        ({"messages": [Q, A], "answer": "1"}, [Q], "1"),
        ({"chosen": [Q, A], "rejected": [Q, B]}, [Q], None),
        ({"conversations": [HUMAN, GPT], "system": "s"}, [SYSTEM, Q], "a"),
        ({"instruction": "q", "input": "", "output": "a"}, [Q], "a"),
        ({"instruction": "q", "input": "r", "output": "a"}, [user("q\n\nr")], "a"),
    ],
)
def test_online_algorithms_find_a_prompt_and_keep_the_other_columns(tmp_path, name, record, prompt, answer):
    columns = {key: value for key, value in record.items() if key not in ("prompt", "answer")}
    assert rows_of(write(tmp_path / name, [record])) == [Row(prompt=prompt, answer=answer, columns=columns)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("kind", "record", "expected"),
    [
        ("completion", {"text": "t"}, ("", ["t"])),
        ("completion", {"prompt": "q", "completion": "a"}, ("q", ["a"])),
        ("completion", {"prompt": [Q], "completion": [A]}, ([Q], [[A]])),
        ("completion", {"messages": [Q, A], "tools": json.dumps(TOOLS)}, ([Q], [[A]], None, TOOLS)),
        ("completion", {"messages": [Q], "completion": "a"}, ([Q], [[A]])),
        ("completion", {"messages": [HUMAN, GPT]}, ([Q], [[A]])),
        ("completion", {"conversations": [HUMAN, GPT, HUMAN, GPT]}, ([Q], [[A, Q, A]])),
        ("completion", {"instruction": "q", "output": "a", "system": "s"}, ([SYSTEM, Q], [[A]])),
        ("completion", {"instruction": "q", "output": "a", "history": [["q", "b"]]}, ([Q, B, Q], [[A]])),
        ("completion", {"instruction": "q", "output": "a", "text": "t"}, ("", ["t"])),
        ("completion", verl_row("q", "a"), ([Q], [[A]])),
        ("pair", {"prompt": "q", "chosen": "a", "rejected": "b"}, ("q", ["a", "b"])),
        ("pair", {"chosen": "qa", "rejected": "qb"}, ("", ["qa", "qb"])),
        ("pair", {"prompt": [Q], "chosen": [A], "rejected": [B]}, ([Q], [[A], [B]])),
        ("pair", {"chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]}, ([Q], [[A], [B]])),
        ("pair", {"prompt": "q", "chosen": [Q, A], "rejected": [Q, B]}, ([Q], [[A], [B]])),
        (
            "pair",
            {"conversations": [HUMAN], "chosen": GPT, "rejected": GPT | {"value": "b"}},
            ([Q], [[A], [B]]),
        ),
        ("pair", {"instruction": "q", "chosen": "a", "rejected": "b"}, ([Q], [[A], [B]])),
        ("labelled", {"prompt": "q", "completion": "a", "label": False}, ("q", ["a"], False)),
        ("labelled", {"prompt": [Q], "completion": [A], "label": True}, ([Q], [[A]], True)),
        ("labelled", {"messages": [Q, A], "label": True}, ([Q], [[A]], True)),
    ],
)
def test_offline_algorithms_find_their_example(tmp_path, name, kind, record, expected):
    ((_, example),) = examples_of(write(tmp_path / name, [record]), kind)
    assert example == Example(*expected)


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [
        Q,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "1"},
        A,
    ]


SHAREGPT_CALL = {"from": "function_call", "value": json.dumps(CALL["function"])}


@pytest.mark.parametrize(
    ("name", "conversations"),
    [
        ("a.jsonl", [calling({"a": 1})]),
        ("a.jsonl", [calling('{"a": 1}')]),
        ("a.parquet", [calling({"a": 1}), calling({"b": 2})]),
        ("a.jsonl", [[HUMAN, SHAREGPT_CALL, {"from": "observation", "value": "1"}, GPT]]),
    ],
)
def test_tools_are_shown_calls_are_trained_and_results_are_not(tmp_path, name, conversations):
    tokenizer, path = (
        make_tokenizer(),
        write(tmp_path / name, [{"messages": c, "tools": TOOLS} for c in conversations]),
    )
    tokenizer.add_tokens([";"], special_tokens=True)
    tokenizer.chat_template, spec = TOOL_TEMPLATE, DataSpec(train=path)
    examples = encoded(
        OfflineEncoder("completion", ChatFormat(tokenizer), spec, 99), examples_of(path, "completion")
    )
    ((prompt, (ids,), trained, _),) = examples.prompts[0].tokenized_examples
    assert (tokenizer.decode(prompt), tokenizer.decode(ids[trained])) == ("[add]u:q;a:", '{"a": 1};a;')
    asked = encoded(PromptEncoder(ChatFormat(tokenizer), spec, 99, None), read_rows([path])).prompts[0].ids
    assert tokenizer.decode(asked) == '[add]u:q;a:{"a": 1};t:1;a:'


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (verl_row("q", 1) | {"reward_model": '{"ground_truth": '}, "column 'reward_model': not valid JSON"),
        (verl_row("q", 1) | {"extra_info": "[1]"}, "column 'extra_info': expected keys and values"),
        ({"conversations": [HUMAN | {"from": "humna"}]}, "turn 1: unknown speaker 'humna'; did you mean"),
        (
            {"prompt": [user([{"type": "audio"}])]},
            "column 'prompt', turn 1: a part of this turn's content is neither",
        ),
        ({"prompt": [Q, A | {"tool_calls": [{}]}]}, "turn 2: a tool call needs a function's 'name'"),
        ({"instruction": " ", "output": "a"}, "'instruction' is empty"),
        ({"instruction": "q", "history": ["a"]}, "column 'history': expected a list of"),
        ({"chosen": "qa", "rejected": "qb"}, "no value for 'prompt'"),
    ],
)
def test_a_broken_row_is_refused_with_its_column(tmp_path, record, message):
    with pytest.raises(BadInput, match=f"a.jsonl, line 1.*{message}"):
        rows_of(write(tmp_path / "a.jsonl", [record]))


FORMS = [
    {"prompt": "q", "answer": "a"},
    {"Question": [Q], "completion": [A], "label": True},
    {"problem": "q", "text": "t"},
    {"messages": [Q, A]},
    {"prompt": "q", "chosen": "a", "rejected": "b"},
    {"chosen": [Q, A], "rejected": [Q, B]},
    verl_row("q", 1),
]
NAMES = sorted({*(name for form in FORMS for name in form), "instruction", "conversations", "tools"})
VALUES = [None, "", " ", "x", 1, True, [], [Q], [Q, A], [A], [HUMAN], json.dumps([Q]), {}, '{"a', TOOLS]


@settings(max_examples=1500)
@given(st.sampled_from(FORMS), st.dictionaries(st.sampled_from(NAMES), st.sampled_from(VALUES), max_size=2))
def test_the_shortcut_for_regular_blocks_agrees_with_reading_row_by_row(form, changes):
    def slowly(kind):
        standardise(record := form | changes, kind, "")
        return to_example(record, kind, False, "") if kind else row_fields(record, "")[0]

    columns = Columns([form | changes])
    quick = {kind: regular_examples(columns, kind, chat=False) for kind in ("completion", "pair", "labelled")}
    quick[None] = regular_prompts(columns)
    assert changes or any(quick.values())
    for kind, found in quick.items():
        assert found is None or found == [slowly(kind)]
