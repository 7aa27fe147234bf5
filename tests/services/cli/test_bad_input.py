"""The real command, in a process where importing Ray is an error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def paceline(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"prompt": "[/b]\x1b[2J 1+1=", "answer": 2}))
    (tmp_path / "job.yaml").write_text("model: ./gpt\ndata: {train: train.jsonl}\nreward: numeric\n")
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt" / "config.json").write_text('{"model_type": "gpt9"}')
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "COLUMNS": "200"}
    environment.pop("FORCE_COLOR", None)

    def paceline(*arguments):
        command = [sys.executable, "-m", "paceline", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return paceline


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "cannot read the job file absent.yaml: No such file"),
        (["job.yaml", "stepz=3"], "job.yaml: unknown key 'stepz'; did you mean 'steps'?"),
        (["job.yaml", "[/b]\x1b[2J=3"], r"unknown key '[/b]\x1b[2J'"),
        (["job.yaml", "data.train=absent.jsonl"], "absent.jsonl does not exist"),
        (["job.yaml"], "is of type 'gpt9', which transformers does not have"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_ray(paceline, tmp_path, arguments, message):
    result = paceline("run", *arguments)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_check_prints_the_plan_and_writes_nothing(paceline, tiny, tmp_path):
    example = ROOT / "examples" / "own_reward.yaml"
    overrides = [f"model={tiny()}", f"data={{train: {tmp_path}/train.jsonl}}", f"output={tmp_path}/runs"]
    result = paceline("check", example, *overrides, "steps=3", "device=cpu")
    assert (result.returncode, result.stderr) == (0, "")
    for expected in (
        "1 training and 0 held-out rows",
        r"<s>[/b]<unk>[2J 1+1=",
        "own_reward.py:closeness x 1",
        "3 of grpo, 4 prompts x 8 samples",
        "starts at step 0",
        "CPU, float32",
        "wraps around",
    ):
        assert expected in result.stdout
    assert not (tmp_path / "runs").exists()
