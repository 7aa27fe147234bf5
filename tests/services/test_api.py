"""The control plane as a client meets it: real `paceline serve` processes, over HTTP on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest

from protocol.errors import BadInput
from protocol.job_file import load_job
from protocol.records import FINAL_STATES, JobStatus
from services.api.bodies import MAX_BODY_BYTES
from services.run.folder import RunFolder

TOKEN = "a-secret-for-these-tests"
JSON = {"Content-Type": "application/json"}
PATIENCE = 600
SERVE = [sys.executable, "-m", "services.cli", "serve"]
UNCHECKED_JOB = {"model": "./no-model", "data": {"train": "rows.jsonl"}, "reward": "exact"}
REWARDS = {
    # Both the job's own process and its reward actor load this one.
    "curious.py": (
        "import os\n"
        "assert 'PACELINE_TOKEN' not in os.environ\n"
        "def length(completion):\n"
        "    return len(set(completion))\n"
    ),
    "crashing.py": "import os\nos.kill(os.getpid(), 9)\n",
    "stalling.py": "import pathlib, time\npathlib.Path('stalled').touch()\ntime.sleep(3600)\n",
}


@dataclass
class Server:
    process: subprocess.Popen
    client: httpx.Client
    home: Path

    @property
    def state(self):
        return self.home / "state"

    def submit(self, job):
        reply = self.client.post("/v1/jobs", json=job)
        assert reply.status_code == 201, reply.text
        assert reply.headers["location"] == f"/v1/jobs/{reply.json()['id']}"
        return reply.json()["id"]

    def status(self, job_id):
        return self.client.get(f"/v1/jobs/{job_id}").raise_for_status().json()

    def final_status(self, job_id):
        wait_until(lambda: self.status(job_id)["state"] in FINAL_STATES)
        return self.status(job_id)

    def ids(self):
        return [job["id"] for job in self.client.get("/v1/jobs").raise_for_status().json()["jobs"]]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def environment(token=""):
    return os.environ | {"PACELINE_TOKEN": token, "HF_HUB_OFFLINE": "1"}


def make_home(path):
    rows = [{"prompt": f"{number} + 1 =", "answer": str(number + 1)} for number in range(4)]
    (path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name, source in REWARDS.items():
        (path / name).write_text(source)
    return path


def tiny_job(tiny, **changes):
    sizes = {"prompts_per_step": 2, "algorithm": {"group_size": 2}, "rollout": {"max_new_tokens": 4}}
    return UNCHECKED_JOB | sizes | {"model": str(tiny()), "device": "cpu", "steps": 2} | changes


def leave_running_job(state, job_id):
    """What a power cut leaves of a job."""
    folder = RunFolder(state / job_id)
    folder.create(job_id)
    folder.status.write_text(JobStatus(id=job_id, name="old", state="running", step=3).model_dump_json())
    return folder


@contextmanager
def serving(home, token=""):
    log = home / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*SERVE, "--port", "0", "--state", "state"],
            cwd=home,
            env=environment(token),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        wait_until(lambda: "serves at" in log.read_text() or process.poll() is not None)
        url = re.search(r"serves at (http://127\.0\.0\.1:\d+)", log.read_text())
        assert url, log.read_text()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with httpx.Client(base_url=url[1], headers=headers, timeout=PATIENCE, trust_env=False) as client:
            yield Server(process, client, home)
    finally:
        process.terminate()
        process.wait(PATIENCE)


def refusal_to_serve(home, *options):
    done = subprocess.run(
        [*SERVE, *options], cwd=home, env=environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 2, done.stderr
    return done.stderr


class TestWithToken:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        with serving(make_home(tmp_path_factory.mktemp("guarded")), TOKEN) as server:
            yield server

    def test_a_job_runs_to_success_and_never_meets_the_token(self, server, tiny):
        job_id = server.submit(tiny_job(tiny, name="sums", reward=["exact", "curious.py:length"]))
        assert server.ids()[0] == job_id
        expected = {"id": job_id, "name": "sums", "state": "succeeded", "step": 2, "steps": 2, "error": None}
        assert server.final_status(job_id) == expected

        folder = RunFolder(server.state / job_id)
        metrics = server.client.get(f"/v1/jobs/{job_id}/metrics").json()["metrics"]
        assert [step["step"] for step in metrics] == [1, 2]
        assert metrics == [json.loads(line) for line in folder.metrics.read_text().splitlines()]
        assert (folder.model / "config.json").is_file()
        assert load_job(folder.job).data.train == [str(server.home / "rows.jsonl")]
        files = [path for path in server.home.rglob("*") if path.is_file()]
        assert not [path for path in files if TOKEN.encode() in path.read_bytes()]

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({}, "model '{home}/no-model' is not a folder"),
            ({"data": {"train": "absent.jsonl"}}, "{home}/absent.jsonl"),
            ({"reward": "crashing.py:score"}, "the job's process was ended by signal 9"),
        ],
    )
    def test_a_job_that_writes_no_status_fails_with_its_reason(self, server, changes, message):
        job_id = server.submit(UNCHECKED_JOB | changes)
        status = server.final_status(job_id)
        assert status["state"] == "failed"
        assert message.format(home=server.home) in status["error"]
        assert "\n" not in status["error"]
        assert server.client.get(f"/v1/jobs/{job_id}/metrics").json() == {"metrics": []}

    @pytest.mark.parametrize(
        "changes",
        [
            {"stepz": "3"},
            {"steps": "0"},
            {"data": "rows.jsonl"},
            {"data": {}},
            {"rollout": {"top_p": "0.9"}, "optimizer": {"lr": "fast"}},
        ],
    )
    def test_an_invalid_job_gets_the_message_of_the_command_line(self, server, tmp_path, changes):
        file = tmp_path / "job.json"
        file.write_text(json.dumps(UNCHECKED_JOB | changes))
        with pytest.raises(BadInput) as refused:
            load_job(file)
        reply = server.client.post("/v1/jobs", json=UNCHECKED_JOB | changes)
        assert reply.status_code == 422
        assert f"{file}: {reply.json()['detail']}" == str(refused.value)

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            pytest.param(json.dumps(UNCHECKED_JOB | {"output": "x"}), "output: the server", id="output"),
            pytest.param("", "not valid JSON", id="empty"),
            pytest.param(b'{"name": "\xff"}', "not valid JSON", id="not UTF-8"),
            pytest.param('{"\\ud800": 1}', "not valid JSON", id="half a character"),
            pytest.param('{"seed": ' + "9" * 5000 + "}", "not valid JSON", id="endless number"),
            pytest.param('{"seed": 1, "seed": 2}', "'seed' is given twice", id="repeated key"),
            pytest.param('{"optimizer": {"lr": NaN}}', "optimizer.lr: input should be a finite", id="NaN"),
            pytest.param("null", "keys and values", id="null"),
            pytest.param('{"data": ' + "[" * 20 + "]" * 20 + "}", "16 levels", id="deep"),
            pytest.param("[" * 200_000, "16 levels", id="bottomless"),
            pytest.param(json.dumps({"reward": [1] * 30_000}), "20,000 values", id="wide"),
        ],
    )
    def test_a_bad_body_is_refused_and_leaves_no_job(self, server, body, message):
        before = set(server.state.iterdir())
        reply = server.client.post("/v1/jobs", content=body, headers=JSON)
        assert reply.status_code == 422
        assert message in reply.json()["detail"]
        assert set(server.state.iterdir()) == before

    @pytest.mark.parametrize("is_chunked", [False, True])
    @pytest.mark.parametrize(("size", "code"), [(MAX_BODY_BYTES, 422), (MAX_BODY_BYTES + 1, 413)])
    def test_the_size_limit_holds_with_or_without_a_declared_length(self, server, is_chunked, size, code):
        body = b"{}".ljust(size)
        content = iter([body[:1000], body[1000:]]) if is_chunked else body
        assert server.client.post("/v1/jobs", content=content, headers=JSON).status_code == code

    @pytest.mark.parametrize("given", [None, "Bearer", "Bearer wrong", f"Basic {TOKEN}", b"Bearer \xe9"])
    def test_every_v1_route_needs_the_token(self, server, given):
        paths = server.client.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1")]
        assert len(routes) >= 4
        for method, path in routes:
            request = server.client.build_request(method, path, headers={"Authorization": given or ""})
            if given is None:
                del request.headers["Authorization"]
            reply = server.client.send(request)
            assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
            assert TOKEN not in reply.text

    def test_health_needs_no_token_and_a_token_allows_any_host_name(self, server):
        assert server.client.get("/healthz", headers={"Authorization": ""}).json() == {"status": "ok"}
        assert server.client.get("/v1/jobs", headers={"Host": "paceline.example"}).status_code == 200

    def test_the_schema_is_typed_and_no_page_needs_a_cdn(self, server):
        schema = server.client.get("/openapi.json").json()
        request = schema["components"]["schemas"]["JobRequest"]
        assert request["required"] == ["model", "data"]
        assert "output" not in request["properties"]
        assert "HTTPValidationError" not in schema["components"]["schemas"]
        for operation in (operation for path in schema["paths"].values() for operation in path.values()):
            for reply in operation["responses"].values():
                assert "$ref" in reply["content"]["application/json"]["schema"]
        assert [server.client.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]

    @pytest.mark.parametrize("job_id", ["abc", "%2e%2e", "..%2fbeef", "%00", "a" * 5000, "11aa"], ids=len)
    def test_no_id_reaches_outside_the_state_folder(self, server, job_id):
        outside = leave_running_job(server.home, "beef")
        leave_running_job(server.home, ".")
        with suppress(FileExistsError):
            (server.state / "11aa").symlink_to(outside.path)
        for path in (f"/v1/jobs/{job_id}", f"/v1/jobs/{job_id}/metrics"):
            assert server.client.get(path).status_code == 404

    def test_a_damaged_folder_is_named_and_hides_no_other_job(self, server):
        leave_running_job(server.state, "600d")
        folder = leave_running_job(server.state, "bad")
        folder.status.write_text("{")
        folder.metrics.write_text("{\n")
        assert {"600d", "bad"} <= set(server.ids())
        assert "status.json is damaged" in server.status("bad")["error"]
        reply = server.client.get("/v1/jobs/bad/metrics")
        assert reply.status_code == 500
        assert "metrics.jsonl, line 1, is damaged" in reply.json()["detail"]

    def test_a_second_server_needs_its_own_port_and_state(self, server):
        port = str(server.client.base_url.port)
        assert "cannot listen" in refusal_to_serve(server.home, "--port", port, "--state", "other")
        assert "another server" in refusal_to_serve(server.home, "--port", "0", "--state", "state")


class TestWithoutToken:
    @pytest.fixture(scope="class")
    @classmethod
    def stopped(cls, tmp_path_factory, tiny):
        """A server that got Ctrl-C in the middle of a job, that job's id, and the server's processes."""
        with serving(make_home(tmp_path_factory.mktemp("open"))) as server:
            job_id = server.submit(tiny_job(tiny, steps=10**6))
            wait_until(lambda: (now := server.status(job_id))["step"] or now["state"] in FINAL_STATES)
            assert server.status(job_id)["state"] == "running", server.status(job_id)
            processes = server.descendants()
            assert [process.name() for process in survivors(processes)].count("gcs_server") == 1
            os.killpg(server.process.pid, signal.SIGINT)  # A terminal signals the whole group.
            server.process.wait(PATIENCE)
        return server, job_id, processes

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, stopped):
        with serving(stopped[0].home) as restarted:
            yield restarted

    def test_ctrl_c_leaves_no_process(self, stopped):
        server, _, processes = stopped
        assert server.process.returncode == 0
        assert "Traceback" not in (server.home / "server.log").read_text()
        wait_until(lambda: not survivors(processes), seconds=60)

    def test_a_restarted_server_lists_the_earlier_jobs(self, server, stopped):
        _, job_id, _ = stopped
        assert job_id in server.ids()
        assert server.status(job_id)["state"] == "cancelled"
        assert server.client.get(f"/v1/jobs/{job_id}/metrics").json()["metrics"][0]["step"] == 1

    def test_a_job_of_an_earlier_server_runs_only_while_a_process_holds_it(self, server):
        with leave_running_job(server.state, "dead").claim():
            assert server.status("dead")["state"] == "running"
        status = server.status("dead")
        assert (status["state"], status["step"]) == ("failed", 3)
        assert "cut off" in status["error"]

    @pytest.mark.parametrize(
        "headers",
        [
            {"Origin": "https://other.example"},
            {"Origin": "null"},
            {"Origin": "http://127.0.0.1:1"},
            {"Host": "rebound.example"},
            {"Host": "rebound.example:8700", "Origin": "http://rebound.example:8700"},
            {"Host": "127.0.0.1.rebound.example"},
        ],
    )
    def test_a_foreign_page_can_neither_submit_nor_read(self, server, headers):
        before = server.ids()
        assert server.client.post("/v1/jobs", json=UNCHECKED_JOB, headers=headers).status_code == 403
        assert server.client.get("/v1/jobs", headers=headers).status_code == 403
        assert server.ids() == before

    def test_a_form_cannot_submit(self, server):
        headers = {"Content-Type": "text/plain"}
        assert (
            server.client.post("/v1/jobs", content=json.dumps(UNCHECKED_JOB), headers=headers).status_code
            == 415
        )

    @pytest.mark.parametrize("host", ["localhost", "localhost:8700", "127.0.0.1:8700", "[::1]:8700"])
    def test_the_servers_own_origin_is_served(self, server, host):
        reply = server.client.get("/v1/jobs", headers={"Host": host, "Origin": f"http://{host}"})
        assert reply.status_code == 200

    def test_sigterm_cancels_a_job_that_is_still_being_checked(self, server):
        """Last, as it ends the shared server."""
        job_id = server.submit(UNCHECKED_JOB | {"reward": "stalling.py:score"})
        wait_until((server.home / "stalled").exists)
        processes = server.descendants()
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert json.loads(RunFolder(server.state / job_id).status.read_text())["state"] == "cancelled"
        wait_until(lambda: not survivors(processes), seconds=60)


def test_an_address_beyond_loopback_needs_a_token(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # So that a broken check still opens no port.
        port = str(taken.getsockname()[1])
        assert "PACELINE_TOKEN" in refusal_to_serve(tmp_path, "--host", "0.0.0.0", "--port", port)
    assert not list(tmp_path.iterdir())


def test_the_server_imports_no_model_library():
    script = "import sys, services.api.server; print({'torch', 'transformers', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
