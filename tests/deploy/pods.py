"""The manifests' pods as processes on loopback.

Addresses, ports, sizes and paths differ. As they share a busy machine, they also get longer to start, and the
head has no server for Ray Client.
"""

import os
import random
import re
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

import httpx
import psutil

from paceline.services.cluster.connection import make_private_home, private_environment
from paceline.services.cluster.ray_head import START_LIMITS
from tests.deploy.sources import ROOT, container_of, image_variables, ray_groups, spec_of
from tests.services.api.servers import QUIET, Server, wait_until

SECRET = {"auth_token": "the-token-of-this-ray-cluster", "paceline_token": "the-token-of-this-server"}
SMALL_STORE = 100 * 2**20


def free_ports(count):
    """Below those that the system hands out, one of which might be taken again before it is bound."""

    def is_free(port):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True

    return list(islice(filter(is_free, random.sample(range(20_000, 32_000), 1000)), count))


def bearing(port, token):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False)


def is_healthy(port, path):
    """It asks without a token, as a kubelet does."""
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).status_code == 200
    return False


def family_of(leader):
    """This includes the daemons that a `ray start` without --block leaves in the leader's session."""
    family = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader.pid:
                family |= {process, *process.children(recursive=True)}
    return family


def end(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class ControlPlane(Server):
    def __init__(self, port):
        self.client = bearing(port, SECRET["paceline_token"])


class Pods:
    def __init__(self, home):
        self.home, self.shared, self._leaders = home, home / "shared", {}
        self.gcs_port, self.dashboard_port, self.api_port, *agents = free_ports(6)
        self._agent_ports = dict(zip(ray_groups(), agents, strict=True))
        self.address = f"127.0.0.1:{self.gcs_port}"
        self.dashboard = bearing(self.dashboard_port, SECRET["auth_token"])
        self.server = ControlPlane(self.api_port)
        make_private_home(home)
        (home / "bin").mkdir()
        launcher = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("loopback_ray.py"))])
        (home / "bin" / "ray").write_text(f'#!/bin/sh\nexec {launcher} "$@"\n')
        (home / "bin" / "ray").chmod(0o755)
        path = os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        self._environment = (
            {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
            | {name: self.here(value) for name, value in image_variables().items()}
            | private_environment()
            | START_LIMITS
            | QUIET
            | {"HOME": str(home), "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
        )
        # What KubeRay makes of `authOptions`.
        mode = spec_of("RayCluster")["authOptions"]["mode"]
        self._auth = {"RAY_AUTH_MODE": mode, "RAY_AUTH_TOKEN": SECRET["auth_token"]}

    def here(self, text):
        swaps = {
            "/shared": str(self.shared),
            "/opt/paceline": str(ROOT),
            "paceline-head-svc:6379": self.address,
            "0.0.0.0": "127.0.0.1",
            "8265": str(self.dashboard_port),
            "8700": str(self.api_port),
        }
        return re.sub("|".join(map(re.escape, swaps)), lambda found: swaps[found[0]], text)

    def start(self):
        """Nodes start in turn: one gives up if its start takes 30 seconds, as it may on a busy machine."""
        for name in sorted(ray_groups(), key=lambda name: name != "head"):
            self._start_node(name)
            self._await(lambda: is_healthy(self.dashboard_port, "/api/gcs_healthz"))
            # The probe that KubeRay adds.
            self._await(lambda name=name: is_healthy(self._agent_ports[name], "/api/healthz"))
        container = self._start_control_plane()
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            self._await(lambda probe=probe: is_healthy(self.api_port, container[probe]["httpGet"]["path"]))

    def submit(self, name, line, folder):
        """Runs a `ray job submit` line as a user, or a RayJob's submitter, would."""
        return self._spawn(name, ["bash", "-c", line], self._auth, folder)

    def run_hook(self, name):
        """A kubelet does this before it stops that pod."""
        command = container_of(name)["lifecycle"]["preStop"]["exec"]["command"]
        return self._spawn("hook", command, self._auth | {"RAY_ADDRESS": self.address})

    def while_alive(self, name, condition):
        """Waits for the condition, and fails with the output of `name` if that ends first."""
        wait_until(lambda: self._leaders[name].poll() is not None or condition())
        result = condition()
        assert result, self.log(name)
        return result

    def log(self, name):
        return (self.home / f"{name}.log").read_text()

    def processes(self, *names):
        return {process for name in names or self._leaders for process in family_of(self._leaders[name])}

    def stop(self):
        end(self.processes())
        for leader in self._leaders.values():
            leader.wait()

    def _start_node(self, name):
        """It runs the line that KubeRay writes: each parameter goes to the shell as it is."""
        if name == "head":
            flags = "--head --block"
            own = {
                "port": self.gcs_port,
                "dashboard-host": "127.0.0.1",
                "dashboard-port": self.dashboard_port,
            }
        else:
            flags, own = "--block", {"address": self.address, "num-cpus": 1, "num-gpus": 0}
        parameters = ray_groups()[name]["rayStartParams"] | own | self._apart(name)
        line = f"ray start {flags} {_options(parameters | {'object-store-memory': SMALL_STORE})}"
        self._spawn(name, ["bash", "-c", line], self._auth | {"RAY_ADDRESS": self.address})

    def _start_control_plane(self):
        container = container_of("control-plane")
        variables = {
            each["name"]: self.here(each.get("value") or SECRET[each["valueFrom"]["secretKeyRef"]["key"]])
            for each in container["env"]
        }
        [script] = map(self.here, container["args"])
        own = _options(self._apart("control-plane") | {"object-store-memory": SMALL_STORE})
        script, count = re.subn(r"--object-store-memory=\d+", own, script)
        assert count == 1
        self._spawn("control-plane", [*container["command"], script], variables)
        return container

    def _apart(self, name):
        """Returns the settings that keep this node apart, as a pod would be."""
        return {
            "temp-dir": self.home / name[:4],
            "dashboard-agent-listen-port": self._agent_ports.get(name, 0),
            "min-worker-port": 0,
            "max-worker-port": 0,
        }

    def _spawn(self, name, command, variables, folder=None):
        with (self.home / f"{name}.log").open("w") as log:
            self._leaders[name] = subprocess.Popen(
                command,
                env=self._environment | variables,
                cwd=folder or self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self._leaders[name]

    def _await(self, condition):
        def holds():
            for name, leader in self._leaders.items():
                assert leader.poll() is None, self.log(name)
            return condition()

        wait_until(holds)


def _options(parameters):
    return " ".join(f"--{name}={value}" for name, value in parameters.items())
