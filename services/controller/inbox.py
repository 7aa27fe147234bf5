"""The controller's end of a job's inbox."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from protocol.errors import JobFailed
from protocol.messages import Command
from protocol.records import JobStatus
from workers.actors.inbox_actor import NAMESPACE, InboxActor, inbox_name


class Inbox:
    def __init__(self, actor: Any, deadline: float) -> None:
        self._actor, self._deadline = actor, deadline

    def show(self, status: JobStatus) -> None:
        self._actor.show.remote(status)

    async def commands(self) -> list[Command]:
        try:
            async with asyncio.timeout(self._deadline):
                return await self._actor.take.remote()
        except (RayError, TimeoutError) as error:
            raise JobFailed(
                f"the inbox did not answer 'take' within {self._deadline:g} s: {error}"
            ) from error


@contextmanager
def open_inbox(status: JobStatus, deadline: float) -> Iterator[Inbox]:
    """Outside the job's placement group, so that it answers while the job waits for resources."""
    options = {"name": inbox_name(status.id), "namespace": NAMESPACE, "num_cpus": 0}
    try:
        actor = ray.remote(InboxActor).options(**options).remote(status)
    except ray.exceptions.ActorAlreadyExistsError:
        raise JobFailed(
            f"job {status.id} already runs on this cluster, from a copy of this run folder"
        ) from None
    try:
        yield Inbox(actor, deadline)
    finally:
        ray.kill(actor)
