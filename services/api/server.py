"""`paceline serve`: take the port, the state folder and a Ray cluster, and serve. Jobs go on without it."""

import os
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import FrameType

import uvicorn

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.redaction import remember_secret
from paceline.services.api.store import Store, open_store
from paceline.services.client.tokens import TOKEN_VARIABLE, given_token, new_token
from paceline.services.cluster.connection import is_loopback, ray_cluster
from paceline.services.cluster.own_cluster import OwnCluster, has_jobs

_REQUEST_GRACE_SECONDS = 5  # A client that stalls must not keep the server from stopping.
_KEEP_ALIVE_SECONDS = (
    120  # Longer than clients' and proxies', so that none sends on a connection that closes.
)


def serve_api(
    host: str,
    port: int,
    state: Path,
    *,
    max_jobs: int = 8,
    max_upload_bytes: int = 2**32,
    no_token: bool = False,
) -> None:
    """Serves until Ctrl-C, SIGTERM or SIGHUP."""
    given = given_token()
    os.environ.pop(TOKEN_VARIABLE, None)  # Ray's workers and the jobs would inherit it.
    if no_token and not is_loopback(host):
        raise BadInput(f"--no-token with --host {host} would let anyone who reaches it run code here")
    if no_token and given:
        raise BadInput(f"--no-token is given, but {TOKEN_VARIABLE} is set; drop one of the two")
    with (
        suppress(KeyboardInterrupt),
        _listen(host, port) as listener,
        open_store(state) as store,
        nullcontext(given) if given or no_token else new_token(*_local_address(listener)) as token,
        _cluster(state),
    ):
        greeting = (
            f"Paceline serves at {_url(*listener.getsockname()[:2])} and keeps its jobs in {store.path}"
        )
        if token and not given:  # Browsers send no server what follows the "#".
            greeting += f"\nIts dashboard is at {_url(*_local_address(listener))}/#token={token}"
        _serve(listener, store, token, greeting, max_jobs, max_upload_bytes)


@contextmanager
def _cluster(state: Path) -> Iterator[None]:
    if (os.environ.get("RAY_ADDRESS") or "local") != "local":
        with ray_cluster():
            yield
        return
    own = OwnCluster(state)
    with own.used():
        joining = shlex.join(f"{name}={os.environ[name]}" for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH"))
        print(f"Other commands join its Ray cluster with {joining}", flush=True)
        threading.Thread(target=_exit_with, args=(own, leaving := threading.Event()), daemon=True).start()
        try:
            yield
            is_busy = has_jobs()
        finally:
            leaving.set()
    if is_busy:
        print("Jobs go on. Serve again to steer them; their cluster ends after the last.", flush=True)
    else:
        own.await_end()


def _exit_with(cluster: OwnCluster, leaving: threading.Event) -> None:
    """Ray cannot join another cluster in this process, and would end it a minute later without a reason."""
    while not leaving.wait(1):
        if cluster.is_kept():
            continue
        death = f"the Ray cluster has died (see {cluster.log}); serve again, and its jobs go on"
        print(f"error: {death}", file=sys.stderr, flush=True)
        os._exit(1)


def _serve(
    listener: socket.socket, store: Store, token: str | None, greeting: str, max_jobs: int, max_upload: int
) -> None:
    # Ray reads its settings from the environment as it is imported, so these come after `_cluster`.
    from paceline.services.api.app import make_app
    from paceline.services.api.checking import Checker
    from paceline.services.api.exporting import Exporter
    from paceline.services.api.plane import ControlPlane
    from paceline.services.api.scheduler import Scheduler
    from paceline.services.cluster.ray_jobs import RayJobs, ray_token

    try:
        ray_jobs = RayJobs()
    except (OSError, ValueError, RuntimeError) as error:
        raise JobFailed(
            f"jobs start through the cluster's dashboard, which does not answer: {error}"
        ) from error
    for secret in (token, ray_token()):
        remember_secret(secret)
    scheduler = Scheduler(store, ray_jobs, max_jobs)
    checker = Checker(store, ray_jobs, scheduler.stopping)
    config = uvicorn.Config(
        make_app(ControlPlane(store, scheduler, checker, Exporter(store, ray_jobs), max_upload), token),
        log_level="warning",
        access_log=False,
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_REQUEST_GRACE_SECONDS,
    )
    server = _Server(config, scheduler.stopping)
    print(greeting, flush=True)
    with scheduler.running():
        server.run([listener])


class _Server(uvicorn.Server):
    """Its handlers outlast uvicorn's own, so a second Ctrl-C cannot cut the clean-up short."""

    def __init__(self, config: uvicorn.Config, stopping: threading.Event) -> None:
        super().__init__(config)
        self._stopping = stopping
        signal.signal(signal.SIGINT, self.handle_exit)
        signal.signal(signal.SIGTERM, self.handle_exit)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to outlive the terminal.
            signal.signal(signal.SIGHUP, self.handle_exit)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.should_exit = True
        self._stopping.set()  # Streams and checks end now, not at the deadline.


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        raise BadInput(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit it. asyncio would not set it on this socket, and each reply would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _local_address(listener: socket.socket) -> tuple[str, int]:
    """Returns the address at which clients on this machine reach it."""
    host, port, *_ = listener.getsockname()
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
