"""`paceline run` on a run that exists: what it keeps, what it refuses, and what it records."""

import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from paceline.protocol.config.job_file import dump_job
from tests.services.commands import paceline as paceline
from tests.services.faults import KILL, Blow, assaulted, messages
from tests.services.jobs import offline_job, records, tiny_job
from tests.tiny import TEMPLATE

pytestmark = pytest.mark.usefixtures("warm_cluster")


def job_file(folder, job):
    (path := folder / "job.yaml").write_text(dump_job(job))
    return path


def sft_job(folder, model, **settings):
    """It has one role, so it starts soonest."""
    data = {"train": "train-answers.jsonl"}
    return job_file(folder, offline_job(folder, model, "sft", **{"steps": 2, "data": data} | settings))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_of(run):
    return [step["step"] for step in records(run, "metrics")]


def change_last_weight(model):
    weights = load_file(model / "model.safetensors")
    (embedding := weights["model.embed_tokens.weight"].clone())[-1, -1] += 1
    save_file(weights | {"model.embed_tokens.weight": embedding}, model / "other")
    (model / "other").replace(model / "model.safetensors")


def test_going_on_keeps_the_earlier_export_and_every_file_of_the_user(paceline, tmp_path, tiny):
    job, run = sft_job(tmp_path, tiny(), checkpoint={"keep": 1}), tmp_path / "run"
    assert paceline("run", job)[0] == 0
    first = contents(run / "model")
    (tmp_path / "next").mkdir()
    built_on_it = sft_job(tmp_path / "next", run / "model")
    assert paceline("run", built_on_it)[0] == 0
    theirs = [
        "model/q4.gguf",
        "model/.git/HEAD",
        "model.old/notes",
        "model.partial/notes",
        "job.yaml.partial",
    ]
    for name in (*theirs, "checkpoints/step-000002/converted.bin"):
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")

    status, said = paceline("run", job, "steps=3")
    assert status == 0
    assert [(run / name).read_text() for name in theirs] == ["mine"] * len(theirs)
    assert contents(run / "checkpoints/step-000002.kept") == {"converted.bin": b"mine"}
    assert contents(run / "model-step-000002") == first
    assert (second := (run / "model/model.safetensors").read_bytes()) != first["model.safetensors"]
    assert str(run / "model-step-000002") in messages(run, "kept_export")[0]
    assert "resumes after step 2" in paceline("check", built_on_it, "steps=3")[1]

    (run / "model/model.safetensors").unlink()
    status, said = paceline("run", job, "steps=3")
    assert (status, "steps are done" in said) == (0, False)
    assert (run / "model/model.safetensors").read_bytes() == second
    assert [path.name for path in run.glob("model-step-*")] == ["model-step-000002"]
    assert "all 3 steps are done" in paceline("run", job, "steps=3")[1]


def test_a_copied_or_moved_run_goes_on_where_it_lies(paceline, tmp_path, tiny):
    original, url = tmp_path / "run", f"file://{tmp_path}/store"
    (original / "files").mkdir(parents=True)
    job = sft_job(original / "files", tiny(), output=str(original), checkpoint={"keep": 1, "url": url})
    assert paceline("run", job)[0] == 0
    before, copy = contents(tmp_path), shutil.copytree(original, tmp_path / "copy", copy_function=os.link)

    status, said = paceline("run", copy / "job.yaml", "steps=3")
    assert (status, "holds the checkpoints of another run" in said) == (2, True)
    assert paceline("run", copy / "job.yaml", "steps=3", "checkpoint.url=null")[0] == 0
    assert steps_of(copy) == [1, 2, 3]
    after = contents(tmp_path)
    assert [name for name in before if after.get(name) != before[name]] == []

    moved = original.rename(tmp_path / "moved")
    assert paceline("run", moved / "job.yaml", "steps=3")[0] == 0
    assert (steps_of(moved), original.exists()) == ([1, 2, 3], False)
    assert (moved / "run.json").read_bytes() == before["run/run.json"] != (copy / "run.json").read_bytes()


