"""A job joins a Ray cluster, or starts a private one that stays on loopback and contacts nobody."""

import ipaddress
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from paceline.protocol.errors import BadInput, JobFailed
from paceline.services.cluster.daemons import ending_all_below, private_daemons
from paceline.workers.actors.inbox_actor import NAMESPACE

USER_HOME = "PACELINE_USER_HOME"  # Set while Ray has a private home; actors get this one back.
OBJECT_STORE_BYTES = 2**30  # Only batches of token ids pass through it.
START_ATTEMPTS = 3  # Ray gives its agents 15 seconds, and has no setting for that.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Despite its name, this binds Ray to 127.0.0.1.
_LONGEST_RAY_TMPDIR = 39  # A socket's path may have 107 bytes, and Ray adds up to 68.


@contextmanager
def ray_cluster(**embedded_options: Any) -> Iterator[bool]:
    """Use this process's connection, else `RAY_ADDRESS` (`ray job submit` sets it), else a new cluster.

    Yield whether others may share the cluster, which is so unless it is new.
    """
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # Under `uv run`, Ray would rebuild the environment.
    import ray

    if ray.is_initialized():
        yield True
        return
    options = {"namespace": NAMESPACE, "log_to_driver": False, "logging_level": logging.ERROR}
    address = os.environ.get("RAY_ADDRESS") or "local"
    with _embedded(options | embedded_options) if address == "local" else _joined(address, options):
        yield address != "local"


def failed_start(log: Path) -> JobFailed:
    return JobFailed(
        f"Ray did not start in {START_ATTEMPTS} attempts. "
        f"A very busy machine can miss its limit of 15 seconds; see {log}"
    )


def is_loopback(host: str) -> bool:
    """Names are not looked up: whoever owns one can point it at loopback."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def private_environment() -> dict[str, str]:
    """These variables keep Ray's daemons on this machine. They also need a home from `make_private_home`."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return _ON_LOOPBACK | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        # Our actors each have their own environment, so none could use a worker that was started ahead.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONUSERBASE": site.getuserbase(),
        USER_HOME: str(Path.home()),
    }


def make_private_home(home: Path) -> None:
    """Without this file, Ray asks cloud metadata addresses where it runs, even with usage statistics off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")


def temporary_root(most_bytes: int) -> str:
    """Ray's folder goes here. A `TMPDIR` that is too long for the sockets in it would stop Ray's start."""
    usual = tempfile.gettempdir()
    return os.environ.get("RAY_TMPDIR") or (usual if len(os.fsencode(usual)) <= most_bytes else "/tmp")


@contextmanager
def _joined(address: str, options: dict[str, Any]) -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    refusal = f"cannot join the Ray cluster at RAY_ADDRESS={address}"
    if "://" in address:  # Ray Client can neither stream replies nor read the cluster's tables.
        kind = "dashboard" if address.startswith("http") else "port for Ray Client"
        raise BadInput(f"{refusal}: that is its {kind}; on one of its nodes, set HOST:6379 or auto")
    host, _, port = address.rpartition(":")
    if is_loopback(host):  # This process would otherwise listen, and look for its node, on another address.
        os.environ.update(_ON_LOOPBACK)
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        if port.isdigit():  # Ray itself would retry a dead address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=30).close()
        ray.init(address, **options)
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise JobFailed(f"{refusal}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded(options: dict[str, Any]) -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    # Ray reads its token once per process, so a second cluster must find the same one.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    ray_constants.ENABLE_RAY_CLUSTER = False  # It was read from the environment at import.
    with tempfile.TemporaryDirectory(prefix="paceline-") as home, _environment(private_environment()):
        make_private_home(Path(home))
        with _environment({"HOME": home, "RAY_TMPDIR": temporary_root(_LONGEST_RAY_TMPDIR)}):
            daemons = _start_locally(options)
        try:
            yield
        finally:
            with ending_all_below(daemons):
                ray.shutdown()


def _start_locally(options: dict[str, Any]) -> set[psutil.Process]:
    """Start Ray, and return its daemons."""
    import ray

    defaults = {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
    earlier = set(psutil.Process().children())
    for _ in range(START_ATTEMPTS):
        try:
            with private_daemons():
                ray.init("local", **(defaults | options))
            return set(psutil.Process().children()) - earlier
        except BaseException as error:
            with ending_all_below(set(psutil.Process().children()) - earlier):
                ray.shutdown()
            # Ray raises a plain `Exception` for a daemon that does not come up.
            if isinstance(error, ValueError | TypeError) or not isinstance(error, Exception):
                raise
            failure = error
    # By now `session_latest` may be another job's.
    if sessions := list(Path(os.environ["RAY_TMPDIR"], "ray").glob(f"session_*_{os.getpid()}")):
        raise failed_start(max(sessions) / "logs") from failure
    raise JobFailed(f"Ray did not start: {failure}") from failure


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
