"""An agent plays a whole episode through the gateway. It is a user's function, or any program."""

import json
import os
import select
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from copy import deepcopy
from typing import Any
from urllib.parse import urlsplit

from paceline.protocol.episodes import AgentStart
from paceline.protocol.errors import BadInput
from paceline.workers.episodes.environment import arguments_for, row_fields
from paceline.workers.rewards.signature import Signature
from paceline.workers.rewards.watchdog import describe_exit
from paceline.workers.runtime.plugins import load_function

_TAIL_BYTES = 2**16  # that are kept of each of a command's outputs
_PIPE_BYTES = 2**20  # No pipe holds more.
_TERMINATION_SECONDS = 3
_OUR_VARIABLES = ("RAY_", "PACELINE_")  # The tokens of the cluster and the server are among them.
_RESERVED = ("base_url", "api_key", "model", "prompt", "messages")


class CommandFailed(Exception):
    def __init__(self, problem: str, errors: bytes, status: int = 0) -> None:
        super().__init__(problem)
        self.errors = errors.decode(errors="replace")  # the end of its standard error
        self.has_raised = 0 < status < 128  # Shells and containers add 128 to the signal of a crash.


class AgentFunction:
    def __init__(self, reference: str, options: dict[str, Any]) -> None:
        self._function, (self.file, _, name) = load_function(reference), reference.rpartition(":")
        self._title = f"agent '{name}'"
        self._signature = Signature.of(self._function, self._title)
        self.options = self._signature.typed(options, self._title)
        # One that asks for its key may keep OPENAI_API_KEY for a judge, which must not reach the policy.
        self.has_key_in_process = "api_key" not in self._signature.named
        if taken := self.options.keys() & _RESERVED:
            raise BadInput(f"{self._title} gets '{min(taken)}' from each episode, so it is no option")

    def arguments(self, start: AgentStart, where: str) -> dict[str, Any]:
        access = {"base_url": start.base_url, "api_key": start.api_key, "model": start.model}
        offered = _task_of(start) | access | deepcopy(self.options)
        return arguments_for(self._signature, offered, f"{where}: {self._title}")

    def play(self, start: AgentStart) -> Any:
        os.environ.update(_proxy_exception(start))
        if self.has_key_in_process:
            os.environ.update(_access_variables(start))
        return self._function(**self.arguments(start, "a row"))


class AgentCommand:
    file = ""
    has_key_in_process = False

    def __init__(self, command: list[str]) -> None:
        if shutil.which(command[0]) is None:
            raise BadInput(f"rollout.agent: there is no program '{command[0]:.200}' that may be run")
        self._command = command

    def play(self, start: AgentStart) -> Any:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_OUR_VARIABLES)}
        for name in ("PYTHONPATH", "PYTHONHOME"):  # They would put our packages before its interpreter's own.
            inherited.pop(name, None)
        variables = inherited | _proxy_exception(start) | _access_variables(start)
        with tempfile.TemporaryFile() as row:  # A pipe would block on a program that does not read it.
            row.write(json.dumps(_task_of(start), default=str).encode() + b"\n")
            row.seek(0)
            program = subprocess.Popen(
                self._command, stdin=row, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables
            )
        with program:
            try:
                output, errors = _tails_of(program)
            finally:
                _terminate(program)
        if program.returncode:
            raise CommandFailed(describe_exit(program.returncode), errors, program.returncode)
        last = output.decode(errors="replace").strip().rpartition("\n")[2].strip()
        if last in ("", "None"):
            return None
        try:
            return json.loads(last)
        except (ValueError, RecursionError):
            problem = (
                f"must print a number, a JSON object with 'score' or null as its last line, not {last!r}"
            )
            raise CommandFailed(problem, errors) from None


def _task_of(start: AgentStart) -> dict[str, Any]:
    prompt = start.row.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else deepcopy(prompt)
    return {"messages": messages} | row_fields(start.row, start.seed)


def _access_variables(start: AgentStart) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": start.base_url,
        "OPENAI_API_BASE": start.base_url,  # LangChain and LiteLLM read this one.
        "OPENAI_API_KEY": start.api_key,
        "OPENAI_MODEL": start.model,
    }


def _proxy_exception(start: AgentStart) -> dict[str, str]:
    """A proxy could not reach the gateway, and would see the episode's key."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = dict.fromkeys(filter(None, [*given.split(","), urlsplit(start.base_url).hostname]))
    return {} if given == "*" else dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts))


def _tails_of(program: subprocess.Popen[bytes]) -> list[bytes]:
    """Copies its outputs to the log until it ends, though its children may keep them open for longer."""
    tails = {pipe.fileno(): b"" for pipe in (program.stdout, program.stderr) if pipe}
    pipes, has_ended = list(tails), False
    while pipes and not has_ended:
        has_ended = program.poll() is not None
        for pipe in select.select(pipes, [], [], 0 if has_ended else 0.1)[0]:
            if not (part := os.read(pipe, _PIPE_BYTES)):
                pipes.remove(pipe)
            tails[pipe] = (tails[pipe] + part)[-_TAIL_BYTES:]
            sys.stderr.buffer.write(part)
    program.wait()
    return list(tails.values())


def _terminate(program: subprocess.Popen[bytes]) -> None:
    """It is asked first, so that `docker run` and its like can stop what they started elsewhere."""
    program.terminate()
    with suppress(subprocess.TimeoutExpired):
        program.wait(_TERMINATION_SECONDS)
    program.kill()
