"""Weights & Biases while its server is down."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import wandb

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.records import JobStatus
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.trackers import tracking
from tests.services.faults import messages


@pytest.fixture
def outage(monkeypatch, tmp_path):
    class Down(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(503)

    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = "http://{}:{}".format(*server.server_address)
        variables = {"BASE_URL": url, "API_KEY": "0" * 40, "INIT_TIMEOUT": "2", "ERROR_REPORTING": "false"}
        for name, value in (variables | {"MODE": "online"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("HOME", str(tmp_path))
        wandb.teardown()  # It keeps the settings that it read first.
        yield
        wandb.teardown()
        server.shutdown()


@pytest.mark.usefixtures("outage")
def test_an_outage_refuses_a_first_start_but_not_a_resume(tmp_path):
    settings = {"model": "m", "data": {"train": "rows.jsonl"}, "reward": "exact", "logging": {"wandb": True}}
    job, folder = JobSpec.model_validate(settings), RunFolder(tmp_path / "run")
    logger = RunLogger(folder, JobStatus(id=folder.create().id, name="job", state="starting"), Observer())
    with pytest.raises(BadInput, match=r"logging\.wandb"), tracking(job, logger):
        pass
    folder.applied_job.touch()
    with tracking(job, logger), logger.recording():
        logger.rewind(0)
    [warning] = messages(folder.path, "logging")
    [kept] = folder.path.glob("wandb/offline-run-*")
    assert f"`wandb sync {kept}` sends them later" in warning
