"""`paceline serve`: take the port, the state folder and a Ray cluster, serve, and give them all back."""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path
from types import FrameType

import uvicorn

from protocol.errors import BadInput
from services.api.access import TOKEN_VARIABLE, is_loopback, take_token
from services.api.app import make_app
from services.api.runner import JobRunner
from services.api.store import JobStore
from services.cluster import ray_cluster

_REQUEST_GRACE_SECONDS = 5  # A client that stalls must not keep the server from stopping.


def serve_api(host: str, port: int, state: Path) -> None:
    """Serves until Ctrl-C or SIGTERM, and then ends the jobs that it started."""
    token = take_token()
    if token is None and not is_loopback(host):
        raise BadInput(
            f"--host {host} would let anyone who reaches it run code here; "
            f"set {TOKEN_VARIABLE} to a secret, or serve on 127.0.0.1"
        )
    store = JobStore(state)
    with suppress(KeyboardInterrupt), _listen(host, port) as listener, store.claim(), ray_cluster():
        runner = JobRunner(store, {**os.environ, "RAY_ADDRESS": _cluster_address()})
        config = uvicorn.Config(
            make_app(store, runner, token),
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_graceful_shutdown=_REQUEST_GRACE_SECONDS,
        )
        server = uvicorn.Server(config)
        _stop_on_signals(server)
        print(f"Paceline serves at {_url(listener)} and keeps its jobs in {state}", flush=True)
        try:
            server.run([listener])
        finally:
            runner.stop()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        raise BadInput(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit it. asyncio would not set it on this socket, and each reply would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _cluster_address() -> str:
    import ray

    given = os.environ.get("RAY_ADDRESS") or "local"
    return ray.get_runtime_context().gcs_address if given == "local" else given


def _stop_on_signals(server: uvicorn.Server) -> None:
    """These outlast uvicorn's own handlers, so a second Ctrl-C cannot cut the clean-up short."""

    def stop(number: int, frame: FrameType | None) -> None:
        server.should_exit = True

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks to outlive the terminal.
        signal.signal(signal.SIGHUP, stop)
