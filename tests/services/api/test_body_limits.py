"""A small job that stands for a huge one reaches no control plane, whichever way it is sent."""

import json

import psutil
import pytest

from tests.services.api.servers import UNCHECKED_JOB
from tests.services.cli.test_input_limits import JOB, aliased

ALIASED = f"{JOB}show_columns: {aliased(200_000)}"
LONG_KEY = {"name": "mine.py:grade", "options": {"k" * 100_000: ["a"] * 19_000}}


@pytest.mark.parametrize("route", ["/v1/jobs", "/v1/jobs/validate"])
@pytest.mark.parametrize(
    ("body", "kind", "code", "message"),
    [
        (ALIASED, "application/yaml", 415, "send the body as JSON"),
        (ALIASED, "application/json", 422, "not valid JSON"),
        (
            json.dumps(UNCHECKED_JOB | {"reward": LONG_KEY}),
            "application/json",
            422,
            "a key is past the limit",
        ),
    ],
    ids=["aliases", "aliases as JSON", "a long key above many values"],
)
def test_a_body_cannot_multiply_its_text(server, route, body, kind, code, message):
    process = psutil.Process(server.process.pid)
    before = process.memory_info().rss
    reply = server.client.post(route, content=body, headers={"Content-Type": kind})
    assert (reply.status_code, message in reply.json()["detail"]) == (code, True)
    assert process.memory_info().rss - before < 2**26


def test_submit_refuses_aliases_before_it_sends_them(server, tmp_path):
    (job := tmp_path / "job.yaml").write_text(ALIASED)
    jobs = server.ids()
    assert "longer than a job file may be" in " ".join(server.cli("submit", job, status=2).split())
    assert server.ids() == jobs
