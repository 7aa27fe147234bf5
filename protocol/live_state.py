"""A live job reports its state through its inbox in this form."""

from pydantic import Field

from paceline.protocol.messages import CommandKind, Message
from paceline.protocol.records import JobStatus


class Activity(Message):
    role: str
    rank: int
    actor_id: str
    call: str | None  # the oldest that the controller waits for
    seconds: float | None


class LiveState(Message):
    status: JobStatus
    folder: str
    uploads: bool = False  # its checkpoints
    actors: list[Activity] = Field(default_factory=list)  # none until the job has its resources
    pending: list[CommandKind] = Field(default_factory=list)  # not yet taken by the loop
    replicas: int = 0  # that are wanted
    most_replicas: int = 0
    silent_seconds: float = 0.0  # since the controller last reported
