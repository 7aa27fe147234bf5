"""One job's `paceline run` process."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from services.run.folder import RunFolder

_LOG_TAIL_BYTES = 2**14


class JobProcess:
    def __init__(self, folder: RunFolder, environment: Mapping[str, str]) -> None:
        self._log = folder.logs / "controller.log"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                # -P: a file in the working folder must not replace a module of the same name.
                [sys.executable, "-P", "-m", "services.cli", "run", str(folder.job)],
                # Plain text, in order, so that the error can be read back from the log.
                env={**environment, "TTY_COMPATIBLE": "0", "PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches the server alone, which ends jobs before Ray.
            )

    def interrupt(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """With whatever it has started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self) -> None:
        self._process.wait()
        self.kill()

    def describe_failure(self) -> str:
        """The message that the command printed on its way out, or else what is known of its end."""
        code, tail = self._process.returncode, self._log_tail()
        if code < 0:
            return (
                f"the job's process was ended by signal {-code} ({signal.strsignal(-code)}); see {self._log}"
            )
        _, found, message = f"\n{tail}".rpartition("\nerror: ")
        if found:
            return message
        last_line = tail.rpartition("\n")[2] or "it printed nothing"
        return f"the job's process exited with status {code}: {last_line}; see {self._log}"

    def _log_tail(self) -> str:
        try:
            with self._log.open("rb") as log:
                log.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
                return log.read().decode(errors="replace").strip()
        except OSError:
            return ""
