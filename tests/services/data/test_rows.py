import json
import pickle
import re
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.readers import formats
from tests.services.data_files import read_rows

GOOD = '{"prompt": "a", "answer": "1"}\n'


def rows_of(*sources):
    return [
        row.model_copy(update={"as_written": {}}) for _, row in read_rows([str(source) for source in sources])
    ]


@pytest.fixture(scope="module")
def jsonl(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return rows_of(path)

    return read


@pytest.fixture
def parquet(tmp_path):
    def read(table):
        pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "rows.parquet")
        return rows_of(tmp_path / "rows.parquet")

    return read


def test_other_columns_are_kept_as_plain_values(jsonl):
    (row,) = jsonl('{" Question": "q", "ANSWER": "a", "level": {"range": [1.5, null]}}')
    assert row == Row(prompt="q", answer="a", columns={"level": {"range": [1.5, None]}})
    assert b"WrittenNumber" not in pickle.dumps(row)


def test_prompt_wins_over_question(jsonl):
    assert jsonl('{"question": "q", "prompt": "p"}') == [Row(prompt="p", columns={"question": "q"})]


@given(st.text().filter(str.strip), st.text(), st.booleans())
def test_text_is_read_unchanged(jsonl, prompt, answer, escaped):
    line = json.dumps({"prompt": prompt, "answer": answer}, ensure_ascii=escaped)
    assert jsonl(line) == [Row(prompt=prompt, answer=answer)]


@pytest.mark.parametrize(
    ("written", "answer"),
    [
        ("0", "0"),
        ("1.10", "1.10"),
        ("1e-5", "0.00001"),
        ("12345678901234567890123", "12345678901234567890123"),
        ("false", "false"),
        ('"007"', "007"),
        ("null", None),
        ("NaN", None),
    ],
)
def test_an_answer_becomes_the_text_that_was_meant(jsonl, written, answer):
    assert jsonl(f'{{"prompt": "a", "answer": {written}}}')[0].answer == answer


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_windows_files_blank_lines_and_joined_files_are_read(jsonl, encoding):
    text = '{"prompt": "é\u2028x"}\r\n\r\n  \r\n\ufeff{"prompt": "b"}\r\n\x1a'
    assert [row.prompt for row in jsonl(text, encoding)] == ["é\u2028x", "b"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "a",}', """near '{"prompt": "a",}'"""),
        ('{"prompt": "cut of', "Unterminated string"),
        ('{"prompt": "a"}{"prompt": "b"}', "each line must be one whole JSON object"),
        ("[", "turns a JSON array into such lines"),
        ("```json", "one JSON object, not '```json'"),
        ('"text"', "one JSON object"),
        ('{"prompt": "a", "prompt": "b"}', "the key 'prompt' is given twice"),
        ('{"prompt": "a", "Prompt": "b"}', "could each be 'prompt'"),
        ('{"text": "a", "id": 1}', "no value for 'prompt' or 'question' (the columns are: text, id)"),
        ('{"prompt": " "}', "the prompt is empty"),
        ('{"prompt": 3}', "a prompt is text, or a list"),
        ('{"prompt": []}', "a prompt is text, or a list"),
        ('{"prompt": [{"speaker": "me", "text": "a"}]}', "a list of {role, content}"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        pytest.param('{"answer": ' + "9" * 5000 + "}", "a number is too long", id="long number"),
        pytest.param('{"x": ' + "[" * 32 + "]" * 32 + "}", "nested deeper than 32", id="deep"),
        pytest.param('{"x": ' + "[" * 100_000, "nested deeper than 32", id="very deep"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(jsonl, line, message):
    with pytest.raises(BadInput, match=rf"rows.jsonl, line 3\b.*{re.escape(message)}"):
        jsonl(f"{GOOD}\n{line}\n{GOOD}")


def test_a_row_has_a_size_limit(jsonl, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 40)
    with pytest.raises(BadInput, match="line 2: longer than a row may be"):
        jsonl(GOOD + json.dumps({"prompt": "a" * 40}))


def test_a_legacy_encoding_or_an_empty_file_is_refused(jsonl):
    with pytest.raises(BadInput, match="save it as UTF-8"):
        jsonl('{"prompt": "café"}', "cp1252")
    with pytest.raises(BadInput, match="has no rows"):
        jsonl("\n")


def test_parquet_conversations_lose_the_nulls_that_the_format_adds(parquet):
    turns = [{"role": "system", "content": "s", "name": "x"}, {"role": "user", "content": "u"}]
    assert parquet({"prompt": [turns], "answer": [3], "id": [9]}) == [
        Row(prompt=turns, answer="3", columns={"id": 9})
    ]


@pytest.mark.parametrize(
    ("value", "kind", "answer"),
    [
        (0.1, "float32", "0.1"),
        (1e-5, "float64", "0.00001"),
        (float("nan"), "float32", None),
        (Decimal("1.10"), None, "1.10"),
    ],
)
def test_parquet_numbers_keep_their_digits(parquet, value, kind, answer):
    assert parquet({"prompt": ["a"], "answer": pyarrow.array([value], kind)})[0].answer == answer


def test_a_repeated_parquet_column_is_refused(parquet):
    with pytest.raises(BadInput, match="the column 'answer' is given twice"):
        parquet(pyarrow.table([["a"], ["1"], ["2"]], names=["prompt", "answer", "answer"]))


def test_sources_keep_their_order_and_globs_are_sorted_even_under_brackets(tmp_path):
    (folder := tmp_path / "try [1]").mkdir()
    for name in ("b2", "a", "b1"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"prompt": name}))
    assert [row.prompt for row in rows_of(folder / "b*.jsonl", folder / "a.jsonl")] == ["b1", "b2", "a"]
    assert len(rows_of(tmp_path / "**" / "*.jsonl")) == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/rows.jsonl", "does not exist"),
        pytest.param("x" * 300, "does not exist", id="long name"),
        ("*.ndjson", "no file matches"),
        ("rows.txt", "it must end in .jsonl"),
        ("rows.parquet", "not a readable parquet file"),
    ],
)
def test_a_source_that_cannot_be_read_is_refused(tmp_path, name, message):
    for present in ("rows.txt", "rows.parquet"):
        (tmp_path / present).write_text(GOOD)
    with pytest.raises(BadInput, match=message):
        rows_of(tmp_path / name)


def test_the_built_in_task_has_right_answers_and_holds_its_test_rows_out():
    train, test = rows_of("builtin:ages/train"), rows_of("builtin:ages/test")
    assert (len(train), len(test), len({row.prompt for row in train + test})) == (2000, 200, 2200)
    for row in test:
        asked = re.search(r"(\w+)'s age:$", row.prompt)[1]
        assert f"{asked} is {row.answer}" in row.prompt


def test_an_unknown_built_in_task_suggests_the_nearest():
    with pytest.raises(BadInput, match="did you mean 'builtin:ages/train'"):
        rows_of("builtin:age/train")
