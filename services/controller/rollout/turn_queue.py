"""Gathering episodes' next turns into requests to the samplers."""

import asyncio

from paceline.protocol.batch import Batch
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.services.controller.rollout.router import Homes, RolloutPool

_GATHERING_SECONDS = 0.002


class TurnQueue:
    """`in_step` holds each request until every live episode waits, for a sampler that batches no others."""

    def __init__(
        self, pool: RolloutPool, temperature: float, homes: Homes, episodes: int, *, in_step: bool
    ) -> None:
        self._pool, self._temperature, self._homes = pool, temperature, homes
        self._live, self._in_step = episodes, in_step
        self._waiting: list[GroupRequest] = []
        self._replies: dict[int, asyncio.Future[Batch]] = {}
        self._requests: set[asyncio.Task[None]] = set()

    async def sample(self, turn: GroupRequest) -> Batch:
        self._replies[turn.key] = reply = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._send_if_due()
        return await reply

    def leave(self) -> None:
        """An episode has ended."""
        self._live -= 1
        if self._in_step:
            self._send_if_due()

    def cancel(self) -> None:
        for request in self._requests:
            request.cancel()

    def _send_if_due(self) -> None:
        if self._waiting and len(self._waiting) == (self._live if self._in_step else 1):
            self._requests.add(request := asyncio.create_task(self._send()))
            request.add_done_callback(self._requests.discard)

    async def _send(self) -> None:
        await asyncio.sleep(_GATHERING_SECONDS)
        turns, self._waiting = sorted(self._waiting, key=lambda turn: turn.key), []
        replies = {turn.key: self._replies.pop(turn.key) for turn in turns}
        most = max(turn.max_new_tokens or 1 for turn in turns)
        request = SampleRequest(groups=turns, max_new_tokens=most, temperature=self._temperature)
        try:
            await self._pool.sample(
                request, lambda key, batch: replies.pop(key).set_result(batch), self._homes
            )
        except Exception as error:
            for reply in replies.values():
                if not reply.done():
                    reply.set_exception(error)
