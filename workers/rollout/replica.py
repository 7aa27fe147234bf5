"""A rollout engine that lets no sample leave until the weights that made it have been verified."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

from paceline.protocol.messages import (
    ExpectedWeights,
    JoinSync,
    SampleRequest,
    ShardChecksum,
    Verification,
)
from paceline.workers.rollout.engine import FinishedGroups, RolloutEngine
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.transfer import SyncError
from paceline.workers.sync.verification import verify_weights


class Replica:
    def __init__(self, engine: RolloutEngine) -> None:
        self.engine = engine
        self._verified = asyncio.Event()
        self._shards: list[ShardChecksum] = []
        self._probe: list[float] = []
        self._has_served = False

    @property
    def is_dead(self) -> bool:
        return self.engine.is_dead

    async def sample(self, request: SampleRequest) -> AsyncGenerator[FinishedGroups, None]:
        await self._until_verified()
        async for groups in self.engine.sample(request):
            await self._until_verified()
            yield groups

    async def join_sync(self, join: JoinSync) -> None:
        self._sync_setup = join.source
        await self.engine.join_sync(join)

    async def receive_weights(self, version: int, wake_cache: bool = True) -> None:
        self._verified.clear()
        self._probe = []
        with self._advising():
            self._shards = await self.engine.receive_weights(version, wake_cache)
        if wake_cache:  # The probe then runs beside the trainer's.
            await self.wake_cache()

    async def wake_cache(self) -> None:
        """It also runs the probe, so it must precede `verify` unless `receive_weights` has called it."""
        if not self._probe:
            with self._advising():
                await self.engine.wake_cache()
                self._probe = await self.engine.probe(self._sync_setup.probe_ids)

    def verify(self, expected: ExpectedWeights) -> Verification:
        with self._advising():
            result = verify_weights(expected, self._shards, self._probe, self._sync_setup.precision)
        self._has_served = True
        self._verified.set()
        return result.model_copy(update={"decoding": self.engine.decoding})

    async def sleep(self) -> None:
        self._verified.clear()
        await self.engine.sleep()

    async def close(self) -> None:
        await self.engine.close()

    @contextmanager
    def _advising(self) -> Iterator[None]:
        """When the first sync fails, the likely cause is a model that this engine holds differently."""
        try:
            yield
        except Exception as error:
            is_fault = self.engine.is_dead or isinstance(error, SyncAborted)
            if is_fault or self._has_served or not self.engine.advice:
                raise
            raise SyncError(str(error).rstrip(". ") + self.engine.advice) from error

    async def _until_verified(self) -> None:
        while not self._verified.is_set():  # The next sync may begin before a woken waiter runs.
            await self._verified.wait()
