"""The inbox is a job's address on the cluster. It serves the status, and holds commands for the loop."""

import time

from paceline.protocol.messages import Command
from paceline.protocol.presence import Presence
from paceline.protocol.records import JobStatus

NAMESPACE = "paceline"
INBOX_PREFIX = "inbox-"


def inbox_name(job_id: str) -> str:
    return f"{INBOX_PREFIX}{job_id}"


class InboxActor:
    def __init__(self, presence: Presence) -> None:
        self._commands: list[Command] = []
        self.show(presence)

    def status(self) -> JobStatus:
        return self._presence.status

    def presence(self) -> Presence:
        pending = [command.kind for command in self._commands]
        silence = time.monotonic() - self._shown_at
        return self._presence.model_copy(update={"pending": pending, "silent_seconds": silence})

    def send(self, command: Command) -> None:
        if self._commands[-1:] != [command]:
            self._commands.append(command)

    # The controller's calls

    def show(self, presence: Presence) -> list[Command]:
        """Return the commands that wait, and keep them."""
        self._presence, self._shown_at = presence, time.monotonic()
        return self._commands

    def take(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands
