"""`paceline` commands as Ray jobs, through Ray's own client, which sends the cluster's token."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.job_submission import JobSubmissionClient

from services.cluster import USER_HOME

_REQUEST_SECONDS = 60
_LOG_TAIL_BYTES = 2**14


class RayJob(NamedTuple):
    is_over: bool
    was_stopped: bool
    exit_code: int | None
    message: str

    def describe_failure(self, log: Path) -> str:
        """The message that the command printed on its way out, or else what is known of its end."""
        if self.exit_code is None:
            return f"Ray could not run the job: {self.message}"
        if self.exit_code < 0:
            return f"the job's process was ended by signal {-self.exit_code}; see {log}"
        _, found, message = f"\n{(tail := _tail(log))}".rpartition("\nerror: ")
        if found:
            return message
        last_line = tail.rpartition("\n")[2] or "it printed nothing"
        return f"the job's process exited with status {self.exit_code}: {last_line}; see {log}"


class _Client(JobSubmissionClient):
    def _do_request(self, *args: Any, **options: Any) -> Any:
        # Ray would wait forever, and send its token through any proxy that the environment names.
        options |= {"timeout": _REQUEST_SECONDS, "proxies": {"http": ""}}
        # Without an `auth`, a login from ~/.netrc would take the token's place.
        return super()._do_request(*args, auth=lambda request: request, **options)


class RayJobs:
    def __init__(self) -> None:
        self._client = _Client()  # It finds the dashboard through RAY_ADDRESS.

    def start(self, name: str, arguments: list[str], folder: Path, log: Path) -> None:
        # -P: a file in the folder must not replace a module of the same name.
        command = shlex.join([sys.executable, "-P", "-m", "services.cli", *arguments])
        # Plain text, in order, so that the error can be read back from the log.
        variables = {"TTY_COMPATIBLE": "0", "PYTHONUNBUFFERED": "1", "COLUMNS": "120"}
        if USER_HOME in os.environ:
            variables["HOME"] = os.environ[USER_HOME]
        exports = shlex.join(f"{key}={value}" for key, value in variables.items())
        line = (
            f"cd {shlex.quote(str(folder))} && exec env {exports} {command} >> {shlex.quote(str(log))} 2>&1"
        )
        self._client.submit_job(submission_id=name, entrypoint=line)

    def find(self, name: str) -> RayJob | None:
        try:
            job = self._client.get_job_info(name)
        except RuntimeError as error:
            if "status code 404" in str(error):
                return None
            raise
        return RayJob(job.status.is_terminal(), job.status == "STOPPED", job.driver_exit_code, job.message)

    def stop(self, name: str) -> None:
        """SIGTERM, and SIGKILL 3 seconds later."""
        self._client.stop_job(name)

    def any_runs(self) -> bool:
        return any(job.submission_id and not job.status.is_terminal() for job in self._client.list_jobs())


def ray_token() -> str | None:
    """Wherever Ray found it."""
    header = next(iter(get_auth_headers_if_auth_enabled({}).values()), "")
    return header.removeprefix("Bearer ") or None


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
