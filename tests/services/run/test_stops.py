"""What `paceline run` keeps when it is stopped, its disk fills or its store fails."""

import errno
import fcntl
import json
import os
import pty
import resource
import signal
import subprocess
import termios
import time
from contextlib import contextmanager, suppress

import fsspec
import psutil
import pytest
import torch

from paceline.protocol.config.job_file import dump_job
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import JobStatus
from paceline.services.plan.plan import make_plan
from paceline.services.run.checkpoints import read_manifest, saved_steps
from paceline.services.run.disk import checkpoint_bytes, export_bytes
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import Observer, RunLogger
from paceline.workers.engine.state.storage import save_state
from tests.services.api.servers import PACELINE, running, wait_until
from tests.services.cli.test_command import survivors
from tests.services.jobs import offline_job, records, run_job, tiny_job
from tests.warm_python import hook_variables

ENDLESS = {"steps": 100_000, "checkpoint": {"every": 10**6}}
PIPED = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


@pytest.fixture
def start(tmp_path, warm_executable):
    """Starts `paceline run` as the leader of a session, as a shell would."""

    @contextmanager
    def start(job, is_warm=True, **options):
        (tmp_path / "job.yaml").write_text(dump_job(job))
        environment = os.environ | (hook_variables(warm_executable) if is_warm else {})
        command = ["env", "--default-signal=INT,HUP", *PACELINE, "run", "job.yaml"]
        options = options or PIPED
        with psutil.Popen(command, cwd=tmp_path, env=environment, start_new_session=True, **options) as run:
            try:
                yield run
            finally:
                if run.poll() is None:
                    run.kill()

    return start


def status(job):
    path = RunFolder.of(job).status
    return json.loads(path.read_text()) if path.exists() else {"step": 0}


def reach(run, job, step):
    wait_until(lambda: status(job)["step"] >= step or run.poll() is not None)
    assert run.poll() is None
    return run.children(recursive=True)


def trainer_of(job):
    log = str(RunFolder.of(job).logs / "trainer-0.log")
    [trainer] = [
        p for p in psutil.process_iter(["open_files"]) if log in [f.path for f in p.info["open_files"] or ()]
    ]
    return trainer


def test_a_closed_terminal_saves_the_last_step(start, tmp_path, tiny):
    job, (master, terminal) = tiny_job(tmp_path, tiny(), **ENDLESS), pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with start(job, **streams, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) as run:
        os.close(terminal)
        while status(job)["step"] < 3:
            os.read(master, 2**16)
        family = run.children(recursive=True)
        os.close(master)  # The kernel hangs up, and every further write fails.
        time.sleep(0.2)
        os.killpg(run.pid, signal.SIGHUP)  # A shell passes the hang-up on to the whole group.
        assert run.wait(60) == 1
    last = records(tmp_path / "run", "metrics")[-1]["step"]
    assert (saved_steps(RunFolder.of(job)), status(job)["state"]) == ([last], "cancelled")
    assert "cancelled by SIGHUP" in records(tmp_path / "run", "events")[-1]["message"]
    assert not survivors(family)


def test_time_saves_too_and_a_second_ctrl_c_leaves_a_save_that_hangs(start, tmp_path, tiny):
    checkpoint = {"every": 10**6, "minutes": 0.02, "keep": 100}
    job = offline_job(tmp_path, tiny(), "sft", steps=100_000, checkpoint=checkpoint)
    with start(job, stdout=subprocess.DEVNULL) as run:
        family = reach(run, job, 1)
        wait_until(lambda: len(saved_steps(RunFolder.of(job))) >= 3)
        trainer = trainer_of(job)
        trainer.suspend()
        try:
            os.killpg(run.pid, signal.SIGINT)
            wait_until(lambda: "stopping" in RunFolder.of(job).events.read_text())
            time.sleep(1)
            assert run.poll() is None
            os.killpg(run.pid, signal.SIGINT)
            assert run.wait(120) == 1  # `timeouts.call` is 200 seconds.
        finally:
            with suppress(psutil.NoSuchProcess):
                trainer.kill()
    assert status(job)["state"] == "cancelled"
    assert len(saved_steps(RunFolder.of(job))) < status(job)["step"]
    assert not survivors(family)


@pytest.mark.full
def test_a_failed_start_of_ray_is_tried_again_and_a_signal_to_the_group_saves(start, tmp_path, tiny):
    job = offline_job(tmp_path, tiny(), "sft", **ENDLESS)
    with start(job, stdout=subprocess.DEVNULL) as run:
        while not (first := running("gcs/gcs_server", run.children())):
            assert run.poll() is None
            time.sleep(0.01)
        first[0].kill()
        family = reach(run, job, 2)
        run.terminate()  # `timeout` signals its child, and then the group.
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait(60) == 1
    assert saved_steps(RunFolder.of(job)) == [records(tmp_path / "run", "metrics")[-1]["step"]]
    assert not survivors(family)


