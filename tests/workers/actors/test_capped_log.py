import subprocess
import sys

from paceline.workers.actors.capped_log import MAX_LOG_BYTES

FLOOD = """
import os, pathlib, resource, subprocess, sys
from paceline.workers.actors.capped_log import cap_output

resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
copier = cap_output(pathlib.Path(sys.argv[1]))
print("first words", flush=True)
subprocess.run(["head", "-c", "500000000", "/dev/zero"], check=True)
os.close(1), os.close(2)
os._exit(copier.wait())
"""


def test_a_childs_endless_line_takes_little_memory_and_a_second_actor_adds_nothing(tmp_path, pytestconfig):
    log, sizes = tmp_path / "environment-0.log", set()
    for _ in range(2):
        subprocess.run([sys.executable, "-c", FLOOD, log], cwd=pytestconfig.rootpath, check=True)
        sizes.add(log.stat().st_size)
    (size,) = sizes
    assert MAX_LOG_BYTES < size < MAX_LOG_BYTES + 100
    assert log.read_bytes().startswith(b"first words\n\0")
