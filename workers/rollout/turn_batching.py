"""The transformers engine batches episodes' turns, which come one by one, and returns each as it ends.

Waiting turns join the running ones, whose KV cache is then computed again. To bound that cost, they join
only once they are as many as the running ones, or have waited for `_PATIENCE_TOKENS`.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from paceline.protocol.batch import Completion
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.workers.rollout.decoding import Decoding
from paceline.workers.rollout.engine import FinishedGroups

_PATIENCE_TOKENS = 32


@dataclass(eq=False)
class _Turn:
    group: GroupRequest  # with its own `max_new_tokens`
    request: SampleRequest
    result: asyncio.Future[tuple[int, list[Completion]]]
    samples: range = range(0)  # its places in the running `Decoding`


class TurnBatcher:
    def __init__(
        self,
        new_decoding: Callable[[SampleRequest], Decoding],
        advance: Callable[[Decoding], Awaitable[None]],
        most_samples: Callable[[int], int],
        *,
        pads: bool,
    ) -> None:
        """`most_samples` says how many samples of a length fit in the KV cache."""
        self._new_decoding, self._advance = new_decoding, advance
        self._most_samples, self._pads = most_samples, pads
        self._waiting: list[_Turn] = []
        self._running: list[_Turn] = []
        self._decoding: Decoding  # of the running turns
        self._task: asyncio.Task[None] | None = None

    async def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        turns = [_Turn(group, request, asyncio.Future()) for group in request.groups]
        self._waiting += turns
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        pending = {turn.result for turn in turns}
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            yield dict(result.result() for result in done)

    async def _run(self) -> None:
        waited = 0
        try:
            while self._running or self._waiting:
                if len(self._waiting) >= len(self._running) or waited >= _PATIENCE_TOKENS:
                    self._admit()
                    waited = 0
                await self._advance(self._decoding)
                self._return_finished()
                waited += bool(self._waiting)
        except Exception as error:
            for turn in self._running + self._waiting:
                turn.result.set_exception(error)
            self._running, self._waiting = [], []

    def _admit(self) -> None:
        if not (joining := self._take_joining()):
            return
        turns = self._running + joining
        decoding = self._new_decoding(
            turns[0].request.model_copy(update={"groups": [t.group for t in turns]})
        )
        if self._running:
            decoding.take_over(self._decoding, [sample for turn in self._running for sample in turn.samples])
        first = 0
        for turn in turns:
            turn.samples = range(first, first + len(turn.group.seeds))
            first = turn.samples.stop
        self._running, self._decoding = turns, decoding
        self._waiting = [turn for turn in self._waiting if not turn.samples]

    def _take_joining(self) -> list[_Turn]:
        """None passes the oldest waiting turn, so one that cannot join is the next to run."""
        first = (self._running or self._waiting)[0]
        if self._running and not (self._pads and self._are_alike(first, self._waiting[0])):
            return []
        turns: list[_Turn] = []
        samples = prompt = reply = 0
        for turn in self._running + [each for each in self._waiting if self._are_alike(first, each)]:
            samples += len(turn.group.seeds)
            prompt = max(prompt, len(turn.group.prompt_ids))
            reply = max(reply, turn.group.max_new_tokens or 0)
            if turns and samples > self._most_samples(prompt + reply):
                break
            turns.append(turn)
        return turns[len(self._running) :]

    def _are_alike(self, one: _Turn, other: _Turn) -> bool:
        if not self._pads and len(one.group.prompt_ids) != len(other.group.prompt_ids):
            return False
        return all(
            getattr(one.request, key) == getattr(other.request, key)
            for key in ("temperature", "top_k", "top_p", "wants_routes")
        )

    def _return_finished(self) -> None:
        unfinished = set(self._decoding.unfinished)
        for turn in self._running:
            if unfinished.isdisjoint(turn.samples):
                completions = [self._decoding.completions[sample] for sample in turn.samples]
                turn.result.set_result((turn.group.key, completions))
        self._running = [turn for turn in self._running if not turn.result.done()]
