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


def test_a_programs_own_module_that_hides_ours_is_named(tmp_path):
    (tmp_path / "services.py").touch()
    assert "services.py shadows Paceline's own package" in run("from paceline import Client", tmp_path).stderr
