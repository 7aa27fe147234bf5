"""A server that was given no cluster starts one. Jobs outlive the server, so a head daemon holds it.

That daemon ends the cluster once no server uses it and no job runs on it.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from paceline.protocol.errors import JobFailed
from paceline.services.cluster.connection import (
    START_ATTEMPTS,
    USER_HOME,
    failed_start,
    ray_cluster,
    temporary_root,
)
from paceline.services.cluster.daemons import ending_all_below
from paceline.services.cluster.ray_head import START_SECONDS, start_head
from paceline.services.run.files import replace_text

_STOP_SECONDS = 60
_LOOK_SECONDS = 1
_LONGEST_ROOT = 18  # A socket's path may have 107 bytes, and the dashboard's add up to 89.


class OwnCluster:
    def __init__(self, state: Path) -> None:
        self._state, self._folder = state, state / ".ray"
        self.address, self.token = self._folder / "address", self._folder / "token"
        self.log = self._folder / "head-daemon.log"
        self._in_use, self._kept = (FileLock(self._folder / f"{name}.lock") for name in ("in-use", "kept"))

    @contextmanager
    def used(self) -> Iterator[None]:
        """Find or start the cluster, point this process's environment at it, and join it."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if not self.token.exists():
            replace_text(self.token, secrets.token_hex(32))
        for name in ("RAY_AUTH_TOKEN", "RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):  # These are for another.
            os.environ.pop(name, None)
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(self.token)}
        with self._in_use, ExitStack() as joined:  # A daemon that is ending holds the lock until it has.
            self._await_address(None if self.is_kept() else self._start_daemon())
            os.environ |= {"RAY_ADDRESS": self.address.read_text(), USER_HOME: str(Path.home())}
            try:
                joined.enter_context(ray_cluster())
            except JobFailed as error:
                raise JobFailed(f"{error}; this server's own cluster logs to {self.log}") from error
            yield

    def is_kept(self) -> bool:
        with suppress(Timeout), self._kept.acquire(blocking=False):
            return False
        return True

    def await_end(self) -> None:
        with suppress(Timeout), self._kept.acquire(timeout=_STOP_SECONDS):
            pass

    def run_daemon(self) -> None:
        with self._kept:
            for _ in range(START_ATTEMPTS):
                if self._run_head():
                    return

    def _run_head(self) -> bool:
        """Run the head until it is idle or dead. Return false if it did not start."""
        # Not under the state folder: Ray's sockets need a short path, on a local disk.
        root = temporary_root(_LONGEST_ROOT)
        with tempfile.TemporaryDirectory(prefix="paceline-", dir=root, ignore_cleanup_errors=True) as home:
            head = start_head(Path(home))
            try:
                while not (written := Path(home, "ray_current_cluster")).exists() or not written.read_text():
                    if head.poll() is not None:
                        with suppress(OSError):  # The reason is in this file alone, which goes with `home`.
                            print(Path(home, "session_latest/logs/raylet.err").read_text(errors="replace"))
                        return False
                    time.sleep(0.1)
                os.environ["RAY_ADDRESS"] = written.read_text().strip()
                with ray_cluster():
                    replace_text(self.address, os.environ["RAY_ADDRESS"])
                    while head.poll() is None and not self._take_if_idle():
                        time.sleep(_LOOK_SECONDS)
                return True
            finally:
                self.address.unlink(missing_ok=True)
                with ending_all_below([head]), suppress(psutil.Error):
                    head.terminate()
                    head.wait(10)

    def _take_if_idle(self) -> bool:
        """Once this returns true, no server can begin to use the cluster until this process has ended."""
        with suppress(Timeout):
            self._in_use.acquire(blocking=False)
            with suppress(Exception):  # No answer is no reason to end anybody's job.
                if not has_jobs():
                    return True
            self._in_use.release()
        return False

    def _start_daemon(self) -> subprocess.Popen[bytes]:
        self.address.unlink(missing_ok=True)
        with self.log.open("ab") as log:  # A supervisor's restart must not erase why the last one died.
            return subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._state)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches the server alone.
            )

    def _await_address(self, daemon: subprocess.Popen[bytes] | None) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.address.exists():
            if time.monotonic() > deadline or (daemon and daemon.poll() is not None):
                raise failed_start(self.log)
            time.sleep(0.1)


def has_jobs() -> bool:
    from paceline.services.cluster.inboxes import ids_on_cluster
    from paceline.services.cluster.ray_jobs import RayJobs

    return bool(ids_on_cluster()) or RayJobs().any_runs()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    OwnCluster(Path(sys.argv[1])).run_daemon()
