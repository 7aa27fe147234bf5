"""The rollout engine for machines without vLLM, and for models that it cannot serve."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from transformers.initialization import no_init_weights

from paceline.protocol.messages import GroupRequest, JoinSync, RolloutSetup, SampleRequest, ShardChecksum
from paceline.workers.hf.config import read_config
from paceline.workers.hf.files import model_folder
from paceline.workers.hf.modeling import from_config
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.stored_tensors import stored_tensors
from paceline.workers.hf.vision.architectures import vlm_architecture_of
from paceline.workers.rollout.decoding import Decoding, tolerates_padding
from paceline.workers.rollout.engine import FinishedGroups
from paceline.workers.rollout.route_recorder import RouteRecorder
from paceline.workers.rollout.stop_strings import StopStrings
from paceline.workers.rollout.turn_batching import TurnBatcher
from paceline.workers.rollout.vision_decoding import VisionDecoding
from paceline.workers.sync.checksums import shard_checksums
from paceline.workers.sync.transfer import WeightReceiver

Result = TypeVar("Result")
_FEW_ROWS = 64


def blank_model(config: Any, dtype: torch.dtype, device: str) -> Any:
    """Even version 0 comes from the trainer, so its weights are neither read nor initialized."""
    # PyTorch's fused attention drops a cap on the scores without a word.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    with torch.device(device), no_init_weights():
        model = from_config(config, dtype=dtype, attn_implementation=attention)
    model.tie_weights()
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_delicate = any(part in name for part in model._keep_in_fp32_modules_strict or ())
        tensor.data = torch.zeros_like(tensor, dtype=torch.float32 if is_delicate else None)
    for module in model.modules():
        if type(module) is torch.nn.Linear and device == "cpu" and dtype == torch.float32:
            module.forward = partial(_cpu_linear, module)  # type: ignore[method-assign]
    return model.eval().requires_grad_(False)


def _cpu_linear(linear: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """For the few rows of a decoding step, MKL is 1.4 to 4 times as fast with the weight on the left."""
    rows = inputs.reshape(-1, linear.in_features)
    if len(rows) > _FEW_ROWS:
        return torch.nn.functional.linear(inputs, linear.weight, linear.bias)
    outputs = (linear.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], linear.out_features)
    return outputs if linear.bias is None else outputs.add_(linear.bias)


class TransformersEngine:
    advice = ""
    is_dead = False
    decoding = None

    def __init__(self, setup: RolloutSetup) -> None:
        self._setup = setup
        self._dtype: torch.dtype = getattr(torch, setup.precision)
        folder = model_folder(setup.model)
        config = read_config(setup.model, folder)
        self._shape = ModelShape.of(config)
        self._stored = stored_tensors(folder, config)
        self.model = blank_model(config, self._dtype, setup.device)
        self._recorder = RouteRecorder(self.model, self._shape) if setup.returns_routes else None
        self._architecture = architecture = vlm_architecture_of(config)
        self._pads = tolerates_padding(
            self.model.get_submodule(architecture.language_model if architecture else "")
        )
        self._stop_strings = StopStrings(folder, setup.stop_strings)
        self._version = 0
        # All work on the model takes turns on one thread, so a sync falls between two tokens.
        self._thread = ThreadPoolExecutor(1)
        self._cache_in_use = asyncio.Lock()
        self._may_decode = asyncio.Event()  # An aborted sync leaves parts of two versions.
        self._receiver: WeightReceiver | None = None
        self._turns = TurnBatcher(self._new_decoding, self._advance, self._most_samples, pads=self._pads)

    async def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        if request.are_turns:
            async for finished in self._turns.sample(request):
                yield finished
            return
        for groups in self._fitting_the_cache(request):
            async with self._cache_in_use:
                finished = await self._decode(request.model_copy(update={"groups": groups}))
            yield finished

    async def join_sync(self, join: JoinSync) -> None:
        names = [stored.name for stored in self._stored]
        if self._receiver:
            self._receiver.close()
        self._receiver = await self._run(
            lambda: WeightReceiver(join.source, self.model.device, join.first_receiver, names)
        )

    async def receive_weights(self, version: int, wake_cache: bool = True) -> list[ShardChecksum]:
        def receive() -> list[ShardChecksum]:
            assert self._receiver, "join_sync comes first"
            state = self.model.state_dict()
            views = {stored.name: stored.of(state[stored.tensor]) for stored in self._stored}
            for tensors in self._receiver.receive():
                for name, tensor in tensors:
                    views[name].copy_(tensor)
            self._version = version
            if self._shape.tied:
                views[self._shape.head] = state[self._shape.head]
            return shard_checksums([(name, tensor, (0, 0)) for name, tensor in views.items()])

        self._may_decode.clear()
        shards = await self._run(receive)
        self._may_decode.set()
        return shards

    async def wake_cache(self) -> None:
        """There is nothing to wake, as each request makes its own KV cache."""

    async def probe(self, ids: list[int]) -> list[float]:
        def score() -> list[float]:
            tokens = torch.tensor([ids], device=self.model.device)
            logprobs = self.model(tokens[:, :-1], use_cache=False).logits.float().log_softmax(2)
            return logprobs.gather(2, tokens[:, 1:, None]).flatten().tolist()

        return await self._run(score)

    async def pause(self) -> None:
        self._may_decode.clear()

    async def sleep(self) -> None:
        """It holds no cache between requests, so the allocator's spare blocks are all that it can give."""
        await self._run(torch.cuda.empty_cache)

    async def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _new_decoding(self, request: SampleRequest) -> Decoding:
        given = self.model, request, set(self._setup.stop_ids), self._stop_strings, self._setup.banned_ids
        return VisionDecoding(*given, self._architecture) if self._architecture else Decoding(*given)

    async def _advance(self, decoding: Decoding) -> None:
        while not self._may_decode.is_set():
            await self._may_decode.wait()
        await self._run(lambda: decoding.advance(self._version, self._recorder))

    async def _decode(self, request: SampleRequest) -> FinishedGroups:
        decoding = self._new_decoding(request)
        while decoding.unfinished:
            await self._advance(decoding)
        completions = iter(decoding.completions)
        return {group.key: list(islice(completions, len(group.seeds))) for group in request.groups}

    def _most_samples(self, length: int) -> int:
        tokens = self._setup.cache_bytes // max(1, self._shape.kv_cache_values * self._dtype.itemsize)
        return min(self._setup.max_sequences, tokens // length)

    def _fitting_the_cache(self, request: SampleRequest) -> Iterator[list[GroupRequest]]:
        length = max(len(group.prompt_ids) for group in request.groups) + request.max_new_tokens
        count = max(1, self._most_samples(length) // max(len(group.seeds) for group in request.groups))
        alike: dict[int, list[GroupRequest]] = {}
        for group in request.groups:
            alike.setdefault(0 if self._pads else len(group.prompt_ids), []).append(group)
        for groups in alike.values():
            yield from (groups[first : first + count] for first in range(0, len(groups), count))

    async def _run(self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
