import subprocess
import sys

import pytest

from tests.services.api.servers import UNCHECKED_JOB

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# The stream of a live job never ends, and a full check takes seconds; tests of their own cover both.
CONFIG = """
[[operations]]
include-operation-id = "validate_job"
parameters = {{ full = false }}

[[operations]]
include-operation-id = "stream_job"
parameters = {{ id = "{ended}" }}

[[operations]]
include-operation-id-regex = "^get_|^list_logs|^list_export"
parameters = {{ id = "{known}" }}
"""


@pytest.mark.parametrize("examples", [10, pytest.param(150, marks=pytest.mark.full)])
def test_no_generated_request_gets_a_server_error_or_an_undeclared_reply(held, stocked, tmp_path, examples):
    held.command(ended := held.submit(UNCHECKED_JOB), "cancel")
    (tmp_path / "schemathesis.toml").write_text(CONFIG.format(ended=ended, known=stocked))
    phases = "examples,fuzzing" if examples == 10 else "examples,coverage,fuzzing"
    options = (
        f"--checks {CHECKS} --phases {phases} --max-examples {examples} --seed 0 --suppress-health-check all"
    )
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{held.url}/openapi.json", *options.split()]
    # The stream comes first, as a generated `resume` may bring its job back to life.
    for choice in ("--include-operation-id", "--exclude-operation-id"):
        done = subprocess.run([*command, choice, "stream_job"], cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout[-6000:])
        assert done.returncode == 0, done.stderr
        assert "generated" in done.stdout
