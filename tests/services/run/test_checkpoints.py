import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ModelSource
from paceline.protocol.records import FORMAT_VERSION, CheckpointManifest
from paceline.services.run.checkpoints import MANIFEST, list_checkpoints, newest_usable, saving

KILLED_SAVE = """
import os, signal, sys
from pathlib import Path
from paceline.services.run.checkpoints import newest_usable, saving

root = Path(sys.argv[1])
with saving(root, newest_usable(root).manifest.model_copy(update={"step": 2}), keep=1) as folder:
    (folder / "weights").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def save(root, step, keep=9):
    manifest = CheckpointManifest(
        step=step,
        prompts_taken=4 * step,
        seed=0,
        model=ModelSource(name="m"),
        model_fingerprint="m",
        data_fingerprint="d",
        answers_fingerprint="a",
        file_sizes={},
        file_digests={},
    )
    with saving(root, manifest, keep) as folder:
        (folder / "trainer").mkdir()
        (folder / "trainer" / "weights").write_text(f"step {step}")
    return root / f"step-{step:06}"


def newest_weights(root):
    return (newest_usable(root).path / "trainer" / "weights").read_text()


def names(root):
    return sorted(path.name for path in root.iterdir())


def test_only_the_newest_are_kept(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path, step, keep=2)
    assert names(tmp_path) == ["step-000002", "step-000003"]
    assert newest_usable(tmp_path).manifest.prompts_taken == 12


def test_pruning_deletes_only_what_a_save_wrote(tmp_path):
    (save(tmp_path, 1) / "notes.txt").write_text("mine")
    (save(tmp_path, 2) / MANIFEST).write_text("{")
    save(tmp_path, 3, keep=1)
    assert names(tmp_path) == ["step-000001.kept", "step-000002.damaged", "step-000003"]
    assert [path.name for path in (tmp_path / "step-000001.kept").rglob("*") if path.is_file()] == [
        "notes.txt"
    ]


@pytest.mark.parametrize("step", [9, 999_999])
def test_steps_sort_as_numbers(tmp_path, step):
    save(tmp_path, step).rename(tmp_path / f"step-{step}")
    later = save(tmp_path, step + 1)
    assert list_checkpoints(tmp_path) == [tmp_path / f"step-{step}", later]
    assert newest_weights(tmp_path) == f"step {step + 1}"


def test_a_kill_in_the_middle_of_a_save_leaves_the_earlier_checkpoint(tmp_path):
    save(tmp_path, 1)
    killed = subprocess.run([sys.executable, "-c", KILLED_SAVE, tmp_path], cwd=Path(__file__).parents[3])
    assert killed.returncode == -signal.SIGKILL
    assert (newest_weights(tmp_path), newest_usable(tmp_path).damaged) == ("step 1", {})
    save(tmp_path, 3, keep=1)
    assert names(tmp_path) == ["step-000003"]


@pytest.mark.parametrize("failing", ["pathlib.Path.write_text", "os.fsync"])
def test_a_full_disk_with_keep_1_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, failing):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, 1, keep=1)
    monkeypatch.setattr(failing, full)
    with pytest.raises(OSError, match="No space left"):
        save(tmp_path, 2, keep=1)
    assert (names(tmp_path), newest_weights(tmp_path)) == (["step-000001"], "step 1")


def test_a_half_deleted_checkpoint_is_not_listed(tmp_path, monkeypatch):
    def interrupted(path, ignore_errors=False):
        if not ignore_errors:
            raise KeyboardInterrupt

    save(tmp_path, 1)
    monkeypatch.setattr(shutil, "rmtree", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, 2, keep=1)
    assert list_checkpoints(tmp_path) == [tmp_path / "step-000002"]


@pytest.mark.parametrize("name", [MANIFEST, "trainer/weights"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["gone", "cut"])
def test_a_damaged_checkpoint_is_passed_over_but_never_for_a_fresh_start(tmp_path, name, damage):
    first, second = save(tmp_path, 1), save(tmp_path, 2)
    damage(second / name)
    assert newest_weights(tmp_path) == "step 1"
    assert name in newest_usable(tmp_path).damaged[second]
    damage(first / name)
    with pytest.raises(BadInput, match=r"no checkpoint in .* is usable"):
        newest_usable(tmp_path)


def test_a_first_save_that_never_finished_is_no_checkpoint(tmp_path):
    (tmp_path / ".step-000001.paceline-partial").mkdir()
    assert newest_usable(tmp_path) is None
    assert newest_usable(tmp_path / "absent") is None


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    save(tmp_path, 1)
    (save(tmp_path, 2) / MANIFEST).write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(BadInput, match="from a newer Paceline"):
        newest_usable(tmp_path)


def test_a_changed_byte_is_damage_too(tmp_path):
    save(tmp_path, 1)
    (save(tmp_path, 2) / "trainer/weights").write_text("step 3")
    assert newest_weights(tmp_path) == "step 1"
    assert "has changed since it was saved" in str(newest_usable(tmp_path).damaged)
