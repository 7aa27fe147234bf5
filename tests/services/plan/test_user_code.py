"""Which of a user's modules a job fixes, and how a process then imports them."""

import os
import shutil
import subprocess
import sys

import pytest

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import resolve_paths
from paceline.protocol.errors import BadInput
from paceline.services.client import shipping
from paceline.services.plan.user_code import WRITTEN_BY_THE_JOB, read_code


@pytest.fixture
def code_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def code(files, *rewards):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        job = JobSpec.model_validate({"model": "m", "data": {"train": "a.jsonl"}, "reward": list(rewards)})
        return read_code(resolve_paths(job, tmp_path))

    return code


def in_a_process(code, reference, cwd):
    """As in a Ray worker, the working folder leads the import path."""
    script = (
        f"from paceline.workers.runtime.plugins import load_function; print(load_function({reference!r})())"
    )
    environment = os.environ | code.environment
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=cwd, env=environment, capture_output=True, text=True
    )
    return done.stdout.strip() or done.stderr


def test_every_module_that_an_import_statement_reaches_is_fixed(code_of, tmp_path):
    reached = {
        "job/mine.py": f"import json, sys, yaml, paceline.workers.runtime.plugins\n"
        f"sys.path.append('{tmp_path}/lib')\n"
        "def f():\n    import far, kit, absent",
        "lib/far.py": "",
        "job/kit/__init__.py": "from . import a",
        "job/kit/a.py": "from .sub.b import *",
        "job/kit/sub/b.py": "from ..c import value",
        "job/kit/c.py": "this is no Python",
    }
    code = code_of(reached | {"job/kit/unused.py": "", "job/json.py": ""}, "job/mine.py:f")
    assert set(code.sources) == {tmp_path / name for name in reached}


def test_two_modules_of_one_name_are_refused(code_of):
    source = "def f():\n    import helper"
    files = {"a/one.py": source, "a/helper.py": "", "b/two.py": source, "b/helper.py": ""}
    with pytest.raises(BadInput, match=r"a/helper\.py and .*b/helper\.py are both imported as 'helper'"):
        code_of(files, "a/one.py:f", {"name": "b/two.py:f", "label": "other"})


def test_a_module_in_the_working_folder_does_not_replace_a_neighbour(code_of, tmp_path):
    files = {
        "job/mine.py": "def f():\n    import near\n    return near.X",
        "job/near.py": "X = 1",
        "near.py": "X = 2",
    }
    with (code := code_of(files, "job/mine.py:f")).shared():
        assert in_a_process(code, f"{tmp_path}/job/mine.py:f", tmp_path) == "1"


def test_a_traceback_shows_the_lines_that_ran(code_of, tmp_path):
    source = "import traceback\ndef f():\n    return traceback.format_stack()[-1]  # as it started"
    with (code := code_of({"mine.py": source}, "mine.py:f")).shared():
        (tmp_path / "mine.py").write_text("edited\n" * 3)
        assert "as it started" in in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path)


def test_programs_that_a_reward_writes_and_imports_are_not_fixed(code_of, tmp_path):
    source = """
import importlib, pathlib, sys

def f():
    results = []
    for number in (1, 22):
        pathlib.Path(__file__).with_name("candidate.py").write_text(f"X = {number}")
        importlib.invalidate_caches()
        sys.modules.pop("candidate", None)
        results.append(importlib.import_module("candidate").X)
    return results
"""
    with (code := code_of({"mine.py": source}, "mine.py:f")).shared():
        assert in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path) == "[1, 22]"


@pytest.mark.parametrize(
    ("write", "load", "is_seen"),
    [
        ("path.write_text(text)", "sys.modules.pop('candidate')", True),
        (
            "(new := path.with_name('new')).write_text(text); new.replace(path)",
            "sys.modules.pop('candidate')",
            True,
        ),
        ("os.system(f'echo {text} > {path}')", "importlib.reload(candidate)", False),
    ],
)
def test_a_program_that_an_earlier_run_left_is_not_served_again(code_of, tmp_path, write, load, is_seen):
    source = f"""
import importlib, os, pathlib, sys

def f():
    results, path = [], pathlib.Path(__file__).with_name("candidate.py")
    for text in ("X=1", "X=22"):
        {write}
        import candidate
        {load}
        import candidate
        results.append(candidate.X)
    return results
"""
    with (code := code_of({"mine.py": source, "candidate.py": "X = 'stale'"}, "mine.py:f")).shared():
        assert in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path) == "[1, 22]"
        assert (code.digests()[f"{tmp_path}/candidate.py"] == WRITTEN_BY_THE_JOB) == is_seen


