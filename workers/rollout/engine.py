"""The interface that vLLM and the transformers fallback both stand behind."""

from collections.abc import AsyncIterator
from typing import Protocol

from paceline.protocol.batch import Batch
from paceline.protocol.messages import JoinSync, SampleRequest, ShardChecksum

FinishedGroups = dict[int, Batch]  # by the request's key
PREFILL_TOKENS = 8192  # that vLLM computes at once


class RolloutEngine(Protocol):
    advice: str  # ends the message when its first weights cannot be proven

    @property
    def is_dead(self) -> bool:
        """Whether a process of its own has ended."""

    @property
    def decoding(self) -> str | None:
        """Where the engine has two ways to decode: which it takes, and why. Final after the first probe."""

    def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        """Groups as they finish. Ids stay as sampled: the token that stops one is kept, none is added."""

    async def join_sync(self, join: JoinSync) -> None: ...

    async def receive_weights(self, version: int, wake_cache: bool = True) -> list[ShardChecksum]:
        """Load the next sync, forget all that older weights computed, and read checksums from the model.

        Requests in flight go on under the new weights.
        """

    async def wake_cache(self) -> None:
        """Finish a `receive_weights` that left the cache asleep. Until then nothing can run."""

    async def probe(self, ids: list[int]) -> list[float]:
        """Log-probs of `ids[1:]`, by the same path that samples."""

    async def sleep(self) -> None:
        """Give up GPU memory, weights included, until the next `receive_weights`."""

    async def close(self) -> None: ...
