"""The manual's commands, pasted into a shell. Only the model and the port are the test's own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.manual import ROOT, blocks
from tests.services.api.servers import PATIENCE, QUIET


@pytest.fixture
def shell(tmp_path, tiny):
    job = yaml.safe_load(blocks(ROOT / "README.md", "yaml")[0])
    job |= {"model": str(tiny()), "steps": 2, "prompts_per_step": 2, "device": "cpu"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    for name, numbers in (("train", range(8)), ("test", range(8, 10))):
        rows = ({"prompt": f"{n} + 1?", "answer": n + 1, "data_source": "sums"} for n in numbers)
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (tmp_path / ".venv").symlink_to(sys.prefix)

    def shell(script, **variables):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | QUIET | {"PATH": path, "RAY_ADDRESS": "local"} | variables
        with (log := tmp_path / "shell.log").open("w") as output:
            done = subprocess.run(
                ["bash", "-ec", script],
                cwd=tmp_path,
                env=environment,
                stdout=output,
                stderr=output,
                timeout=PATIENCE,
            )
        assert done.returncode == 0, log.read_text()
        return log.read_text()

    return shell


@pytest.mark.full
def test_the_readmes_job_is_checked_trained_evaluated_and_reported(shell, tmp_path):
    shell(
        blocks(ROOT / "README.md", "sh")[1]
        + blocks(ROOT / "docs/memory.md", "sh")[0].replace("--gpus", "device=auto --gpus")
    )
    assert (tmp_path / "runs/job/model/model.safetensors").exists()
    assert "sums" in shell(blocks(ROOT / "docs/runs.md", "sh")[0])
    shell(blocks(ROOT / "docs/dashboard.md", "sh")[0].replace("runs/ages", "runs/job"))
    assert (tmp_path / "runs/job/report.html").exists()


@pytest.mark.full
def test_a_job_is_submitted_while_its_server_is_still_starting(shell, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = blocks(ROOT / "docs/service.md", "sh")[0].replace("serve &", f"serve --port {port} &")
    shell(f"trap 'kill $!; wait' EXIT\n{script}", PACELINE_SERVER=f"127.0.0.1:{port}")
    assert len(list(tmp_path.glob("runs/service/*/model/model.safetensors"))) == 1
