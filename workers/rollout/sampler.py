"""The interface that vLLM and the transformers fallback both stand behind."""

from collections.abc import AsyncIterator
from typing import Protocol

from protocol.batch import Batch
from protocol.messages import JoinSync, SampleRequest, ShardChecksum

FinishedGroups = dict[int, Batch]  # by the request's key


class Sampler(Protocol):
    def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        """Groups as they finish. Ids stay as sampled: a stop token is kept, and none is added."""

    async def join_sync(self, join: JoinSync) -> None: ...

    async def receive_weights(self, version: int) -> list[ShardChecksum]:
        """Load the next sync, forget all that older weights computed, and read checksums from the model.

        Requests in flight go on under the new weights.
        """

    async def probe(self, ids: list[int]) -> list[float]:
        """Log-probs of `ids[1:]`, by the same path that samples."""

    async def sleep(self) -> None:
        """Give up GPU memory, weights included, until the next `receive_weights`."""

    async def close(self) -> None: ...
