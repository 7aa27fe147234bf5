import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from paceline.protocol.errors import BadInput
from paceline.services.cli.data import data
from tests.services.data_files import assistant, user, verl_row, write

Q, A, B = user("q"), assistant("a"), assistant("b")
PROGRAM = "import typer; from paceline.services.cli.data import data; typer.run(data)"


@pytest.fixture
def printed(tmp_path):
    (app := typer.Typer()).command()(data)

    def printed(rows, *options, name="a.jsonl"):
        result = CliRunner().invoke(app, [write(tmp_path / name, rows), *options], catch_exceptions=False)
        assert result.exit_code == 0
        return [json.loads(line, parse_constant=pytest.fail) for line in result.stdout.splitlines()]

    return printed


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"question": "q", "answer": 1, "id": 10**30}, [], {"prompt": "q", "answer": "1", "id": 10**30}),
        (
            {"prompt": "a\u2028\x85b", "x": float("nan")},
            [],
            {"prompt": "a\u2028\x85b", "answer": None, "x": None},
        ),
        (verl_row("q", 7), [], verl_row("q", 7) | {"answer": "7"}),
        ({"prompt": "q", "completion": "a"}, [], {"prompt": "q", "answer": None, "completion": "a"}),
        ({"text": "t"}, [], {"prompt": None, "text": "t"}),
        ({"chosen": [Q, A], "rejected": [Q, B]}, [], {"prompt": [Q], "chosen": [A], "rejected": [B]}),
        ({"messages": [Q, A]}, ["--kind", "completion"], {"prompt": [Q], "completion": [A]}),
        (
            {"prompt": "q", "completion": "a", "label": 0},
            ["--kind", "labelled", "--chat"],
            {"prompt": [Q], "completion": [A], "label": False},
        ),
        (
            {"task": "q", "gold": 1},
            ["--column", "answer=gold", "--column", "gold=", "--template", "Do {task}"],
            {"prompt": "Do q", "answer": "1", "task": "q"},
        ),
    ],
)
def test_a_row_is_printed_as_it_is_read(printed, record, options, expected):
    assert printed([record], *options) == [expected]


def test_a_limit_stops_before_a_later_fault(printed):
    assert printed("prompt,answer\nq,1\nbroken\n", "--limit", "1", name="a.csv") == [
        {"prompt": "q", "answer": "1"}
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--column", "prompt"], "as in --column"), (["--template", "{"], "template: a brace")],
)
def test_a_bad_option_is_bad_input(printed, options, message):
    with pytest.raises(BadInput, match=message):
        printed([{"prompt": "q"}], *options)


def test_a_closed_pipe_ends_it_quietly_without_torch(pytestconfig, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "q" * 100}] * 5000)
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {PROGRAM}", path]
    with subprocess.Popen(
        command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        assert json.loads(process.stdout.readline())["answer"] is None
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
