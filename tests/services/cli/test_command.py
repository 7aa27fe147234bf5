"""`paceline run` and `demo` as processes, each with its own embedded Ray."""

import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.records import EVICTED, JobStatus
from paceline.services.data.readers.tasks import builtin_rows
from paceline.services.plan.plan import make_plan
from paceline.services.run.checkpoints import saved_steps
from paceline.services.run.folder import RunFolder
from paceline.services.run.remote_store import RemoteStore
from paceline.services.run.resume import find_resume
from tests.services.api import servers
from tests.services.jobs import SAMPLERS, records, tiny_job
from tests.warm_python import hook_variables

PACELINE = [sys.executable, "-m", "paceline"]


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_raylet(process):
    with suppress(psutil.NoSuchProcess):
        return process.name() == "raylet"


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    return servers.survivors(alive)


def sockets_of(processes):
    """Ray's idle workers come and go."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from ((process.name(), socket) for socket in process.net_connections("inet"))


@pytest.mark.parametrize("engine", SAMPLERS)
def test_a_running_job_stays_on_loopback_and_ctrl_c_saves_and_leaves_no_process(tmp_path, tiny, engine):
    job = tiny_job(tmp_path, tiny(), steps=100_000, rollout={"engine": engine}, checkpoint={"every": 10**6})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        [*PACELINE, "run", "job.yaml"], cwd=tmp_path, start_new_session=True, **output
    ) as run:
        try:
            assert any(line.split()[:2] == ["step", "2"] for line in run.stdout)
            family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
            sockets = list(sockets_of(family))
        finally:
            os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        rest = run.stdout.read()
    assert len(sockets) > 10
    assert not [
        (name, s) for name, s in sockets if not all(is_loopback(end.ip) for end in (s.laddr, s.raddr) if end)
    ]
    assert run.returncode == 1
    last = records(tmp_path / "run", "metrics")[-1]["step"]
    assert re.search(f"cancelled by Ctrl-C; .* resumes after step {last}\n", rest)
    assert "Traceback" not in rest
    assert not survivors(family)


def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path, tiny):
    (tmp_path / "job.yaml").write_text(dump_job(tiny_job(tmp_path, tiny())))
    with subprocess.Popen([*PACELINE, "run", "job.yaml"], cwd=tmp_path, start_new_session=True) as run:
        family = []
        while len(family) < 2:  # until the raylet starts its agents
            assert run.poll() is None
            time.sleep(0.05)
            raylets = [child for child in psutil.Process(run.pid).children() if is_raylet(child)]
            family = [process for raylet in raylets for process in (raylet, *raylet.children())]
        os.killpg(run.pid, signal.SIGINT)
    assert run.returncode == 1
    assert not survivors(family)


def held_out_accuracy(name):
    """It uses transformers alone, and is stricter than the reward: the completion must begin with the age."""
    rows, tokenizer = (
        builtin_rows("builtin:ages/test"),
        AutoTokenizer.from_pretrained(name, padding_side="left"),
    )
    inputs = tokenizer([row.prompt for row in rows], return_tensors="pt", padding=True)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=4, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    digits = ("".join(filter(str.isdigit, text)) if text.strip()[:1].isdigit() else "" for text in texts)
    return sum(found == row.answer for found, row in zip(digits, rows, strict=True)) / len(rows)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_quickstart_learns(tmp_path):
    done = subprocess.run([*PACELINE, "demo"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    run = tmp_path / "runs/ages"
    before, after = held_out_accuracy(load_job(run / "job.yaml").model), held_out_accuracy(run / "model")
    print(f"held-out accuracy: {before:.1%} before, {after:.1%} after")
    assert before + 0.2 < 0.8 < after
    assert len(records(run, "metrics")) == load_job(run / "job.yaml").steps


def test_sigterm_saves_the_last_step_and_a_lost_folder_comes_back_from_s3(
    tmp_path, tiny, bucket, warm_executable
):
    job = tiny_job(tmp_path, tiny(), steps=100_000, checkpoint={"every": 10**6, "url": bucket})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    options = {"cwd": tmp_path, "env": os.environ | hook_variables(warm_executable), "text": True}
    with subprocess.Popen([*PACELINE, "run", "job.yaml"], stdout=subprocess.PIPE, **options) as run:
        try:
            assert any(line.split()[:2] == ["step", "3"] for line in run.stdout)
            family = psutil.Process(run.pid).children(recursive=True)
        finally:
            run.terminate()
        assert re.search(r"cancelled by SIGTERM; .* resumes after step", run.stdout.read())
    assert (run.returncode, survivors(family)) == (1, [])
    metrics, folder = records(tmp_path / "run", "metrics"), RunFolder.of(job)
    assert saved_steps(folder) == [metrics[-1]["step"]]
    assert JobStatus.model_validate_json(folder.status.read_text()).error == EVICTED
    shutil.rmtree(folder.path)
    with folder.claim() as info:
        RemoteStore(bucket, folder).fetch(info.id)
        assert find_resume(folder, make_plan(job)).position.step == metrics[-1]["step"]
    assert records(folder.path, "metrics") == metrics
