"""Callables and rows that a program gives to `run_job`."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import datasets
import numpy as np
import pytest
from PIL import Image

from paceline import BadInput, Observer, load_job, plan_job, run_job
from tests.services.jobs import records

ROWS = [{"prompt": f"row {number}:", "level": np.int64(number)} for number in range(6)]
PROGRAM = """
import dataclasses, enum, functools, re
import numpy, pydantic

WORDS = {"alpha", "beta", "gamma", "delta"}
PATTERN, TABLE = re.compile("[a-c]+"), numpy.arange(3)

class Mood(enum.Enum):
    GLAD = 1

class Query(pydantic.BaseModel):
    limit: int = 5

@dataclasses.dataclass
class Grader:
    bonus: float
    def __call__(self, completion):
        return self.bonus + Mood.GLAD.value + Query().limit + depth(2)

@functools.cache
def depth(n):
    return n and 1 + depth(n - 1)

def scaled(factor):
    return lambda completion: factor * (completion in WORDS) + bool(PATTERN.match(completion)) + TABLE[1]

functions = {"grader": Grader(0.5), "lambda": scaled(10)}
"""
EDITS = [
    ('"delta"', '"epsilon"'),
    ("[a-c]", "[a-d]"),
    ("arange(3)", "arange(4)"),
    ("GLAD = 1", "GLAD = 2"),
    ("int = 5", "int = 6"),
    ("Grader(0.5)", "Grader(0.6)"),
    ("1 + depth", "2 + depth"),
    ("scaled(10)", "scaled(11)"),
    ("self.bonus +", "self.bonus -"),
]
WRITER = """
import json, pathlib, sys
from paceline.services.jobs.fingerprint import Fingerprint
from paceline.workers.runtime.pickled import PYTHON, PickleHeader, dump_functions, load_functions

for number, program in enumerate(json.loads(sys.argv[1])):
    exec(compile(program, f"<cell {sys.argv[2]}>", "exec"))
    content = dump_functions(functions, PickleHeader("", PYTHON, [], [], {}))
    print(Fingerprint(functions).digest)
    if number == 0:
        pathlib.Path("functions.pkl").write_bytes(content)
        load_functions(content)
        assert Grader.__call__.__globals__ is globals(), "loading must leave the program's classes alone"
