"""Each actor is one rollout replica. Its calls run concurrently, so weights can change under requests.

What needs torch is imported after the engine, whose own process can then begin its imports seconds earlier.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from paceline.protocol.messages import (
    ExpectedWeights,
    JoinSync,
    RolloutSetup,
    SampleRequest,
    Verification,
    WeightUpdate,
)
from paceline.workers.actors.logging_actor import LoggingActor
from paceline.workers.rollout.importing import import_engine

if TYPE_CHECKING:
    from paceline.workers.rollout.engine import FinishedGroups


class RolloutActor(LoggingActor):
    async def import_engine(self, setup: RolloutSetup) -> None:
        """A start that has to wait for the trainer's can do this much meanwhile."""
        import_engine(setup)

    async def start(self, setup: RolloutSetup) -> None:
        start_engine = import_engine(setup)
        from paceline.workers.rollout.replica import Replica
        from paceline.workers.runtime.cpu_matmul import multiply_with_onednn

        if setup.device == "cpu":
            multiply_with_onednn()
        self._setup, self._replica = setup, Replica(start_engine(setup))
        self._watch = asyncio.create_task(self._exit_with_the_engine())
        self._requests: set[Any] = set()  # the tasks that sample
        self._syncing = asyncio.Lock()

    async def sample(self, request: SampleRequest) -> AsyncIterator["FinishedGroups"]:
        self._requests.add(task := asyncio.current_task())
        try:
            async with aclosing(self._replica.sample(request)) as finished:
                async for groups in finished:
                    yield groups
        finally:
            self._requests.discard(task)

    async def abort_requests(self) -> None:
        """It also waits until a sync with a lost trainer has failed, so that the next one finds it over."""
        for task in (requests := list(self._requests)):
            task.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        async with self._syncing:
            pass

    async def join_sync(self, join: JoinSync) -> None:
        async with self._syncing:
            await self._replica.join_sync(join)

    async def receive_weights(self, update: WeightUpdate) -> None:
        async with self._syncing:
            await self._replica.receive_weights(update.version, update.wake_cache)

    async def verify(self, expected: ExpectedWeights) -> Verification:
        async with self._syncing:
            await self._replica.wake_cache()
        return self._replica.verify(expected)

    async def load_model_folder(self, version: int, probe_ids: list[int]) -> Verification:
        from paceline.workers.sync.model_folder import describe_folder

        setup = self._setup
        weights, checksums = await asyncio.to_thread(describe_folder, setup.model, setup.precision, probe_ids)
        await self._replica.join_sync(JoinSync(source=weights, first_receiver=0))
        await self._replica.receive_weights(version)
        return self._replica.verify(ExpectedWeights(version=version, checksums=checksums, probe_logprobs=[]))

    async def pause(self) -> None:
        await self._replica.engine.pause()

    async def sleep(self) -> None:
        await self._replica.sleep()

    async def close(self) -> None:
        self._watch.cancel()
        await self._replica.close()

    async def _exit_with_the_engine(self) -> None:
        """When vLLM's engine dies, calls to its workers are never answered. This actor's end is noticed."""
        while True:
            await asyncio.sleep(0.5)
            if self._replica.is_dead:
                print("the rollout engine has died", flush=True)
                os._exit(1)
