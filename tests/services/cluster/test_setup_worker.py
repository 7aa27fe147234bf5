"""Our script starts a worker as Ray's own does."""

import json
import subprocess
import sys

import pytest
from ray._private.runtime_env.context import RuntimeEnvContext
from ray._private.workers import setup_worker

from paceline.services.cluster.daemons import SETUP_WORKER

WORKER = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['ASKED'], os.getcwd()]))"


@pytest.mark.parametrize(
    ("context", "imports_ray"),
    [
        ({"env_vars": {"ASKED": "a 'b'"}}, False),
        ({"env_vars": {"ASKED": "${PATH}:more"}}, True),
        ({"env_vars": {"ASKED": ""}, "command_prefix": ["cd", "/", "&&"]}, True),
    ],
)
def test_only_more_than_plain_variables_is_left_to_ray(context, imports_ray):
    def start(script):
        serialized = f"--serialized-runtime-env-context={RuntimeEnvContext(**context).serialize()}"
        arguments = ["-c", WORKER, "--node-id=a b", serialized, "--language=PYTHON", "--webui="]
        command = [sys.executable, "-X", "importtime", script, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    ours, rays = start(SETUP_WORKER), start(setup_worker.__file__)
    assert json.loads(ours.stdout) == json.loads(rays.stdout)
    assert ("ray._raylet" in ours.stderr) == imports_ray
