import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from paceline.protocol.errors import BadInput, JobFailed
from paceline.services.cli.score import score

SOURCE = """
print("loading")

def compute_score(data_source, solution_str, ground_truth, extra_info):
    print("scoring")
    return {"score": int(solution_str) == ground_truth, "index": extra_info["index"]}

def group_size(prompts, completions, completion_ids, **kwargs):
    return [len(completions)] * len(completions)

def turns(completions, **kwargs):
    return [len(turns) for turns in completions]

def tokens(completions, completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]

def tokens_by_key(completions, **kwargs):
    return list(map(len, kwargs["completion_ids"]))

def inverse(completion):
    return 1 / int(completion)
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    app = typer.Typer()
    app.command()(score)

    def run(rows, *arguments):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        result = CliRunner().invoke(app, ["rows.jsonl", "--processes=1", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run


def rewards(result):
    return [line["reward"] for line in result[0]]


def test_rows_need_only_a_completion_and_an_answer(run):
    rows = [{"completion": completion, "answer": 1080} for completion in ("1,080", 5, "")]
    assert run(rows, "--reward", "numeric")[0] == [
        {"row": 0, "reward": 1, "rewards": {"numeric": 1}, "unparsed": False},
        {"row": 1, "reward": 0, "rewards": {"numeric": 0}, "unparsed": False},
        {"row": 2, "reward": 0, "rewards": {"numeric": 0}, "unparsed": True},
    ]


def test_a_verl_row_is_scored_by_its_file_and_by_its_source(run):
    grading = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": 4}, "extra_info": {"index": 7}}
    (line,), _ = run(
        [grading | {"completion": "4"}], "--reward=mine.py", "--reward={name: by_source, weight: 2}"
    )
    assert line["reward"] == 3
    assert line["rewards"] == {"compute_score": 1, "compute_score/index": 7, "by_source": 1}


def test_neighbours_with_one_prompt_are_a_group(run):
    result = run([{"prompt": p, "completion": "x"} for p in "aaab"], "--reward=mine.py:group_size")
    assert rewards(result) == [3, 3, 3, 1]


def test_no_group_is_split_between_two_chunks_of_rows(run):
    rows = [{"prompt": str(number // 100), "completion": "x"} for number in range(1100)]
    assert set(rewards(run(rows, "--reward=mine.py:group_size"))) == {100}


UNFINISHED = ["<think>\nIt might be \\boxed{18}, but I should go back and", "<think>\nI try 17, then 18"]
MATH = [
    *((text, "18", 0) for text in UNFINISHED),
    (r"\boxed{0.0000002}", "0.0000004", 0),
    (r"\boxed{\frac{1}{3^{60}}}", r"\frac{1}{3^{70}}", 0),
    (r"\boxed{3.1 \times 10^{-19}}", r"1.6 \times 10^{-19}", 0),
    (r"\boxed{9.9 \times 10^{-31}}", r"1.6 \times 10^{-19}", 0),
    (r"\boxed{6.2 \times 10^{14}}", "6.2e14", 1),
    (r"\boxed{7000}", "7e3", 1),
    (r"\boxed{0.00004}", "4e-5", 1),
    (r"\boxed{7e3}", "7000", 1),
    (r"\boxed{4e - 5}", "4e-5", 0),
    ("<answer>42</answer>", "42", 1),
    ("<think>Count.</think><answer>42</answer>", "42", 1),
    ("<think>Count.</think>\n<answer>3\\sqrt{2}</answer>", r"3\sqrt{2}", 1),
    ("<think>Count.</think>\n<answer>\ny+4\n</answer>", "y+4", 1),
    ("<think>Count.</think>\n<answer>\ny+4\n</answer>", "4", 0),
    ("Answer: 7 - 3√2", r"7-3\sqrt{2}", 1),
    (r"\boxed{Amy}", "May", 0),
    ("So it is \\boxed{25}.\n\n#### ✅ Check\nFive fives agree.", "25", 1),
    ("所以答案是 \\boxed{25}。\n\n#### 验证\n无误。", "25", 1),
]


def test_math_gives_the_right_value_where_other_trainers_did_not(run):
    lines, _ = run([{"completion": text, "answer": answer} for text, answer, _ in MATH], "--reward=math")
    assert [(*case[:2], line["reward"]) for case, line in zip(MATH, lines, strict=True)] == MATH
    assert [(line["unparsed"], "error" in line) for line in lines] == [(True, False)] * 2 + [
        (False, False)
    ] * 18


def test_reasoning_that_never_closed_holds_no_number(run):
    lines, _ = run([{"completion": text, "answer": "18"} for text in UNFINISHED], "--reward=numeric")
    assert [(line["reward"], line["unparsed"]) for line in lines] == [(0, True)] * 2


FORKING = """
import multiprocessing, time

TABLE = b"x" * 100 * 2**20

def work(mebibytes):
    own = b"y" * mebibytes * 2**20
    time.sleep(2.5 if mebibytes == 0 else 60)

