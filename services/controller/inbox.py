"""The controller reads commands from a job's inbox, and shows its status there."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from paceline.protocol.errors import JobFailed
from paceline.protocol.live_state import LiveState
from paceline.protocol.messages import Command, CommandKind
from paceline.protocol.records import JobStatus
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.stop_signals import StopSignals
from paceline.services.run.logger import Observer, RunLogger
from paceline.workers.actors.inbox_actor import NAMESPACE, InboxActor, inbox_name

BEAT_SECONDS = 0.5
_SIGNAL_SECONDS = 0.05  # between two looks for a signal
_LONGEST_DEADLINE = 120  # seconds; the inbox computes nothing, so it gets less than `timeouts.call`


class Inbox(Observer):
    def __init__(
        self, actor: Any, live_state: LiveState, deadline: float, signals: StopSignals, logger: RunLogger
    ) -> None:
        self._actor, self._live_state, self._deadline = actor, live_state, min(deadline, _LONGEST_DEADLINE)
        self._signals, self._logger = signals, logger
        self._groups: list[ActorGroup] = []
        self.is_paused = self.is_cancelled = self._is_uninterrupted = self.is_forced = False

    def on_status(self, status: JobStatus) -> None:
        self._live_state = self._live_state.model_copy(update={"status": status})
        self._show()

    def show_actors(self, groups: list[ActorGroup]) -> None:
        self._groups = groups

    def show_replicas(self, wanted: int, most: int) -> None:
        self._live_state = self._live_state.model_copy(update={"replicas": wanted, "most_replicas": most})

    @property
    def replicas(self) -> int:
        return self._live_state.replicas

    @property
    def is_evicted(self) -> bool:
        """After one signal, the job saves what is done and ends. A second one ends it at once."""
        return self._signals.first is not None and not self._must_end_now()

    @contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """A first signal waits for the end of this block."""
        self._is_uninterrupted = True
        try:
            yield
        finally:
            self._is_uninterrupted = False

    async def read(self) -> set[CommandKind]:
        """What the commands ask is kept here, where it outlasts a restart of the roles."""
        commands = [] if self._signals.first else await self._answer(self._actor.take.remote())
        for command in commands:
            if command.kind in ("pause", "resume"):
                self.is_paused = command.kind == "pause"
            if command.replicas and (most := self._live_state.most_replicas):
                self.show_replicas(min(command.replicas, most), most)
        kinds = {command.kind for command in commands}
        self.is_cancelled |= bool(self._signals.first or kinds & {"cancel", "force_cancel"})
        self.is_forced |= "force_cancel" in kinds  # The listener may not have seen it.
        return kinds

    async def attend(self, work: Coroutine[Any, Any, None]) -> None:
        """Report on the job while `work` runs, and cut it short if a command or a signal asks for that."""
        task, listener = asyncio.create_task(work), asyncio.create_task(self._listen())

        async def goes_on_until(condition: Callable[[], object]) -> bool:
            """Return false if the work ends first, or must end at once."""
            while not (task.done() or listener.done() or self._must_end_now()):
                if condition():
                    return True
                await asyncio.wait([task], timeout=_SIGNAL_SECONDS)
            return False

        try:
            if await goes_on_until(lambda: self._signals.first):
                self._announce_stop()
                if await goes_on_until(lambda: not self._is_uninterrupted):
                    task.cancel()  # The loop saves on its way out.
                    await goes_on_until(task.done)
        finally:
            for each in (task, listener):
                each.cancel()
            await asyncio.wait([task, listener])
        for each in (task, listener):
            if not each.cancelled():
                each.result()

    async def _listen(self) -> None:
        while not self.is_forced:
            kinds = {command.kind for command in await self._answer(self._show())}
            is_cancelled = self.is_cancelled or "cancel" in kinds
            self.is_forced |= "force_cancel" in kinds or (is_cancelled and not self._has_steps_to_save())
            await asyncio.sleep(BEAT_SECONDS)

    def _must_end_now(self) -> bool:
        return self.is_forced or self._signals.is_repeated

    def _has_steps_to_save(self) -> bool:
        return self._live_state.status.state in ("running", "paused")

    def _announce_stop(self) -> None:
        if self._has_steps_to_save():
            message = (
                f"got {self._signals.name}, and saving the last finished step; Ctrl-C again leaves at once"
            )
            self._logger.event("info", "stopping", message)

    def _show(self) -> Awaitable[list[Command]]:
        actors = [activity for group in self._groups for activity in group.activities()]
        return self._actor.show.remote(self._live_state.model_copy(update={"actors": actors}))

    async def _answer(self, reply: Awaitable[list[Command]]) -> list[Command]:
        """Training does not need the inbox, so one that dies or hangs is only started again."""
        with suppress(RayError):
            try:
                async with asyncio.timeout(self._deadline):
                    return await reply
            except TimeoutError:
                ray.kill(self._actor, no_restart=False)
        return []


@contextmanager
def open_inbox(
    logger: RunLogger, deadline: float, signals: StopSignals, *, uploads: bool = False
) -> Iterator[Inbox]:
    """The inbox is outside the placement group, so that it answers while the job waits for resources."""
    live_state = LiveState(status=logger.status, folder=str(logger.folder.path), uploads=uploads)
    options = {
        "name": inbox_name(live_state.status.id),
        "namespace": NAMESPACE,
        "num_cpus": 0,
        "max_restarts": -1,
        # With no CPU to claim it could land on any node, even the control plane's, which comes and goes.
        "scheduling_strategy": NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False),
    }
    try:
        actor = ray.remote(InboxActor).options(**options).remote(live_state)
    except ray.exceptions.ActorAlreadyExistsError:
        raise JobFailed(
            f"job {live_state.status.id} already runs on this cluster, from a copy of this run folder"
        ) from None
    try:
        with logger.watched_by(inbox := Inbox(actor, live_state, deadline, signals, logger)):
            yield inbox
    finally:
        ray.kill(actor)
