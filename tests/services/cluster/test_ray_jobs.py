import os
import subprocess
import sys

from paceline.protocol.errors import ERROR_FILE
from paceline.services.cluster.ray_jobs import RayJob


def test_a_failure_is_told_from_the_command_s_own_file_and_never_from_what_it_printed(tmp_path):
    log, ended = tmp_path / "controller.log", RayJob(True, False, 2, "")
    log.write_text("error: the user's code printed this\nand this\n")
    assert "exited with status 2: and this" in ended.describe_failure(log)
    command = [sys.executable, "-m", "paceline", "check", tmp_path / "missing.yaml"]
    subprocess.run(command, env=os.environ | {ERROR_FILE: str(tmp_path / ".error.txt")}, check=False)
    assert ended.describe_failure(log).startswith("cannot read the job file")