def f(completion):
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=work, args=[int(completion)]) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return 1
"""


def test_pages_that_forks_share_count_once_and_their_own_count_each(tmp_path):
    (tmp_path / "forking.py").write_text(FORKING)
    (tmp_path / "rows.jsonl").write_text('{"completion": "0"}\n{"completion": "70"}\n')
    arguments = f"--reward={tmp_path}/forking.py:f", "--memory-gib=0.5", tmp_path / "rows.jsonl"
    output = subprocess.check_output(
        [sys.executable, "-m", "paceline", "score", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)),
    )
    shared, own = map(json.loads, output.splitlines())
    assert (shared["reward"], "error" in shared) == (1, False)
    assert "used more than 0.5 GiB" in own["error"]


def test_a_completion_may_be_a_conversation(run):
    turns = [{"role": role, "content": text} for role, text in (("assistant", "4"), ("tool", "5"))]
    rows = [{"prompt": "a", "answer": 4, "completion": each} for each in (turns, "four")]
    assert rewards(run(rows, "--reward=mine.py:turns", "--reward=numeric", "--chat")) == [3, 1]


def test_tokens_come_from_a_column_or_a_tokenizer(run, tiny):
    length = "--reward={name: length, options: {max_tokens: 4}}"
    rows = [{"completion": "a", "completion_ids": [1, 2, 3]}, {"completion": "ab"}]
    assert rewards(run(rows, length, f"--tokenizer={tiny()}")) == [-0.75, -0.5]
    with pytest.raises(BadInput, match="give --tokenizer"):
        run(rows, length)
    for name in ("tokens", "tokens_by_key"):
        with pytest.raises(BadInput, match=f"line 2: reward '{name}' reads completion_ids"):
            run(rows, f"--reward=mine.py:{name}")


def test_a_failed_row_says_why_and_only_many_fail_the_command(run):
    (failed, fine), warnings = run([{"completion": "0"}, {"completion": "2"}], "--reward=mine.py:inverse")
    assert (failed["reward"], fine["reward"]) == (0, 0.5)
    assert "ZeroDivisionError" in failed["error"]
    assert "1 of 2 rows failed" in warnings
    rows = [{"completion": text} for text in ("0", "-2", "2")]
    assert rewards(run(rows, "--reward=mine.py:inverse")) == [-0.5, -0.5, 0.5]
    assert rewards(run(rows, "--reward=mine.py:inverse", "--on-failure=skip")) == [None, -0.5, 0.5]
    with pytest.raises(JobFailed, match=r"(?s)20 of 40 rows failed.*Traceback"):
        run([{"completion": "0"}, {"completion": "2"}] * 20, "--reward=mine.py:inverse")


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([], ["--reward=exact"], "has no rows"),
        ([{"prompt": "a", "answer": 1}], ["--reward=exact"], "line 1: no value for 'completion'"),
        ([{"completion": "a"}], ["--reward=exact"], "line 1: reward 'exact' needs 'answer'"),
        ([{"completion": [1]}], ["--reward=exact"], "a completion"),
        ([{"completion": "a", "completion_ids": "1"}], ["--reward=exact"], "a list of integers"),
        ([{"completion": "a"}], ["--reward=exat"], "did you mean 'exact'"),
        ([{"completion": "a"}], ["--reward=absent.py"], "absent.py does not exist"),
        ([{"completion": "a"}], ["--reward=regex"], "pattern: this key is required"),
        ([{"completion": "a"}], ["--reward={name: "], "not valid YAML"),
        ([{"completion": "a"}], ["--reward=org/model"], "runs only in a job"),
        (
            [{"completion": "a"}],
            ["--reward=exact", "--memory-gib=0"],
            "--memory-gib: input should be greater",
        ),
    ],
)
def test_bad_input_is_refused(run, rows, arguments, message):
    with pytest.raises(BadInput, match=message):
        run(rows, *arguments)


def test_it_needs_neither_ray_nor_torch_and_ends_quietly_on_a_closed_pipe(tmp_path, pytestconfig):
    (tmp_path / "rows.jsonl").write_text('{"completion": "4", "answer": 4}\n' * 5000)
    script = (
        "import sys, typer; sys.modules.update(ray=None, torch=None)\n"
        "from paceline.services.cli.score import score; typer.run(score)"
    )
    command = [sys.executable, "-c", script, "--reward=numeric", tmp_path / "rows.jsonl"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as process:
        assert json.loads(process.stdout.readline())["reward"] == 1
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_columns_of_any_name_are_mapped_to_a_rewards_parameters(run, tmp_path):
    (tmp_path / "teams.py").write_text("def same(completion, team): return completion == team\n")
    rows = [{"Reply": "red", "Correct Team": team} for team in ("red", "blue")]
    arguments = "--reward=teams.py:same", "--column=completion=Reply"
    with pytest.raises(BadInput, match="--column team=NAME"):
        run(rows, *arguments)
    assert [each["reward"] for each in run(rows, *arguments, "--column=team=Correct Team")[0]] == [1, 0]


def test_a_forgotten_return_or_suffix_is_named(run, tmp_path):
    (tmp_path / "silent.py").write_text("def score(completion): len(completion)\n")
    assert "lack its `return`" in run([{"completion": "a"}], "--reward=silent.py:score")[1]
    assert "lack its `return`" in run([{"completion": "a"}], "--reward=silent:score")[1]
    with pytest.raises(BadInput, match=r"did you mean silent\.py\?"):
        run([{"completion": "a"}], "--reward=./silent:score")


def test_a_secret_that_a_reward_prints_is_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADER_KEY", "made-up-by-hand")
    (tmp_path / "loud.py").write_text(
        "import os\nprint('load', KEY := os.environ['GRADER_KEY'])\n"
        "def score(completion):\n    print('call', KEY, flush=True)\n    return 1"
    )
    (tmp_path / "rows.jsonl").write_text('{"completion": "a"}\n')
    command = [sys.executable, "-m", "paceline", "score", "rows.jsonl", "--reward", "loud.py:score"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["reward"] == 1
    assert set(done.stderr.splitlines()) == {f"{when} {'*' * 15}" for when in ("load", "call")}