def test_a_module_that_is_loaded_or_run_by_its_path_is_fixed_too(code_of, tmp_path):
    source = """
import importlib.util, pathlib, runpy

spec = importlib.util.spec_from_file_location("grader", pathlib.Path(__file__).with_name("grader.py"))
spec.loader.exec_module(grader := importlib.util.module_from_spec(spec))

def f():
    return grader.X * runpy.run_path(pathlib.Path(__file__).with_name("scale.py"))["X"]
"""
    files = {"mine.py": source, "grader.py": "X = 1", "scale.py": "X = 1"}
    with (code := code_of(files, "mine.py:f")).shared():
        assert in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path) == "1"
        (tmp_path / "grader.py").write_text("X = 100")
        (tmp_path / "scale.py").write_text("X = 7")
        assert in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path) == "1"
        assert f"{tmp_path}/grader.py" in code.digests()


def test_files_that_are_read_on_import_are_fixed_but_later_reads_are_not(code_of, tmp_path):
    source = """
import pathlib

home = pathlib.Path(__file__).parent
with open(home / "scale.py") as file:
    exec(file.read())
RUBRIC = (home / "rubric.txt").read_text()

def f():
    return X, RUBRIC, file.name == str(home / "scale.py"), (home / "rubric.txt").read_text()
"""
    files = {"mine.py": source, "scale.py": "X = 1", "rubric.txt": "old"}
    with (code := code_of(files, "mine.py:f")).shared():
        (tmp_path / "scale.py").write_text("X = 100")
        (tmp_path / "rubric.txt").write_text("new")
        assert in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path) == "(1, 'old', True, 'new')"


def test_a_cache_that_the_job_adds_to_is_read_from_the_disk(code_of, tmp_path):
    source = """
import pathlib

SEEN = (cache := pathlib.Path(__file__).with_name("cache.txt")).read_text()

def f():
    with cache.open("a") as file:
        file.write("b")
    return SEEN
"""
    with (code := code_of({"mine.py": source, "cache.txt": "a"}, "mine.py:f")).shared():
        assert [in_a_process(code, f"{tmp_path}/mine.py:f", tmp_path) for _ in range(2)] == ["a", "ab"]


@pytest.mark.parametrize("reward", ["fixed_kit/rewards.py:f", "fixed_kit.rewards:f"])
def test_a_package_is_fixed_with_its_relative_imports(tmp_path, monkeypatch, reward):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "fixed_kit" / "parts").mkdir(parents=True)
    files = {
        "__init__.py": "",
        "rewards.py": "from .parts import X\ndef f():\n    from fixed_kit.late import Y\n    return X + Y",
        "parts/__init__.py": "from .inner import X",
        "parts/inner.py": "X = 1",
        "late.py": "Y = 2",
    }
    for name, source in files.items():
        (tmp_path / "fixed_kit" / name).write_text(source)
    job = resolve_paths(JobSpec(model="m", data={"train": "t"}, reward=reward), tmp_path)
    code = read_code(job)
    assert set(code.sources) == {tmp_path / "fixed_kit" / name for name in files}
    with code.shared():
        shutil.rmtree(tmp_path / "fixed_kit")
        variables = os.environ | code.environment
        program = (
            f"from paceline.workers.runtime.plugins import *; print(load_function({job.reward[0].name!r})())"
        )
        assert subprocess.check_output([sys.executable, "-c", program], env=variables) == b"3\n"


def test_a_package_is_shipped_whole_under_its_own_name(tmp_path, monkeypatch):
    files = ["kit/__init__.py", "kit/parts/__init__.py", "kit/parts/rewards.py", "kit/shared.py"]
    (tmp_path / "kit" / "parts").mkdir(parents=True)
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(shipping, "_upload", lambda file, server: "digest")
    rewards = ["kit.parts.rewards:f", "trl.rewards:accuracy_reward"]
    job = resolve_paths(JobSpec(model="m", data={"train": "builtin:ages/train"}, reward=rewards), tmp_path)
    request = shipping.shipped(job, tmp_path, [], None, print)
    assert sorted(request["files"]) == files
    assert [each["name"] for each in request["reward"]] == ["./kit/parts/rewards.py:f", rewards[1]]
