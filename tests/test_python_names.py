"""`import paceline`, from a program's own folder."""

import os
import subprocess
import sys

from tests.manual import ROOT


def run(code, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_client_loads_no_torch(tmp_path):
    code = "import sys; from paceline import BadInput, Client, load_job; print('torch' in sys.modules)"
    assert run(code, tmp_path).stdout == "False\n"


def test_a_programs_own_modules_hide_none_of_ours(tmp_path):
    for name in ("services", "workers", "protocol"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    assert run("from paceline import Client; print(Client.__name__)", tmp_path).stdout == "Client\n"
