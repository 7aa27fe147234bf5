"""Files as people save them, and broken ones."""

import csv
import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.readers import blocks, formats
from paceline.services.data.readers import json_files as json_records
from paceline.services.data.readers.sources import read_blocks
from paceline.services.data.rows.store import RowStore
from tests.services.data_files import as_table, as_text, rows_of, user, write

RECORDS = [
    {"prompt": "Ann has 3 pears, Bob; 4. How many?", "answer": "025", "level": "easy"},
    {"prompt": 'Say "café"\n\nand stop', "answer": "null", "level": "NaN"},
    {"prompt": " 2^70 =\t", "answer": "1180591620717411303424", "level": "1.10"},
]
CLEAN = [Row(prompt=r["prompt"], answer=r["answer"], columns={"level": r["level"]}) for r in RECORDS]
SUFFIXES = [".jsonl", ".json", ".csv", ".tsv"]
TABLE = as_table(RECORDS)
HEADER, BODY = TABLE.split("\n", 1)
SAVED = {
    "as it is": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "UTF-32 without a mark": lambda text: text.encode("utf-32-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "Ctrl-Z": lambda text: text.encode() + b"\x1a",
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Record by record, after checking that a job's own way in agrees."""
    folder = tmp_path_factory.mktemp("formats")

    def read(name, content):
        path = write(folder / name, content)
        stored = RowStore([SourceSpec(path=path)], None, chat=False)
        rows = rows_of(path)
        assert [row for _, row in stored] == [row for _, row in stored[:]] == rows
        return rows

    return read


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("way", SAVED)
def test_every_way_to_save_text_gives_the_clean_rows_packed_or_not(read, suffix, way):
    content = SAVED[way](as_text(suffix, RECORDS))
    assert read(f"rows{suffix}", content) == CLEAN
    assert read(f"ROWS{suffix.upper()}.gz", gzip.compress(content)) == CLEAN


def with_first_column(name):
    return as_table([{name: str(number)} | record for number, record in enumerate(RECORDS)])


TABLES = {
    "semicolons": as_table(RECORDS, ";"),
    "tabs": as_table(RECORDS, "\t"),
    "a line that names the delimiter": "sep=;\n" + as_table(RECORDS, ";"),
    "all quoted": as_table(RECORDS, quoting=csv.QUOTE_ALL),
    "header case and spaces": f" Prompt , ANSWER,Level \n{BODY}",
    "a title": f"Sums, by Ann; 2024\n\n{TABLE}",
    "a padded title": f"Sums,,\nExported,2024-01-02,\n,,\n{TABLE}",
    "a title that is a column's name": f"Question\n{TABLE}",
    "a padded title that is a column's name": f"Question,,\n,,\n{TABLE}",
    "a title with commas": f"Sums, by Ann, 2024\n{TABLE}",
    "a title that quotes a header": f'"Columns:\nquestion,answer,text"\n{TABLE}',
    "comments": f"# Exported,2024,Ann\n# Source: school\n{TABLE}",
    "joined files, all quoted": "\ufeff".join(as_table([each], quoting=csv.QUOTE_ALL) for each in RECORDS),
    "pandas' index": with_first_column(""),
    "pandas' index, saved twice": with_first_column("Unnamed: 0"),
    "an empty last column": as_table([record | {"": ""} for record in RECORDS]),
    "empty rows": f"{HEADER}\n,,\n{BODY},,\n,,\n",
    "joined files": as_table(RECORDS[:1]) + "\ufeff" + as_table(RECORDS[1:]),
}
DOCUMENTS = {
    "one line": json.dumps(RECORDS),
    "JSON lines": as_text(".jsonl", RECORDS),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "joined arrays": json.dumps(RECORDS[:1]) + "\n" + json.dumps(RECORDS[1:]),
    "a wrapper": json.dumps({"version": 1, "data": RECORDS}, indent=1),
}


@pytest.mark.parametrize("way", TABLES)
def test_a_spreadsheets_habits_give_the_clean_rows(read, way):
    assert read("rows.csv", TABLES[way]) == CLEAN


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
@pytest.mark.parametrize("way", DOCUMENTS)
def test_json_in_any_layout_gives_the_clean_rows(read, name, way):
    assert read(name, DOCUMENTS[way]) == CLEAN


def test_a_space_after_a_delimiter_goes_only_if_the_header_has_one_too(read):
    assert read("rows.csv", 'prompt, answer\nq, "1, 2"\n') == [Row(prompt="q", answer="1, 2")]
    assert read("rows.csv", "prompt,answer\nq, 54\n") == [Row(prompt="q", answer=" 54")]


def test_an_empty_cell_is_no_answer_and_otherwise_empty_text(read):
    assert read("rows.csv", "prompt,answer,note\nq,,\n") == [Row(prompt="q", columns={"note": ""})]


def test_a_tsv_without_quoting_keeps_its_quotations(read):
    rows = read("rows.tsv", 'prompt\tanswer\n"Hi" she said\t1\nan inch: 1"\t2\n')
    assert [row.prompt for row in rows] == ['"Hi" she said', 'an inch: 1"']


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_a_cell_may_hold_a_conversation(read, written):
    assert read("rows.csv", [{"prompt": written([user("it's")])}]) == [Row(prompt=[user("it's")])]


def test_parquet_with_pandas_index_and_categories_gives_the_clean_rows(tmp_path):
    table = pyarrow.Table.from_pylist([record | {"__index_level_0__": 7} for record in RECORDS])
    table = table.set_column(2, "level", table["level"].dictionary_encode())
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert rows_of(str(tmp_path / "rows.parquet")) == CLEAN


cells = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\x1a"))
records = st.fixed_dictionaries({"prompt": cells.map("q{}".format), "answer": cells.map("a{}".format)})
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(records, min_size=1, max_size=4), st.sampled_from([*SUFFIXES, ".parquet"]))
def test_any_text_is_read_back_from_every_format(read, written, suffix):
    assert read(f"any{suffix}", written) == [Row(**record) for record in written]


@given(st.lists(values, min_size=1, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_its_chunks_end(read, extras, chunk, indent):
    text = json.dumps([{"prompt": "q", "extra": extra} for extra in extras], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", chunk)
        assert [row.columns["extra"] for row in read("any.json", text)] == extras


@given(st.sampled_from(SUFFIXES), st.integers(0, 200), st.integers(0, 3), st.binary(max_size=4))
def test_damage_gives_rows_or_a_message_that_names_the_file(read, suffix, place, removed, added):
    content = as_text(suffix, RECORDS).encode()
    try:
        assert read(f"any{suffix}", content[:place] + added + content[place + removed :])
    except BadInput as error:
        assert f"any{suffix}" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nq,1\nx, y,2\n", "line 3, column 3: '2' is under no name of the header"),
        ("a.csv", "prompt,answer\nq,1\nTotal\n", "line 3, column 2: the row ends before 'answer'"),
        ("a.csv", "prompt,,answer\nq,x,1\n", "line 2, column 2: 'x' is under no name"),
        ("a.csv", 'prompt,answer\n"a\nb",1\n"q,1\nr,2\n', "line 4: a quote opens in this row and never"),
        ("a.csv", 'prompt,answer\n"Hi" she said,1\n', "line 2: text follows a cell's closing quote"),
        ("a.csv", "prompt,Answer,answer\nq,1,2\n", "line 1: the column 'answer' is given twice"),
        ("a.csv", "What is 1+1?,2\nAnd 2+2?,4\n", "line 2: no value for 'prompt'"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.csv", "prompt\nq\ncafé\n".encode("cp1252"), "line 3, column 4: this is not UTF-8"),
        ("a.csv", 'prompt\n"[{""role"": ""user"""\n', "line 2, column 'prompt': not valid JSON"),
        ("a.json", '[{"prompt": "q"},\n {"prompt" "r"}]', "row 2 (line 2, column 12): Expecting ':'"),
        ("a.json", '[{"prompt": "q"}\n {"prompt": "r"}]', "line 2, column 2: expected a comma or ]"),
        ("a.json", '[{"prompt": "q"},', "not the end of the file"),
        ("a.json", '["q"]', "line 1, column 2: expected a row"),
        ("a.json", "[]", "has no rows"),
        ("a.jsonl", '{"prompt": "q"},{"prompt": "r"}', "line 1, column 16: Extra data"),
        ("a.jsonl", '{"prompt": "q", "prompt": "r"}', "line 1: the key 'prompt' is given twice"),
        ("a.jsonl", '{"prompt": "q", "x": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"prompt": "q", "x": ' + "[" * 32 + "]" * 32 + "}", "line 1: nested deeper than 32"),
        pytest.param("a.json", '[{"x": ' + "[" * 100_000, "nested deeper than 32", id="very deep"),
        pytest.param("a.csv.gz", gzip.compress(TABLE.encode())[:-12], "incomplete gzip file", id="cut gzip"),
        pytest.param("a.jsonl.gz", gzip.compress(b" " * 2**27), "unpacks to over 256 times", id="bomb"),
        pytest.param("a.jsonl", "\n" * 2**21, "more than 1,048,576 lines are blank", id="blank"),
        ("a.csv.gz", TABLE, "if a browser has unpacked it already, take .gz off its name"),
        ("a.jsonl.zst", "", "cannot tell the format"),
        ("a.xlsx", "PK", "cannot tell the format"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(read, name, content, message):
    with pytest.raises(BadInput, match=rf"{name}.*{re.escape(message)}"):
        read(name, content)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".parquet"])
def test_every_format_limits_a_rows_size(read, monkeypatch, suffix):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 1000)
    assert len(read(f"rows{suffix}", [{"prompt": "a\n" * 200}] * 9)) == 9
    with pytest.raises(BadInput, match=r"(row 2|line 2|line 3)\b.*longer than a row may be \(1,000"):
        read(f"rows{suffix}", [{"prompt": "a"}, {"prompt": "a\n" * 600}])


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_a_block_of_long_rows_ends_early(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(blocks, "_CHUNK_CHARACTERS", 1000)
    source = SourceSpec(path=write(tmp_path / f"rows{suffix}", [{"prompt": "a" * 400}] * 7))
    assert list(map(len, read_blocks(source, held_out=False))) == [3, 3, 1]


def test_parquet_with_one_long_value_keeps_its_usual_blocks(tmp_path):
    """Their bounds are part of the checksum that a resume compares."""
    rows = [{"prompt": [user("a" * 300_000 if row == 5 else "q"), user(str(row))]} for row in range(1500)]
    source = SourceSpec(path=write(tmp_path / "rows.parquet", rows))
    assert list(map(len, read_blocks(source, held_out=False))) == [1024, 476]


def test_a_folder_with_rows_in_another_compression_is_refused_unless_they_are_unpacked_too(tmp_path):
    write(tmp_path / "a.jsonl", RECORDS[:1])
    write(tmp_path / "b.jsonl.zst", b"")
    with pytest.raises(BadInput, match=r"b\.jsonl\.zst would be left out"):
        rows_of(str(tmp_path))
    write(tmp_path / "b.jsonl", RECORDS[1:])
    assert rows_of(str(tmp_path)) == CLEAN


def test_parquet_limits_nesting(read):
    with pytest.raises(BadInput, match="column 'x': nested deeper than 32"):
        read("rows.parquet", [{"prompt": "q", "x": json.loads('{"a":' * 32 + "1" + "}" * 32)}])
