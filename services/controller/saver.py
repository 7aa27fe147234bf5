"""Steps go on while the ranks write, hash and upload their shards, and the controller commits them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from paceline.services.controller.groups.faults import CallFailed
from paceline.services.controller.groups.reference import ReferenceWeights
from paceline.services.controller.groups.trainers import PolicyAndCritic
from paceline.services.plan.plan import Plan
from paceline.services.run.checkpoints import path_of, saving
from paceline.services.run.logger import RunLogger
from paceline.services.run.manifest import Position, manifest_at
from paceline.services.run.remote_store import RemoteStore, UploadFailed

Result = TypeVar("Result")


class Saver:
    def __init__(
        self,
        plan: Plan,
        trainers: PolicyAndCritic,
        reference: ReferenceWeights,
        logger: RunLogger,
        saved: Position,
    ) -> None:
        self._plan, self._trainers, self._logger, self._saved = plan, trainers, logger, saved
        self._reference = reference
        self._remote = RemoteStore.of(plan.job, logger.folder)
        self._task: asyncio.Task[None] | None = None
        self._saved_at = time.monotonic()
        self._digests: dict[str, str] = {}  # of the ranks' files in the latest save

    @property
    def is_overdue(self) -> bool:
        """This is false during a save, since a slow disk or store would otherwise stall every step."""
        minutes = self._plan.job.checkpoint.minutes
        is_saving = self._task is not None and not self._task.done()
        return minutes is not None and not is_saving and time.monotonic() - self._saved_at >= 60 * minutes

    async def begin(self, position: Position) -> None:
        """Return once training may go on. What runs ahead of `position` is not saved."""
        if position == self._saved:
            return
        started, spec = time.perf_counter(), self._plan.job.checkpoint
        await self.finish()
        with ExitStack() as stack:
            manifest = manifest_at(position, self._plan)
            root, self._digests = self._logger.folder.checkpoints, {}
            folder = stack.enter_context(saving(root, manifest, spec.keep, self._digests))
            await (self._trainers.begin_save if spec.background else self._trainers.save)(folder)
            await self._reference.add_to(folder)
            stall = time.perf_counter() - started
            self._task = asyncio.create_task(self._commit(stack.pop_all(), position.step, started, stall))
        self._saved, self._saved_at = position, time.monotonic()
        await asyncio.sleep(0)  # A task that is cancelled before it starts would not give up the folder.

    async def finish(self) -> None:
        """Wait for the save, and raise what made it fail."""
        if self._task:
            await asyncio.wait([self._task])
        self.check()

    def check(self) -> None:
        if self._task and self._task.done():
            task, self._task = self._task, None
            task.result()

    async def abandon(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    async def _commit(self, staged: ExitStack, step: int, started: float, stall: float) -> None:
        with staged:
            self._digests.update(await self._trainers.until_saved())
            await _in_thread(self._logger.flush)  # A checkpoint must not outlive the records before it.
            await _in_thread(staged.close)
        message = f"saved step {step} in {time.perf_counter() - started:.1f} s; training waited {stall:.2f} s"
        self._logger.event("info", "checkpoint", message, step)
        if self._remote:
            await self._upload(self._remote, step)

    async def _upload(self, remote: RemoteStore, step: int) -> None:
        """A failure is not worth the run: the next checkpoint goes up, or else the job's end says so."""
        job, checkpoint = self._plan.job, path_of(self._logger.folder.checkpoints, step)
        loop = asyncio.get_running_loop()

        def by_ranks() -> list[str]:
            return asyncio.run_coroutine_threadsafe(self._upload_by_ranks(remote, step), loop).result()

        try:
            await remote.in_background(
                lambda: remote.upload(checkpoint, job.checkpoint.keep, by_ranks), job.timeouts.call
            )
        except UploadFailed as error:
            message = f"step {step} is only in the run folder: {error}"
            self._logger.event("warning", "upload_failed", message, step)
        else:
            self._logger.event("info", "upload", f"copied step {step} to {remote.url}", step)

    async def _upload_by_ranks(self, remote: RemoteStore, step: int) -> list[str]:
        """Their nodes may lack the controller's credentials or mounts, and a rank may be lost meanwhile."""
        try:
            return await self._trainers.upload(path_of(self._logger.folder.checkpoints, step), remote.url)
        except CallFailed as error:
            message = f"the controller uploads step {step} alone, which is slower, as {error}"
            self._logger.event("warning", "upload", message, step)
            return []


async def _in_thread(work: Callable[[], Result]) -> Result:
    """A thread cannot be cancelled, so it is awaited even then: the folder's next user must be alone."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(done)
    finally:
        await asyncio.wait([done])
