"""What a researcher does with a run's checkpoints: rank, evaluate, export and fork them."""

import json
import shutil
import signal
import subprocess
import sys
from collections import ChainMap, defaultdict
from statistics import fmean
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput
from paceline.protocol.records import CheckpointManifest, EvalRecord
from paceline.services.api.routes.records import get_checkpoints
from paceline.services.run.checkpoints import chosen_checkpoint, saved_steps, saving
from paceline.services.run.export.from_checkpoint import export_checkpoint
from paceline.services.run.files import append_records
from paceline.services.run.folder import RunFolder
from paceline.services.run.fork import lay_out_fork
from paceline.services.run.remote_store import RemoteStore
from paceline.workers.engine.state import storage
from tests.services.commands import paceline as paceline
from tests.services.jobs import offline_job, records, run_job, tiny_job, trainer_state

SETTINGS = {
    "deterministic": True,
    "rows": 5,  # The fork begins inside an epoch.
    "trainer": {"parallel": {"fsdp": 2}},
    "data": {"eval": ["test.jsonl", "other.jsonl"]},
    "eval": {"every": 1, "prompts": 5, "samples": 4, "top_p": 0.9, "max_new_tokens": 9, "threshold": 0.3},
    "checkpoint": {"every": 2, "keep": "all", "best": "reward_mean"},
}
WITHOUT_RAY = "import sys; sys.modules['ray'] = None; from paceline.services.cli.main import main; main()"


def trained(folder, model, **settings):
    (folder / "other.jsonl").write_text("".join(f'{{"prompt": "other {n}"}}\n' for n in range(9)))
    job = tiny_job(folder, model, **SETTINGS | settings)
    (folder / "job.yaml").write_text(dump_job(job))
    assert run_job(job).state == "succeeded"
    return folder / "run"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny, warm_cluster):
    return trained(tmp_path_factory.mktemp("parent"), tiny())


def test_each_record_sums_up_the_held_out_samples_that_are_kept(run):
    evals = records(run, "evals")
    assert [record["step"] for record in evals] == [0, 1, 2, 3, 4]
    for record in evals:
        samples = [sample for sample in records(run, "eval_samples") if sample["step"] == record["step"]]
        rewards = defaultdict(list)
        for sample in samples:
            rewards[sample["slice"], sample["row"]].append(sample["reward"])
        table = np.array(list(rewards.values()))
        assert table.shape == (5, 4)
        assert max(sample["tokens"] for sample in samples) == 9
        assert record["rewards"]["letters"] == pytest.approx(table.mean())
        assert record["reward_stderr"] == pytest.approx(table.mean(1).std(ddof=1) / 5**0.5)
        assert record["pass_at"]["4"] == pytest.approx((table >= 0.3).any(1).mean())
        assert {name: each["prompts"] for name, each in record["slices"].items()} == {
            "test.jsonl": 3,
            "other.jsonl": 2,
        }
        others = [sample["reward"] for sample in samples if sample["slice"] == "other.jsonl"]
        assert record["slices"]["other.jsonl"]["reward_mean"] == pytest.approx(fmean(others))
    best = max(evals[1:], key=lambda record: record["reward_mean"])["step"]
    assert chosen_checkpoint(RunFolder(run), "best").name == f"step-{best:06}"


@pytest.mark.full
def test_eval_of_a_checkpoint_draws_the_very_samples_of_the_job(run, paceline, tmp_path):
    arguments = "--checkpoint", run / "checkpoints/step-000002", "--out", tmp_path / "out.jsonl"
    status, said = paceline("eval", run.parent / "job.yaml", *arguments)
    assert status == 0, said
    own = [sample["completion"] for sample in records(run, "eval_samples") if sample["step"] == 2]
    assert [sample["completion"] for sample in records(tmp_path, "out")] == own


def test_an_earlier_sharded_step_exports_as_a_run_that_stopped_there(run, tiny, tmp_path):
    stopped = trained(tmp_path, tiny(), steps=2)
    moved = shutil.copytree(run, tmp_path / "moved")
    command = [sys.executable, "-c", WITHOUT_RAY, "export", moved, "--step", "2", "--out", tmp_path / "out"]
    rows = (run.parent / "train.jsonl").rename(tmp_path / "away.jsonl")
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    finally:
        rows.rename(run.parent / "train.jsonl")
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "out") == contents(stopped / "model")
    assert contents(tmp_path / "out")["model.safetensors"] != contents(run / "model")["model.safetensors"]


def test_an_export_in_many_parts_is_whole_and_fails_if_the_disk_does(run, tmp_path, monkeypatch):
    def export(name):
        checkpoint = run / "checkpoints/step-000004"
        export_checkpoint(
            RunFolder(run), checkpoint, tmp_path / name, adapter=False, precision=None, warn=print
        )

    monkeypatch.setattr("paceline.workers.engine.state.saved_weights._VALUES_AT_ONCE", 10_000)
    monkeypatch.setattr(storage, "EXPORT_SHARD_BYTES", 100_000)
    export("parts")
    parts = [load_file(file) for file in (tmp_path / "parts").glob("*.safetensors")]
    assert len(parts) > 2
    torch.testing.assert_close(
        dict(ChainMap(*parts)), load_file(run / "model/model.safetensors"), rtol=0, atol=0
    )

    monkeypatch.setattr(storage, "flush_to_disk", Mock(side_effect=OSError("Input/output error")))
    with pytest.raises(OSError, match="Input/output error"):
        export("lost")
    assert [each.name for each in tmp_path.iterdir()] == ["parts"]


def test_a_fork_without_changes_equals_its_parent_and_leaves_it_alone(run, paceline, tmp_path):
    before, fork = contents(run), tmp_path / "fork"
    status, said = paceline("fork", run, "--step", 2, "--out", fork)
    assert status == 0, said
    assert contents(run) == before
    ours, theirs = (trainer_state(each / "checkpoints/step-000004") for each in (fork, run))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
    assert contents(fork)["model/model.safetensors"] == before["model/model.safetensors"]
    assert records(fork, "evals") == records(run, "evals")
    assert records(fork, "samples") == [sample for sample in records(run, "samples") if sample["step"] > 2]
    info, parent_id = json.loads((fork / "run.json").read_text()), json.loads(before["run.json"])["id"]
    assert info["parent"] == {"id": parent_id, "name": "job", "folder": str(run), "step": 2}
    assert info["id"] != parent_id
    assert "Forked from: job, at step 2" in (fork / "model/README.md").read_text()


def test_a_fork_to_another_algorithm_takes_its_defaults_and_keeps_what_the_user_set(run, tmp_path):
    parent, overrides = RunFolder(run), ["algorithm.name=dr_grpo"]
    fork = lay_out_fork(parent, chosen_checkpoint(parent, 2), RunFolder(tmp_path), overrides, base=tmp_path)
    its_own = {"name": "dr_grpo", "aggregation": "constant", "scale_rewards": False}
    assert fork.algorithm.model_dump() == load_job(parent.job).algorithm.model_dump() | its_own


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "--step", "9"], "has no checkpoint of step 9; it has kept"),
        (["export", "--step", "last"], "takes a step's number or best"),
        (["export", "--adapter"], "trained without LoRA"),
        (["fork", "optimiser.lr=1"], "did you mean 'optimizer'"),
        (["fork", "output=elsewhere"], "no override of 'output'"),
        (["fork", "steps=1"], "4 steps done, more than steps: 1"),
    ],
)
def test_what_is_refused_leaves_no_folder(run, paceline, tmp_path, arguments, message):
    status, said = paceline(arguments[0], run, *arguments[1:], "--out", tmp_path / "out")
    assert (status, message in said) == (2, True), said
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_or_another_base_is_not_exported(run, tiny, paceline, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    shard = next(copy.glob("checkpoints/step-000002/trainer/__0_0.distcp"))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert "changed since it was saved" in paceline("export", copy, "--step", 2, "--out", tmp_path / "a")[1]
    manifest = copy / "checkpoints/step-000004/manifest.json"
    manifest.write_text(manifest.read_text().replace(str(tiny()), str(tiny(seed=1))))
    assert "is not the file that the job started with" in paceline("export", copy, "--out", tmp_path / "b")[1]


def test_one_changed_bit_stops_an_export_unless_it_is_in_the_moments(run, paceline, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    for name, status in (("__0_moments_0", 0), ("__0_0", 2)):
        shard = copy / f"checkpoints/step-000002/trainer/{name}.distcp"
        data = bytearray(shard.read_bytes())
        data[len(data) // 2] ^= 1
        shard.write_bytes(data)
        assert paceline("export", copy, "--step", 2, "--out", tmp_path / name)[0] == status
    assert sorted(path.name for path in tmp_path.iterdir()) == ["__0_moments_0", "copy"]


def test_an_export_needs_every_file_of_weights_and_none_of_moments(run, paceline, tmp_path):
    trainer = shutil.copytree(run, tmp_path / "copy") / "checkpoints/step-000004/trainer"
    (trainer / "__0_moments_0.distcp").unlink()
    assert paceline("export", tmp_path / "copy", "--out", tmp_path / "a")[0] == 0
    assert contents(tmp_path / "a") == contents(run / "model")
    (trainer / "__1_0.distcp").unlink()
    status, said = paceline("export", tmp_path / "copy", "--out", tmp_path / "b")
    assert (status, "__1_0.distcp is missing" in said) == (2, True), said


def test_an_export_into_a_file_is_refused(run, paceline):
    status, said = paceline("export", run, "--out", run / "job.yaml/deeper/out")
    assert (status, f"cannot make a folder in {run}/job.yaml" in said) == (2, True), said


def test_an_export_whose_terminal_closes_leaves_nothing(run, paceline, tmp_path, monkeypatch):
    hang_up = Mock(side_effect=lambda _: signal.raise_signal(signal.SIGHUP))
    monkeypatch.setattr("paceline.services.run.export.from_checkpoint.flush_folder", hang_up)
    assert paceline("export", run, "--out", tmp_path / "out")[0] == 130
    assert hang_up.called
    assert not list(tmp_path.iterdir())


@pytest.mark.full
@pytest.mark.usefixtures("warm_cluster")
@pytest.mark.parametrize(
    ("variant", "algorithm", "settings"),
    [
        ("qwen3-tied", "dpo", {"lora": {"rank": 4}, "precision": "bfloat16"}),
        ("qwen3_moe", "sft", {"trainer": {"parallel": {"expert": 2}}}),
        ("qwen3_vl", "sft", {"vision": {"train_tower": False}, "precision": "bfloat16"}),
        ("llama-tied", "reward_model", {"lora": {"rank": 4}, "trainer": {"parallel": {"pipeline": 2}}}),
    ],
)
def test_the_last_checkpoint_exports_as_the_job_did(tiny, paceline, tmp_path, variant, algorithm, settings):
    run_job(offline_job(tmp_path, tiny(variant), algorithm, steps=2, eval={"prompts": 4}, **settings))
    for kind, flags in {"model": [], "adapter": ["--adapter"]}.items():
        if (own := tmp_path / "run" / kind).exists():
            status, said = paceline("export", own.parent, "--step", "best", "--out", tmp_path / kind, *flags)
            assert status == 0, said
            assert contents(tmp_path / kind) == contents(own)


@pytest.mark.parametrize(
    ("keep", "best", "kept", "chosen"),
    [
        (1, "reward_mean", [2, 5, 6], 5),
        (2, "loss", [1, 4, 5, 6], 4),
        (1, None, [6], None),
        ("all", None, [1, 2, 3, 4, 5, 6], 5),
    ],
)
def test_the_best_of_each_way_to_evaluate_is_kept_here_and_at_the_url(tmp_path, keep, best, kept, chosen):
    folder = RunFolder(tmp_path / "run")
    remote = RemoteStore(f"file://{tmp_path}/store", folder)
    folder.create()
    fields = dict.fromkeys(("model_fingerprint", "data_fingerprint", "answers_fingerprint"), "")
    fields |= {"prompts_taken": 0, "seed": 0, "model": {"name": "m"}, "file_sizes": {}, "file_digests": {}}
    for step, figure in enumerate([0.2, 0.9, 0.9, 0.1, 0.5, 0.3], 1):
        rows = "first rows" if step <= 3 else "other rows"
        record = EvalRecord(step=step, prompts=1, reward_mean=figure, loss=figure, fingerprint=rows)
        append_records(folder.evals, [record])
        manifest = CheckpointManifest(step=step, job={"checkpoint": {"best": best}}, **fields)
        with saving(folder.checkpoints, manifest, keep) as staging:
            (staging / "weights").write_text("weights")
        remote.upload(chosen_checkpoint(folder, step), keep)
    assert saved_steps(folder) == kept
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("store/step-*")) == kept
    if chosen:
        assert chosen_checkpoint(folder, "best") == chosen_checkpoint(folder, chosen)
        marked = [each.step for each in get_checkpoints(folder).checkpoints if each.is_best]
        assert marked == ([chosen] if best else [])
        shutil.rmtree(chosen_checkpoint(folder, chosen))  # A folder that came from its URL lacks it.
        assert not any(each.is_best for each in get_checkpoints(folder).checkpoints)
    else:
        with pytest.raises(BadInput, match=r"step 5 has the best held-out reward_mean, but .* among 6"):
            chosen_checkpoint(folder, "best")
