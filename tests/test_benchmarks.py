"""The benchmarks that run without a GPU still do. Their figures are not judged."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.full


def test_every_benchmark_imports(pytestconfig):
    names = [
        f"{package}.{path.stem}"
        for package in ("benchmarks", "benchmarks.engine", "benchmarks.jobs", "tests.stress")
        for path in (pytestconfig.rootpath / package.replace(".", "/")).glob("[a-z]*.py")
    ]
    command = [sys.executable, "-c", f"import {', '.join(names)}"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("overhead", "| All |"),
        ("jobs dpo-200 grpo-kl", "| grpo-kl | TRL |"),
        ("jobs export", "| export | Copying |"),
        ("agents", "| TRL's tool loop |"),
        pytest.param("reprefill", "| miniature |", marks=pytest.mark.vllm),
    ],
)
def test_a_benchmark_prints_its_table(pytestconfig, command, last_row):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *f"benchmarks.{command}".split()]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert last_row in done.stdout, done.stderr


def test_both_sides_of_the_vision_benchmark_take_the_same_gradient(pytestconfig):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "benchmarks.engine.vision"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    ours, theirs = map(float, done.stdout.split("|")[-2].split(","))
    assert ours == pytest.approx(theirs, rel=1e-4)
