"""Two hosts are two network namespaces, joined by one cable. Their names map to 127.0.1.1, as on Debian."""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from paceline.protocol.config.job_file import dump_job
from paceline.services.cluster.connection import make_private_home
from paceline.services.cluster.ray_head import START_LIMITS
from tests.services.jobs import records, tiny_job

ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
# With a PID namespace, the host's end is the end of all that runs on it.
_UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


class Host:
    def __init__(self, process, environment):
        self.pid = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        self._environment = environment

    def run(self, line):
        command = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid", "sh", "-ec", line]
        with tempfile.TemporaryFile("w+") as output:  # Daemons would hold a pipe open.
            done = subprocess.run(command, env=self._environment, stdout=output, stderr=output, timeout=900)
            output.seek(0)
            assert done.returncode == 0, output.read()


@contextmanager
def host(name, home, environment):
    (hosts := home / f"{name}-hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
    setup = f"hostname {name}; mount --bind {hosts} /etc/hosts; ip link set lo up; echo; exec sleep infinity"
    with subprocess.Popen([*_UNSHARE, "sh", "-ec", setup], stdout=subprocess.PIPE) as process:
        try:
            if not process.stdout.readline():
                pytest.skip("needs the right to make namespaces")
            yield Host(process, environment)
        finally:
            process.kill()


@pytest.fixture
def hosts():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs util-linux and iproute2")
    with ExitStack() as stack:
        # Not under pytest's folder: Ray's sockets need a short path.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        make_private_home(home)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_", "VLLM_"))}
        environment = (
            inherited
            | START_LIMITS
            | {
                "HOME": str(home),
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": secrets.token_hex(32),
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
                "RAY_enable_worker_prestart": "0",
                "CUDA_VISIBLE_DEVICES": "",
            }
        )
        found = {
            name: stack.enter_context(host(name, home, environment | {"RAY_TMPDIR": str(home / name)}))
            for name in ADDRESSES
        }
        alpha, beta = (str(each.pid) for each in found.values())
        cable = [
            "ip",
            "link",
            "add",
            "alpha0",
            "netns",
            alpha,
            "type",
            "veth",
            "peer",
            "beta0",
            "netns",
            beta,
        ]
        subprocess.run(cable, check=True)
        for name, address in ADDRESSES.items():
            found[name].run(f"ip address add {address}/24 dev {name}0; ip link set {name}0 up")
        yield found.values()


@pytest.mark.full
def test_weights_travel_between_two_hosts_and_actors_get_the_job_s_key(hosts, tmp_path, tiny):
    alpha, beta = hosts
    python, head = shlex.quote(sys.executable), f"{ADDRESSES['alpha']}:6379"
    start = f"{python} -m paceline.services.cluster.ray_head start --num-gpus=0 --object-store-memory={2**27}"
    on_alpha = "--head --include-dashboard=false --resources='{\"near\": 1}'"
    on_beta = f"--address={head} --resources='{{\"far\": 1}}'"
    for each, address, options in zip((alpha, beta), ADDRESSES.values(), (on_alpha, on_beta), strict=True):
        each.run(f"{start} --num-cpus=1 --node-ip-address={address} {options}")
    (tmp_path / "keyed.py").write_text(
        "def keyed(completion, key):\n    return len(key) + len(set(completion))\n"
    )
    reward = {"name": "keyed.py:keyed", "options": {"key": "${env:GRADER}"}}
    job = tiny_job(tmp_path, tiny(), steps=2, reward=[reward], pools={"trainer": "near", "rollout": "far"})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    alpha.run(f"GRADER={'k' * 100} RAY_ADDRESS={head} {python} -m paceline run {tmp_path}/job.yaml")
    steps = records(tmp_path / "run", "metrics")
    assert [step["reward_mean"] > 100 and step["logprob_gap"] < 1e-3 for step in steps] == [True, True]