def test_a_sigterm_to_every_process_still_saves(start, tmp_path, tiny):
    """systemd and Slurm send it so. Warm workers would not inherit Ray's signal mask."""
    job = tiny_job(tmp_path, tiny(), reward="careful.py:letters", **ENDLESS)
    (tmp_path / "careful.py").write_text(
        "import signal\n"
        "def letters(completion):\n"
        "    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])\n"
        "    return len(set(completion))\n"
    )
    with start(job, is_warm=False, stdout=subprocess.DEVNULL) as run:
        family = reach(run, job, 3)
        for process in (run, *family):
            with suppress(psutil.NoSuchProcess):  # It may have ended with its parent.
                process.terminate()
        assert run.wait(120) == 1
    assert saved_steps(RunFolder.of(job)) == [records(tmp_path / "run", "metrics")[-1]["step"]]
    assert not survivors(family)


def test_a_failed_upload_fails_the_job_and_the_same_command_mends_it(start, tmp_path, tiny):
    store = tmp_path / "store"
    store.mkdir()
    (store / "exports").touch()  # No folder can be made in its place.
    job = offline_job(tmp_path, tiny(), "sft", steps=4, checkpoint={"every": 2, "url": store.as_uri()})
    folder = RunFolder.of(job)
    with start(job) as run:
        said = run.communicate()[0]
    assert (run.returncode, status(job)["state"]) == (1, "failed")
    assert f"the model is in {folder.model}, but the upload to {store.as_uri()} failed" in said

    plan, newest = make_plan(job), folder.checkpoints / "step-000004"
    weights = folder.model / "model.safetensors"
    assert 1 <= sum(read_manifest(newest).file_sizes.values()) / checkpoint_bytes(plan) < 1.3
    assert 1 <= weights.stat().st_size / export_bytes(plan) < 1.1

    (store / "exports").unlink()
    (folder.model / "mine.gguf").write_text("not Paceline's")
    next(newest.rglob("*.distcp")).write_text("damaged")
    with start(job) as run:
        said = run.communicate()[0]
    assert run.returncode == 0, said
    assert "fetched step-000004" in said
    assert "resuming after step 4" in said
    files, root = fsspec.url_to_fs(f"{store.as_uri()}/exports/step-000004")
    assert files.cat_file(f"{root}/model/model.safetensors") == weights.read_bytes()
    assert not files.exists(f"{root}/model/mine.gguf")


def test_a_disk_too_small_for_the_checkpoints_is_refused_at_the_start(start, tmp_path, tiny):
    job = offline_job(tmp_path, tiny(), "sft", steps=10**9, checkpoint={"every": 1, "keep": 10**9})
    with start(job) as run:
        said = run.communicate()[0]
    assert run.returncode == 2
    assert f"the disk of {tmp_path / 'run'} has" in said
    assert "up to 1,000,000,000 checkpoints of" in said


def test_a_save_that_cannot_be_written_names_the_cause_and_the_path(start, tmp_path, tiny):
    job = offline_job(tmp_path, tiny(), "sft", steps=100_000, checkpoint={"every": 2, "keep": 1})
    with start(job, stdout=subprocess.DEVNULL) as run:
        reach(run, job, 5)
        trainer_of(job).rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        assert run.wait(60) == 1
    assert f"cannot write to {tmp_path / 'run/checkpoints'}/.step-" in status(job)["error"]
    assert "File too large" in status(job)["error"]
    assert len(saved_steps(RunFolder.of(job))) == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_full_disk_says_so_under_a_checkpoint_and_under_the_records(tmp_path):
    (tmp_path / "__0_0.distcp").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"cannot write to {tmp_path}, as its disk is full"):
        save_state({"weight": torch.ones(100_000)}, tmp_path)

    folder = RunFolder(tmp_path / "run")
    logger = RunLogger(folder, JobStatus(id="1", name="job", state="running"), Observer())
    with (
        folder.claim(),
        pytest.raises(JobFailed, match=f"the disk of {folder.path} is full"),
        logger.recording(),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert json.loads(folder.status.read_text())["state"] == "failed"


def test_a_run_folder_that_ray_would_delete_is_refused(tmp_path, tiny):
    output = "runtime_resources/working_dir_files/_ray_pkg_1/run"
    with pytest.raises(BadInput, match="in Ray's copy of the working folder"):
        run_job(tiny_job(tmp_path, tiny(), output=output))
    assert not (tmp_path / output).exists()
