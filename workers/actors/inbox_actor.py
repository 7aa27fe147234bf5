"""A job's address on the cluster: it serves the status and holds commands until the loop reads them."""

from protocol.messages import Command
from protocol.records import JobStatus

NAMESPACE = "paceline"


def inbox_name(job_id: str) -> str:
    return f"inbox-{job_id}"


class InboxActor:
    def __init__(self, status: JobStatus) -> None:
        self._status = status
        self._commands: list[Command] = []

    def status(self) -> JobStatus:
        return self._status

    def send(self, command: Command) -> None:
        self._commands.append(command)

    # The controller's calls

    def show(self, status: JobStatus) -> None:
        self._status = status

    def take(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands
