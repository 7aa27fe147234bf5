"""Real `paceline serve` processes, as a client meets them: over HTTP on loopback."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from paceline.protocol.records import FINAL_STATES

TOKEN = "a-secret-for-these-tests"
PATIENCE = 400
PACELINE = [sys.executable, "-m", "paceline"]
UNCHECKED_JOB = {"model": "./no-model", "data": {"train": "rows.jsonl"}, "reward": "exact"}
QUIET = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
REWARDS = {
    "slow.py": (
        "import os, time\n"
        "def length(completion):\n"
        "    time.sleep(0 if os.path.exists(__file__ + '.hurry') else 0.5)\n"
        "    return len(set(completion))\n"
    ),
    "crashing.py": "import os\nos.kill(os.getpid(), 9)\n",
    "stalling.py": "import time\nopen(__file__ + '.began', 'w').close()\ntime.sleep(3600)\n",
}


class Server:
    def __init__(self, home, token="", options=(), variables=None):
        self.home, self.state, self.log = home, home / "state", home / "server.log"
        self.token, self.options, self.port = token, options, 0
        self.environment = (
            os.environ
            | QUIET
            | {"PACELINE_TOKEN": token, "XDG_STATE_HOME": str(home / "user")}
            | (variables or {})
        )

    def start(self):
        """It takes the port that it had before, if any."""
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*PACELINE, "serve", "--port", str(self.port), "--state", "state", *self.options],
                cwd=self.home,
                env=self.environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        wait_until(lambda: "serves at" in self.log.read_text() or self.process.poll() is not None)
        found = re.search(r"serves at (http://127\.0\.0\.1:(\d+))", self.log.read_text())
        assert found, self.log.read_text()
        self.url, self.port = found.groups()
        link = re.search(r"http://\S+#token=(\S+)", self.log.read_text())
        self.link, token = link.group(0, 1) if link else (None, self.token)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    @property
    def joining(self):
        """Returns the variables with which, as the server prints, other commands join its own cluster."""
        line = re.search(r"join its Ray cluster with (.*)", self.log.read_text())[1]
        return dict(pair.split("=", 1) for pair in shlex.split(line))

    def on_cluster(self, arguments, **options):
        environment = {k: v for k, v in (os.environ | QUIET).items() if k != "RAY_AUTH_TOKEN"} | self.joining
        return subprocess.Popen(arguments, env=environment, cwd=self.home, text=True, **options)

    def cli(self, *arguments, status=0, cwd=None):
        environment = self.environment | {"PACELINE_SERVER": self.url, "COLUMNS": "200"}
        done = subprocess.run(
            [*PACELINE, *map(str, arguments)], env=environment, cwd=cwd, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    def get(self, path, **query):
        reply = self.client.get(f"/v1/jobs/{path}", params=query)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def submit(self, job):
        reply = self.client.post("/v1/jobs", json=job)
        assert reply.status_code == 201, reply.text
        assert reply.headers["location"] == f"/v1/jobs/{reply.json()['id']}"
        return reply.json()["id"]

    def command(self, job_id, name, **query):
        reply = self.client.post(f"/v1/jobs/{job_id}/{name}", params=query)
        assert reply.status_code == 202, reply.text
        return reply.json()

    def reach(self, job_id, state, step=0):
        """Waits for the state at that step or a later one. Any other end fails the test at once."""

        def is_there(job):
            return job["state"] == state and job["step"] >= step

        job = wait_until(lambda: (is_there(now := self.get(job_id)) or now["state"] in FINAL_STATES) and now)
        assert is_there(job), job
        return job

    def kinds_of_events(self, job_id):
        return [event["kind"] for event in self.get(f"{job_id}/events")["events"]]

    def ids(self, **query):
        return [
            job["id"] for job in self.client.get("/v1/jobs", params=query).raise_for_status().json()["jobs"]
        ]

    def cancel_all(self):
        for job_id in self.ids(state=["queued", "starting", "running", "paused", "recovering"]):
            self.client.post(f"/v1/jobs/{job_id}/cancel?force=true")

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def serving(home, *arguments, **options):
    server = Server(home, *arguments, **options)
    server.start()
    started = server.descendants()
    try:
        yield server
    finally:
        if "join its Ray cluster" in server.log.read_text():  # A failed test's jobs would keep the cluster.
            with suppress(httpx.HTTPError):
                server.cancel_all()
        server.process.terminate()
        server.process.wait(PATIENCE)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return result


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def running(part_of_command, processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if part_of_command in " ".join(process.cmdline()):
                found.append(process)
    return found


def make_home(path):
    rows = [{"prompt": f"<b>{number}</b> + 1 =", "answer": str(number + 1)} for number in range(4)]
    (path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name, source in REWARDS.items():
        (path / name).write_text(source)
    return path


def tiny_job(tiny, **changes):
    sizes = {"prompts_per_step": 2, "algorithm": {"group_size": 2}, "rollout": {"max_new_tokens": 4}}
    return UNCHECKED_JOB | sizes | {"model": str(tiny()), "device": "cpu", "steps": 2} | changes