def test_another_objective_is_refused_until_it_is_asked_for_and_then_recorded(paceline, tmp_path, tiny):
    settings = {
        "steps": 2,
        "optimizer": {"schedule": "cosine"},
        "checkpoint": {"url": f"file://{tmp_path}/s"},
    }
    job, run = job_file(tmp_path, tiny_job(tmp_path, tiny(), **settings)), tmp_path / "run"
    assert paceline("run", job)[0] == 0
    (rewards := tmp_path / "rewards.py").write_text(rewards.read_text().replace("/ 6", "/ 3"))
    (tmp_path / "test.jsonl").write_text('{"prompt": "another row"}\n')
    before, longer = contents(run), ("steps=5", "algorithm.name=dr_grpo")
    reasons = [
        "algorithm.name: dr_grpo (it was grpo)",
        "other code in rewards.py",
        "learning rate that rises",
    ]
    for command in ("check", "run"):
        status, said = paceline(command, job, *longer)
        assert (status, [reason in said for reason in reasons]) == (2, [True] * 3)
    assert contents(run) == before

    shutil.rmtree(run)
    status, said = paceline("run", job, *longer)
    assert (status, [reason in said for reason in reasons]) == (2, [True] * 3)
    assert paceline("run", job, *longer, "--apply-changes")[0] == 0
    assert steps_of(run) == [1, 2, 3, 4, 5]
    card = (run / "model/README.md").read_text().splitlines()
    for reason in (*reasons, "other held-out rows"):
        assert any(line.startswith("- From step 3: ") and reason in line for line in card)
        assert any(
            text.startswith("from step 3") and reason in text for text in messages(run, "changed_setting")
        )


CODE = {
    "reward.py": """
import importlib
from pathlib import Path

def score(completion):
    from parts import lazy
    named = importlib.import_module("by_" + "name")
    return lazy.ONE + named.ONE + int(Path(__file__).with_name("one.txt").read_text()) + 1
""",
    "parts/lazy.py": "ONE = 1",
    "by_name.py": "ONE = 1",
    "game.py": """
from rules import ONE

class Game:
    def reset(self): ...

    def step(self, text):
        return "", ONE, True
""",
    "rules.py": "ONE = 1",
    "loss.py": "def flat(logprob):\n    return logprob - logprob.detach() + 1",
}


def test_replaced_processes_run_the_code_that_the_job_started_with(paceline, tmp_path, tiny):
    (tmp_path / "parts").mkdir()
    (tmp_path / "one.txt").write_text("1")
    for name, text in CODE.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "turns.jinja").write_text(TEMPLATE.replace("\n", "{{ eos_token }}"))
    settings = {
        "chat_template": "turns.jinja",
        "reward": "reward.py:score",
        "rollout": {"environment": "game.py:Game", "max_new_tokens": 8},
        "algorithm": {"loss": "loss.py:flat"},
        "data": {"eval": []},
        "checkpoint": {"every": 1},
    }
    job, run = job_file(tmp_path, tiny_job(tmp_path, tiny(), **settings)), tmp_path / "run"

    def edit(job_id, step, assault):
        if step == 1 and (tmp_path / "rules.py").exists():
            for name, text in CODE.items():
                (tmp_path / name).write_text(text.replace("1", "100"))
            (tmp_path / "rules.py").unlink()
            shutil.rmtree(tmp_path / "parts")

    assert under_assault(paceline, job, [Blow(2, "training", KILL, "trainer")], edit)[0] == 0
    assert messages(run, "recovered")
    samples = records(run, "samples")
    assert {sample["rewards"]["score"] for sample in samples} == {4}
    assert {sample["rewards"]["environment"] for sample in samples} <= {0, 1}
    assert any(sample["rewards"]["environment"] for sample in samples if sample["step"] > 2)
    assert [step["loss"] for step in records(run, "metrics")] == pytest.approx([1] * 4)
    assert not messages(run, "changed_setting")
    assert not list((run / "logs").glob(".code-*"))

    for name, text in CODE.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.replace("1", "100") if name == "by_name.py" else text)
    status, said = paceline("run", job, "steps=5")
    assert (status, "other code in by_name.py" in said) == (2, True)


def under_assault(paceline, job, blows, on_step):
    with assaulted(blows, on_step) as assault, pytest.MonkeyPatch.context() as patch:
        for name in ("on_status", "on_metrics"):
            patch.setattr(
                f"paceline.services.cli.display.Display.{name}", staticmethod(getattr(assault, name))
            )
        return paceline("run", job)


def test_a_base_model_that_changed_is_never_loaded(paceline, tmp_path, tiny):
    base = shutil.copytree(tiny(), tmp_path / "base")
    job, run = sft_job(tmp_path, base, steps=4, lora={"rank": 2}, checkpoint={"every": 1}), tmp_path / "run"

    def replace(job_id, step, assault):
        if step == 1:
            change_last_weight(base)

    status, said = under_assault(
        paceline, job, [Blow(2, "training", KILL, "trainer", spares_save=True)], replace
    )
    assert (status, "model.safetensors is not the file that the job started with" in said) == (1, True)
    assert steps_of(run) == [1, 2]
    assert "holds a run with another model" in paceline("run", job, "--apply-changes")[1]

    shutil.copy(tiny() / "model.safetensors", base)
    config = json.loads((base / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (base / "config.json").write_text(json.dumps(config))
    assert "holds a run with another model" in paceline("run", job, "--apply-changes")[1]
    shutil.copy(tiny() / "config.json", base)
    assert "resumes after step 2" in paceline("check", job)[1]
