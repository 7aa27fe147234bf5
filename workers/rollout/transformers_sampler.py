"""The sampler for machines without vLLM."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from protocol.batch import Batch
from protocol.messages import GroupRequest, JoinSync, SampleRequest, SamplerSetup, ShardChecksum
from workers.model_files import model_folder
from workers.model_shape import ModelShape
from workers.rollout.decoding import Decoding
from workers.rollout.sampler import FinishedGroups
from workers.sync.checksums import shard_checksums
from workers.sync.transfer import WeightReceiver

Result = TypeVar("Result")


class TransformersSampler:
    def __init__(self, setup: SamplerSetup) -> None:
        disable_progress_bar()
        self._setup = setup
        self._dtype: torch.dtype = getattr(torch, setup.precision)
        self.model = AutoModelForCausalLM.from_pretrained(model_folder(setup.model), dtype=self._dtype)
        self.model.to(setup.device).requires_grad_(False)
        self._version = 0
        # All work on the model takes turns on one thread, so a sync falls between two tokens.
        self._thread = ThreadPoolExecutor(1)
        self._cache_in_use = asyncio.Lock()

    async def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        for groups in self._fitting_the_cache(request):
            async with self._cache_in_use:
                finished = await self._decode(request.model_copy(update={"groups": groups}))
            yield finished

    async def join_sync(self, join: JoinSync) -> None:
        names = [name for name, _ in self.model.named_parameters()]
        self._receiver = await self._run(
            lambda: WeightReceiver(join.link, self.model.device, join.first_receiver, names)
        )

    async def receive_weights(self, version: int) -> list[ShardChecksum]:
        def receive() -> list[ShardChecksum]:
            parameters = dict(self.model.named_parameters(remove_duplicate=False))
            for tensors in self._receiver.receive():
                for name, tensor in tensors:
                    parameters[name].copy_(tensor)
            self._version = version
            return shard_checksums([(name, tensor, (0, 0)) for name, tensor in parameters.items()])

        return await self._run(receive)

    async def probe(self, ids: list[int]) -> list[float]:
        def score() -> list[float]:
            tokens = torch.tensor([ids], device=self.model.device)
            logprobs = self.model(tokens[:, :-1], use_cache=False).logits.float().log_softmax(2)
            return logprobs.gather(2, tokens[:, 1:, None]).flatten().tolist()

        return await self._run(score)

    async def sleep(self) -> None:
        """It holds no cache between requests, so the allocator's spare blocks are all that it can give."""
        await self._run(torch.cuda.empty_cache)

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _decode(self, request: SampleRequest) -> FinishedGroups:
        decoding = Decoding(self.model, request, set(self._setup.stop_ids))
        while decoding.unfinished:
            await self._run(lambda: decoding.advance(self._version))
        completions = iter(decoding.completions)
        return {
            group.key: Batch.of_group(group.prompt_ids, list(islice(completions, len(group.seeds))))
            for group in request.groups
        }

    def _fitting_the_cache(self, request: SampleRequest) -> Iterator[list[GroupRequest]]:
        tokens = self._setup.cache_bytes // (
            ModelShape.of(self.model.config).cache_values * self._dtype.itemsize
        )
        length = max(len(group.prompt_ids) for group in request.groups) + request.max_new_tokens
        samples = min(self._setup.max_sequences, tokens // length)
        count = max(1, samples // max(len(group.seeds) for group in request.groups))
        return (request.groups[first : first + count] for first in range(0, len(request.groups), count))

    async def _run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
