"""`paceline` commands run as Ray jobs through Ray's own client, which sends the cluster's token."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.dashboard.modules.job.common import JOB_ACTOR_NAME_TEMPLATE, SUPERVISOR_ACTOR_RAY_NAMESPACE
from ray.job_submission import JobSubmissionClient

from paceline.protocol.errors import ERROR_FILE
from paceline.services.cluster.connection import USER_HOME
from paceline.services.run.folder import RunFolder

_REQUEST_SECONDS = 60
_LOG_TAIL_BYTES = 2**14
# `ray job stop` would kill a job 3 seconds after its SIGTERM, which is too soon for a checkpoint.
_TIME_TO_SAVE = {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "600"}}


class RayJob(NamedTuple):
    is_over: bool
    was_stopped: bool
    exit_code: int | None
    message: str

    def describe_failure(self, log: Path) -> str:
        """Return the error that the command left on its way out, or else what is known of its end."""
        if self.exit_code is None:
            return f"Ray could not run the job: {self.message}"
        if self.exit_code < 0:
            return f"the job's process was ended by signal {-self.exit_code}; see {log}"
        if message := _tail(_error_file(log)):
            return message
        last_line = _tail(log).rpartition("\n")[2] or "it printed nothing"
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

    def start(self, name: str, arguments: list[str], folder: RunFolder, secrets: Path) -> None:
        """The shell reads `secrets` if there is such a file: Ray shows and logs whatever it is given."""
        # -P: a file in the folder must not replace a module of the same name.
        command = shlex.join([sys.executable, "-P", "-m", "paceline", *arguments])
        variables = {"TTY_COMPATIBLE": "0", "PYTHONUNBUFFERED": "1", "COLUMNS": "120"}  # plain text, in order
        (error_file := _error_file(folder.controller_log)).unlink(missing_ok=True)
        variables[ERROR_FILE] = str(error_file)
        if USER_HOME in os.environ:
            variables["HOME"] = os.environ[USER_HOME]
        exports = shlex.join(f"{key}={value}" for key, value in variables.items())
        place, log = shlex.quote(str(folder.path)), shlex.quote(str(folder.controller_log))
        line = f"cd {place} && exec env {exports} {command} >> {log} 2>&1"
        if secrets.exists():
            line = f". {shlex.quote(str(secrets))} && {line}"
        self._client.submit_job(submission_id=name, entrypoint=line, runtime_env=_TIME_TO_SAVE)

    def find(self, name: str) -> RayJob | None:
        try:
            job = self._client.get_job_info(name)
        except RuntimeError as error:
            if "status code 404" in str(error):
                return None
            raise
        return RayJob(job.status.is_terminal(), job.status == "STOPPED", job.driver_exit_code, job.message)

    def kill(self, name: str) -> None:
        """The job gets no time to save. Ray kills its processes a second after their supervisor has died."""
        with suppress(ValueError):  # It has ended, or is still to start.
            supervisor = JOB_ACTOR_NAME_TEMPLATE.format(job_id=name)
            ray.kill(ray.get_actor(supervisor, namespace=SUPERVISOR_ACTOR_RAY_NAMESPACE))

    def any_runs(self) -> bool:
        return any(job.submission_id and not job.status.is_terminal() for job in self._client.list_jobs())


def ray_token() -> str | None:
    """Return the cluster's token, wherever Ray found it."""
    header = next(iter(get_auth_headers_if_auth_enabled({}).values()), "")
    return header.removeprefix("Bearer ") or None


def _error_file(log: Path) -> Path:
    return log.with_name(".error.txt")


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
