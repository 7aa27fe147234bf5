"""No row of a table is lost to the search for its header."""

import csv
import io
import json
import random
import re
import subprocess
import sys

import pytest

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.errors import BadInput
from paceline.services.data.readers.sources import read_sources
from tests.services.data_files import write

NAMES = [
    "prompt",
    "answer",
    "question",
    "text",
    "target",
    "level",
    "fr",
    "a;b",
    "x|y",
    "one, two",
    "two\nlines",
]
PIECES = [*NAMES[:5], "Question", "PROMPT", ",", ";", "\t", "|", '"', " ", "\n", "\r\n", "\r", "é", "7", "# "]
PIECES += ["\nprompt,answer\n", "| Question | Answer |", "\0", "\x1a", "\ufeff", "\u2028", "sep=", "\\", ""]


def records(tmp_path, text, name="a.csv", **source):
    return [record for _, record in read_sources([SourceSpec(path=write(tmp_path / name, text), **source)])]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (
            "prompt,target\nchien,dog\nchat,cat\nmaison,house\nQuestion,answer\neau,water\n",
            ["chien", "chat", "maison", "Question", "eau"],
        ),
        (
            'prompt,solution\n"Fill in the table.\n| Question | Answer |\n| 2 + 2 | |",4\nWhat is 3 + 3?,6\n',
            ["Fill in the table.\n| Question | Answer |\n| 2 + 2 | |", "What is 3 + 3?"],
        ),
    ],
    ids=["in a row", "in a quoted cell"],
)
def test_the_command_keeps_the_rows_around_what_looks_like_a_header(tmp_path, text, prompts):
    command = [sys.executable, "-m", "paceline", "data", write(tmp_path / "a.csv", text)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [json.loads(line)["prompt"] for line in printed.splitlines()] == prompts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fr,en\nchien,dog\nQuestion,answer\neau,water\n", "the header could be line 1 or line 3"),
        ("word\nchien\nquestion\neau\n", "the header could be line 1 or line 3"),
        ("word\nquestion\ncat\n", "the header could be line 1 or line 2"),
        ("id,task,gold\n1,a,b\n,,\n2,question,answer\n3,d,e\n", "the header could be line 1 or line 4"),
        ("id,task,gold,\n1,a,b,\n2,text,c,\n3,d,e,\n", "the header could be line 1 or line 3"),
        ("prompt,answer\n1,question,x\n2,what,y\n", "line 2, column 3: 'x' is under no name"),
        ("Text,Sums\nprompt,answer\nq,1\n", "the header could be line 1 or line 2"),
        ("Instruction,Add\nBy,Ann\n\nprompt,answer\nq,1\n", "the header could be line 1 or line 4"),
        ("prompt,a;text\nq,1;2\n", "line 1: both ',' and ';' could be the delimiter"),
        ("question,answer\nq,1\nQuestion,Answer\n", "line 3: this could be a row, or the header in line 1"),
        ("prompt\nWell,\n", "line 2, column 2: '' is under no name"),
        ("```csv\nprompt\nq\n```\n", "line 1: remove the Markdown fence"),
    ],
)
def test_an_ambiguous_header_gets_a_message(tmp_path, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        records(tmp_path, text)


def test_mapped_columns_settle_the_header(tmp_path):
    rows = records(tmp_path, "fr,en\nchien,dog\nQuestion,answer\n", columns={"prompt": "fr"})
    assert [row["prompt"] for row in rows] == ["chien", "Question"]


def test_a_quoted_name_is_not_split_by_another_delimiter(tmp_path):
    assert records(tmp_path, '"a|text|b",prompt\n1,q\n') == [{"a|text|b": "1", "prompt": "q"}]


def random_table(draw):
    header = draw.sample(NAMES, draw.randint(1, 4))

    def cell():
        return "".join(draw.choices(PIECES, k=draw.choice([1, 1, 2, 5])))

    return header, [[cell() for _ in header] for _ in range(draw.randint(1, 6))]


def test_any_table_of_csv_writer_reads_back_whole_or_is_refused(tmp_path):
    """The exceptions are what the manual says is skipped, and line ends, which become \\n."""
    draw, whole = random.Random(0), 0
    for _ in range(1500):
        header, rows = random_table(draw)
        if not {"prompt", "answer", "question", "text"} & set(header):
            header[0] = "prompt"
        name, text = draw.choice(["a.csv", "a.tsv"]), io.StringIO()
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        delimiter = draw.choice(",;\t|") if header[1:] else {"a.csv": ",", "a.tsv": "\t"}[name]
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        try:
            read = records(tmp_path, text.getvalue(), name)
        except BadInput:
            continue
        kept = [
            row
            for row in rows
            if "".join(row).strip() and [row[0].removeprefix("\ufeff"), *row[1:]] != header
        ]
        expected = [
            dict(zip(header, (re.sub("\r\n?", "\n", cell) for cell in row), strict=True)) for row in kept
        ]
        assert read == expected, text.getvalue()
        whole += 1
    assert whole > 1350


def test_a_table_without_a_known_name_never_takes_a_row_for_its_header(tmp_path):
    draw = random.Random(0)
    for _ in range(1000):
        header, text = ["fr", "en", "level"][: draw.randint(2, 3)], io.StringIO()
        rows = [[draw.choice(["question", "Answer", "eau", "a|text", "1"]) for _ in header] for _ in range(4)]
        csv.writer(text, delimiter=draw.choice(",;\t|")).writerows([header, *rows])
        try:
            read = records(tmp_path, text.getvalue())
        except BadInput:
            continue
        assert read == [dict(zip(header, row, strict=True)) for row in rows]
