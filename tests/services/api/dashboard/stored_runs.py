"""The real routes and page over run folders that a test writes. There is no cluster, so no job starts."""

import json
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn

from paceline.protocol.rest import JobRequest
from paceline.services.api.app import make_app
from paceline.services.api.plane import ControlPlane
from paceline.services.api.scheduler import Scheduler
from paceline.services.api.store import Store
from paceline.services.run.folder import RunFolder
from tests.services.api.servers import PATIENCE, UNCHECKED_JOB


class StoredRuns:
    def __init__(self, store, url):
        self.store, self.url = store, url
        self.client = httpx.Client(base_url=f"{url}/v1", timeout=PATIENCE, trust_env=False)

    def add(self, settings=None, **records):
        """Each keyword names one of the folder's files of records."""
        entry, _ = self.store.submit(JobRequest.model_validate(UNCHECKED_JOB | (settings or {})), None)
        folder = RunFolder(Path(entry.folder))
        for name, lines in records.items():
            write_lines(getattr(folder, name), lines)
        return folder

    def change(self, folder, **changes):
        return self.store.catalog.change(folder.path.name, lambda _: changes)

    def address(self, folder, tab="charts"):
        return f"{self.url}/#/jobs/{folder.path.name}/{tab}"


@contextmanager
def serving_folders(path, token=None):
    store = Store(path)
    plane = ControlPlane(store, Scheduler(store, None, 0), checker=None, exporter=None, max_upload_bytes=0)
    app = make_app(plane, token)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        runs = StoredRuns(store, f"http://127.0.0.1:{listener.getsockname()[1]}")
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield runs
        finally:
            runs.client.close()
            server.should_exit = True
            thread.join()


def write_lines(path, records, mode="w"):
    with path.open(mode) as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records)


def sample(step, index, completion, reward, **changes):
    place = {"step": step, "epoch": 0, "row": 0, "index": index, "policy_version": 0}
    texts = {"prompt": "6 x 7?", "completion": completion, "answer": "42"}
    scores = {"reward": reward, "rewards": {"exact": reward}, "advantage": 0.0}
    return place | texts | scores | {"tokens": len(completion), "truncated": False} | changes


def warning(kind, message, step=0):
    return {"step": step, "level": "warning", "kind": kind, "message": message}
