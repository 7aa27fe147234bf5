"""The turns of a rollout batch's episodes are gathered into requests to the rollout service."""

import asyncio
from collections import Counter
from typing import Protocol

from paceline.protocol.batch import Completion
from paceline.protocol.messages import GroupRequest, SampleRequest, Sampling
from paceline.services.controller.rollout.service import Affinity, OnGroup
from paceline.services.controller.rollout.trajectory import trajectories_of

_GATHERING_SECONDS = 0.002
_KEYS_PER_EPISODE = 2**32


class TurnSource(Protocol):
    """This is the rollout service, or a scripted model."""

    async def generate(self, request: SampleRequest, on_group: OnGroup, affinity: Affinity) -> None: ...


class TurnQueue:
    """Which turns are sampled together changes their last bits. A deterministic job therefore gives
    `lockstep`, the most episodes in flight, and each request waits for a turn of every one."""

    def __init__(
        self, rollout: TurnSource, sampling: Sampling, group_size: int, episodes: int, lockstep: int | None
    ) -> None:
        self._rollout, self.sampling = rollout, sampling
        self._affinity = Affinity(group_size * _KEYS_PER_EPISODE)
        self._unfinished, self._lockstep = episodes, lockstep
        self._turns = Counter[int]()  # by episode
        self._waiting: list[GroupRequest] = []
        self._replies: dict[int, asyncio.Future[list[Completion]]] = {}
        self._requests: set[asyncio.Task[None]] = set()
        self._is_gathering = self._is_cancelled = False
        # An agent would take the rollout service's failure for its own, so it goes past the episodes.
        self.failure: asyncio.Future[Exception] = asyncio.Future()

    async def sample(self, episode: int, turn: GroupRequest) -> list[Completion]:
        if self._is_cancelled:
            raise asyncio.CancelledError
        key = episode * _KEYS_PER_EPISODE + self._turns[episode]
        self._turns[episode] += 1
        self._replies[key] = reply = asyncio.get_running_loop().create_future()
        self._waiting.append(turn.model_copy(update={"key": key}))
        self._send_if_due()
        return await reply

    def end_episode(self) -> None:
        self._unfinished -= 1
        self._send_if_due()

    def cancel(self) -> None:
        self._is_cancelled = True
        for request in self._requests:
            request.cancel()
        for reply in self._replies.values():
            reply.cancel()

    def _send_if_due(self) -> None:
        needed = min(self._unfinished, self._lockstep) if self._lockstep else 1
        if self._waiting and len(self._waiting) >= needed and not self._is_gathering:
            self._is_gathering = True
            self._requests.add(request := asyncio.create_task(self._send()))
            request.add_done_callback(self._requests.discard)

    async def _send(self) -> None:
        await asyncio.sleep(_GATHERING_SECONDS)
        turns = sorted(self._waiting, key=lambda turn: turn.key)
        self._waiting, self._is_gathering = [], False
        longest = max(turn.max_new_tokens or 1 for turn in turns)
        settings = dict(self.sampling) | {"max_new_tokens": longest}
        try:
            request = SampleRequest(groups=turns, are_turns=True, **settings)
            await self._rollout.generate(request, self._on_turn, self._affinity)
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)

    def _on_turn(self, key: int, choices: list[Completion]) -> None:
        if not (reply := self._replies.pop(key)).cancelled():
            routed = trajectories_of([], choices)  # Each choice then has the routes of the prompt too.
            reply.set_result([each.branches[0].as_completion(each.truncated) for each in routed])
