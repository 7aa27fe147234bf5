"""Reference log-probs for groups as they finish."""

import asyncio

from protocol.batch import Batch, Scores
from services.controller.actor_group import ActorGroup
from workers.actors.model_actors import RankActor


class ReferenceQueue:
    """Groups that finish while the reference is busy go together in its next call.

    Under LoRA, `ranks` are the trainer's, which answer the same call.
    """

    def __init__(self, ranks: ActorGroup) -> None:
        self._ranks = ranks
        self._waiting: list[Batch] = []
        self._turn = asyncio.Lock()  # Ranks must meet their calls in one order.

    async def score(self, group: Batch) -> None:
        """Fills in its `reference_logprob`."""
        self._waiting.append(group)
        await asyncio.sleep(0)  # Groups that finished together get in line together.
        async with self._turn:
            batches, self._waiting = self._waiting, []
            if not batches:
                return
            scores: Scores = (await self._ranks.call(RankActor.score, Batch.joined(batches)))[0]
            logprobs = scores.logprob.split([len(batch.tokens) for batch in batches])
            for batch, logprob in zip(batches, logprobs, strict=True):
                batch.tokens.reference_logprob = logprob
