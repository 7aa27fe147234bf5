"""The interface of a rollout engine, which vLLM and the transformers fallback both implement."""

from collections.abc import AsyncIterator
from typing import Protocol

from paceline.protocol.batch import Completion
from paceline.protocol.messages import JoinSync, SampleRequest, ShardChecksum

FinishedGroups = dict[int, list[Completion]]  # by the request's key
PREFILL_TOKENS = 8192  # that vLLM computes at once


class RolloutEngine(Protocol):
    advice: str  # ends the message when its first weights fail verification

    @property
    def is_dead(self) -> bool:
        """It is true once a process that the engine started has ended."""

    @property
    def decoding(self) -> str | None:
        """An engine with two ways to decode says which it takes, and why. The first probe settles it."""

    def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        """Yields groups as they finish. The token that stops a sample is kept, and none is added."""

    async def join_sync(self, join: JoinSync) -> None: ...

    async def receive_weights(self, version: int, wake_cache: bool = True) -> list[ShardChecksum]:
        """Load the next sync, forget all that older weights computed, and read checksums from the model.

        Requests in flight go on under the new weights.
        """

    async def wake_cache(self) -> None:
        """Finish a `receive_weights` that left the KV cache asleep. Until then nothing can run."""

    async def probe(self, ids: list[int]) -> list[float]:
        """Return the log-probs of `ids[1:]`, computed by the same path that samples."""

    async def pause(self) -> None:
        """Hold all requests, new ones too, until the next `receive_weights`."""

    async def sleep(self) -> None:
        """Give up GPU memory, weights included, until the next `receive_weights`."""

    async def close(self) -> None: ...