"""


def python(code, *arguments, cwd, seed):
    variables = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output(
        [sys.executable, "-c", code, *arguments], cwd=cwd, env=variables, text=True
    )


def test_a_digest_follows_every_edit_and_nothing_else(tmp_path):
    programs = [PROGRAM, *(PROGRAM.replace(*edit) for edit in EDITS)]
    digests = python(WRITER, json.dumps(programs), "1", cwd=tmp_path, seed=1).split()
    assert len(set(digests)) == len(programs)
    again = ["# A comment moves every line.\n" + PROGRAM, PROGRAM]
    assert python(WRITER, json.dumps(again), "2", cwd=tmp_path, seed=2).split() == digests[:1] * 2
    reader = (
        "from paceline.workers.runtime.plugins import load_function as load\n"
        "print(load('functions.pkl:grader')('x'), load('functions.pkl:lambda')('beta'))"
    )
    assert python(reader, cwd=tmp_path, seed=3) == "8.5 12\n"


@pytest.fixture
def keys(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return {
        "model": tiny(),
        "data": {"train": ROWS},
        "reward": lambda completion: len(completion),
        "rollout": {"max_new_tokens": 6},
        "prompts_per_step": 2,
        "device": "cpu",
    }


def test_rows_come_as_lists_and_datasets_and_a_plan_leaves_no_file(keys, tmp_path):
    table = datasets.Dataset.from_list(ROWS).select([4, 1]).with_format("numpy")
    pictured = [{"prompt": "seen", "extra": Image.new("RGB", (2, 2))}]
    data = {"train": [{"path": ROWS[2:4], "weight": 3}, table], "eval": pictured}
    datasets.enable_progress_bars()
    plan = plan_job(keys, data=data)
    assert not datasets.are_progress_bars_disabled()
    rows = [(each.row.prompt, each.row.columns["level"]) for each in plan.train.prompts]
    assert rows == [(f"row {number}:", number) for number in (2, 3, 4, 1)]
    assert list(plan.train.mixture.shares) == [0.75, 0.25]
    assert plan.held_out.prompts[0].row.columns["extra"].startswith("data:;base64,")
    assert list(tmp_path.iterdir()) == []


def test_keywords_add_to_a_job_file(keys, tmp_path):
    (tmp_path / "mine.yaml").write_text("algorithm: rloo\nrollout: {temperature: 0.5}\n")
    job = plan_job("mine.yaml", **keys, algorithm={"group_size": 3}).job
    assert (job.name, job.algorithm.name, job.algorithm.group_size) == ("mine", "rloo", 3)
    assert (job.rollout.temperature, job.rollout.max_new_tokens) == (0.5, 6)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"steps": 0}, "steps: input should be greater"),
        ({"learning_rate": 1}, "did you mean 'optimizer.lr'"),
        ({"seed": lambda: 1}, "seed takes no function"),
        ({"reward": lambda completion: LOCK.locked()}, "'lambda' uses 'LOCK', which cannot be sent"),
        ({"reward": lambda text: 1}, "must have a parameter called 'completion'"),
        ({"reward": {"name": "mine.py:f", "options": {"words": {"a"}}}}, "functools.partial"),
        ({"data": {"train": [ROWS[0], "text"]}}, r"data.train\[1\]: a row is a dict"),
        ({"data": {"train": [{"prompt": {1, 2}}]}}, r"data.train\[0\]: a row holds text"),
        ({"data": {"train": itertools.cycle(ROWS)}}, "data.train: rows are a list of dicts .* not a cycle"),
        ({"data": {"train": datasets.Dataset.from_list([])}}, "has no rows"),
        ({"data": ROWS}, "say what the rows are for"),
        ({"data": {"train": datasets.Dataset.from_list(ROWS).with_transform(dict)}}, "apply it with .map"),
    ],
)
def test_a_bad_value_is_bad_input(keys, tmp_path, wrong, message):
    with pytest.raises(BadInput, match=message):
        run_job(**keys | wrong)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.full
def test_a_moved_run_resumes_without_its_program_and_notices_other_inputs(keys, tmp_path, warm_cluster):
    (tmp_path / "beside_the_program.py").write_text("def size(text): return len(text)")
    sys.path.append(str(tmp_path))
    from beside_the_program import size

    def closure(weight):
        return [lambda completion: weight * size(completion), lambda completions, level, **_: level]

    keys |= {"reward": closure(2), "steps": 1, "output": "first"}
    assert run_job(keys, Observer()).state == "succeeded"
    for sample in records(tmp_path / "first", "samples"):
        assert sample["rewards"] == {"lambda": 2 * len(sample["completion"]), "lambda_2": sample["row"]}
    with pytest.raises(BadInput, match=r"other code in functions\.pkl"):
        run_job(keys, reward=closure(3), steps=2)
    with pytest.raises(BadInput, match=r"other prompts in data\.train"):
        run_job(keys, data={"train": ROWS[::-1]}, steps=2)

    shutil.move(tmp_path / "first", moved := tmp_path / "moved")
    assert run_job(load_job(moved / "job.yaml", ["steps=2"])).step == 2
    assert not [each for each in records(moved, "events") if "other" in each["message"]]
    (tmp_path / "beside_the_program.py").write_text("def size(text): return 0")
    with pytest.raises(BadInput, match=r"other code in beside_the_program\.py"):
        run_job(load_job(moved / "job.yaml", ["steps=3"]))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["agent", "tools"])
def test_closures_serve_as_agents_and_tools(keys, tool_user, tmp_path, warm_cluster, kind):
    secret = "7"

    def agent(base_url, api_key, model, messages):
        from openai import OpenAI

        OpenAI(base_url=base_url, api_key=api_key).chat.completions.create(model=model, messages=messages)
        return int(secret)

    def find(key: str) -> str:
        return secret

    rollout = {"max_new_tokens": 40, kind: agent if kind == "agent" else [find]}
    data = {"train": [{"prompt": key} for key in "abcd"]}
    run_job(keys, model=tool_user, data=data, rollout=rollout, steps=1, prompts_per_step=4)
    samples = records(tmp_path / "runs" / "job", "samples")
    if kind == "agent":
        assert {each["rewards"]["agent"] for each in samples} == {7}
    else:
        assert secret in [
            turn["content"] for each in samples for turn in each["turns"] if turn["role"] == "tool"
        ]
