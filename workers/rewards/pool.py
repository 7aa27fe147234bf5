"""Rewards run in a pool of processes that can be killed.

A call of a plain function has a process to itself. Calls of async functions share one more. Where several
samples share a failure, each is tried alone, so that only those at fault fail.
"""

import asyncio
from contextlib import suppress
from typing import Self

from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Reward, RewardRequest, RewardSetup
from paceline.workers.rewards.calls import Call, CallTraits, Load, Outcome, RewardGroup
from paceline.workers.rewards.process import ProcessLost, UserProcess
from paceline.workers.rewards.scorer import combined, context_of, group_of

_GRACE_SECONDS = 2
_SERVER = "paceline.workers.rewards.function"


class RewardPool:
    def __init__(self, setup: RewardSetup) -> None:
        self._setup = setup
        self._traits: list[CallTraits] = []
        self._processes: list[UserProcess] = []
        self._idle: list[UserProcess] = []
        self._shared: UserProcess | None = None
        self._is_closed = False
        self._starting_shared = asyncio.Lock()
        self._exclusive_slots = asyncio.Semaphore(setup.scoring.processes)
        self._shared_slots = [asyncio.Semaphore(setup.scoring.concurrency) for _ in setup.rewards]

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Raises `BadInput` if a reward cannot be loaded. Further processes start as they are needed."""
        self._idle.append(await self._new_process(overlaps=False))

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(process.end() for process in self._processes))

    async def score(self, request: RewardRequest) -> list[Reward]:
        group = group_of(request)
        outcomes = await asyncio.gather(
            *(self._outcomes(reward, group) for reward in range(len(self._traits)))
        )
        return combined(self._setup.rewards, outcomes, len(group.samples))

    async def _outcomes(self, reward: int, group: RewardGroup) -> list[Outcome]:
        if not self._traits[reward].takes_group or len(group.samples) <= 1:
            return await self._one_by_one(reward, group)
        outcomes = await self._call(reward, group)
        if not _has_failed(outcomes[0]):
            return outcomes
        together, outcomes = outcomes, await self._one_by_one(reward, group)
        if together[0].timed_out and not any(map(_has_failed, outcomes)):
            error = f"{together[0].error}, on a whole group"
            return [together[0]._replace(error=error, is_at_fault=False)] * len(outcomes)
        if not together[0].timed_out and all(map(_has_failed, outcomes)):
            return together  # The reward may need several samples, so a lone call's error would mislead.
        # The others go together again: such a reward may compare samples with each other.
        if len(passed := [place for place, outcome in enumerate(outcomes) if not _has_failed(outcome)]) > 1:
            for place, outcome in zip(passed, await self._call(reward, group.only(passed)), strict=True):
                outcomes[place] = outcome
        return outcomes

    async def _one_by_one(self, reward: int, group: RewardGroup) -> list[Outcome]:
        calls = (self._call(reward, group.only([place])) for place in range(len(group.samples)))
        return [outcome for (outcome,) in await asyncio.gather(*calls)]

    async def _call(self, reward: int, group: RewardGroup) -> list[Outcome]:
        try:
            if not self._traits[reward].is_async:
                return await self._call_exclusive(reward, group)
            async with self._shared_slots[reward]:
                with suppress(ProcessLost):
                    outcomes = await self._call_shared(reward, group)
                    if not outcomes[0].timed_out:
                        return outcomes
                # Any of the calls in that process may have ended it, or kept this one waiting.
                return await self._call_exclusive(reward, group)
        except ProcessLost as lost:
            outcome = lost.outcome
        except (BadInput, OSError) as error:
            outcome = Outcome(error=f"got no new process: {error}", is_at_fault=False)
        return [outcome] * len(group.samples)

    async def _call_exclusive(self, reward: int, group: RewardGroup) -> list[Outcome]:
        traits = self._traits[reward]
        seconds, grace = traits.limit_for(group), _GRACE_SECONDS if traits.is_async else 0
        async with self._exclusive_slots:
            self._idle = [process for process in self._idle if process.is_usable]
            process = self._idle.pop() if self._idle else await self._new_process(overlaps=False)
            try:
                outcomes = await process.call(Call(reward, group), seconds, grace)
            except asyncio.CancelledError:
                process.end()
                raise
            if outcomes[0].timed_out:
                await process.end()
            else:
                self._idle.append(process)
            return outcomes

    async def _call_shared(self, reward: int, group: RewardGroup) -> list[Outcome]:
        async with self._starting_shared:
            if self._shared is None or not self._shared.is_usable:
                self._shared = await self._new_process(overlaps=True)
            process = self._shared
        outcomes = await process.call(
            Call(reward, group), self._traits[reward].limit_for(group), _GRACE_SECONDS
        )
        # A cancelled call may have left threads or children running. Its process goes after its last call.
        if outcomes[0].timed_out and process is self._shared:
            self._shared = None
        if process is not self._shared and process.is_idle:
            await process.end()
        return outcomes

    async def _new_process(self, *, overlaps: bool) -> UserProcess:
        if self._is_closed:
            raise OSError("the pool is closed")
        setup, process = self._setup, UserProcess.spawn(_SERVER, self._setup.scoring.memory_gib)
        self._processes = [*(each for each in self._processes if not each.is_gone), process]
        self._traits = await process.load(
            Load(setup.rewards, context_of(setup), overlaps), "the rewards", setup.start_seconds
        )
        return process


def _has_failed(outcome: Outcome) -> bool:
    return outcome.applies and outcome.error is not None
