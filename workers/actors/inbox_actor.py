"""The inbox is a job's address on the cluster. It serves the status, and holds commands for the loop."""

import time

from paceline.protocol.live_state import LiveState
from paceline.protocol.messages import Command
from paceline.protocol.records import JobStatus

NAMESPACE = "paceline"
INBOX_PREFIX = "inbox-"


def inbox_name(job_id: str) -> str:
    return f"{INBOX_PREFIX}{job_id}"


class InboxActor:
    def __init__(self, live_state: LiveState) -> None:
        self._commands: list[Command] = []
        self.show(live_state)

    def status(self) -> JobStatus:
        return self._live_state.status

    def live_state(self) -> LiveState:
        pending = [command.kind for command in self._commands]
        silence = time.monotonic() - self._shown_at
        return self._live_state.model_copy(update={"pending": pending, "silent_seconds": silence})

    def send(self, command: Command) -> None:
        if self._commands[-1:] != [command]:
            self._commands.append(command)

    # The controller's calls

    def show(self, live_state: LiveState) -> list[Command]:
        """Return the commands that wait, and keep them."""
        self._live_state, self._shown_at = live_state, time.monotonic()
        return self._commands

    def take(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands
