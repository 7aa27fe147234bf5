"""An engine that pauses for the trainer would start its rollout batches together, and so end them together.

One step would then sample for all of them. Pacing keeps them apart: a step whose batch is ready early samples
on for its share of a batch's time. The GPU never idles for it, but each sync has more KV cache to recompute.
"""

import asyncio
from collections.abc import Sequence


class Pacer:
    def __init__(self, max_staleness: int) -> None:
        self._steps = max_staleness + 1  # over which a batch may be sampled
        self._seconds: dict[asyncio.Task[None], float] = {}  # that earlier steps have sampled each batch for

    async def sample(self, batches: Sequence[asyncio.Task[None]]) -> None:
        """Wait for the first batch, and then for the others until the step has had its share of time."""
        now = asyncio.get_running_loop().time
        started, running = now(), [batch for batch in batches[1:] if not batch.done()]
        await batches[0]
        waited = now() - started
        share = (self._seconds.pop(batches[0], 0.0) + waited) / self._steps
        if running and share > waited:
            await asyncio.wait(running, timeout=share - waited)
        for batch in running:
            self._seconds[batch] = self._seconds.get(batch, 0.0) + now() - started
