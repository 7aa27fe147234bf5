"""The rollout engine on vLLM's async engine."""

import asyncio
import os
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineGenerateError

from paceline.protocol.batch import Completion
from paceline.protocol.messages import (
    BAN,
    SHARD_CHECKSUMS,
    GroupRequest,
    JoinSync,
    RolloutSetup,
    SampleRequest,
    ShardChecksum,
)
from paceline.workers.hf.config import config_folder, read_config
from paceline.workers.hf.files import model_folder
from paceline.workers.hf.modeling import is_language_model_only
from paceline.workers.hf.quantization import CONFIG_KEY
from paceline.workers.hf.routers import routed_layers, routes_dtype
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.vision.architectures import vlm_architecture_of
from paceline.workers.rollout.engine import PREFILL_TOKENS, FinishedGroups
from paceline.workers.rollout.vllm_engine.burst_check import (
    BURST_TOLERANCE,
    logprob_disagreement,
    route_disagreement,
    sample_disagreement,
)
from paceline.workers.rollout.vllm_engine.scheduler import BURST_TOKENS, IN_BURSTS, STOP_STRINGS
from paceline.workers.rollout.vllm_engine.visuals import multimodal_prompts
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.transfer import SyncError
from paceline.workers.sync.verification import PROBE_TOLERANCE

# CUDA graphs for decoding, without vLLM's compiler.
GPU_GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
_NO_REPLAY = ". To train without routing replay, set `rollout.routing_replay: false`"


def engine_arguments(setup: RolloutSetup) -> dict[str, Any]:
    own: dict[str, Any] = {
        "scheduler_cls": f"{__package__}.scheduler.RolloutScheduler",
        "worker_extension_cls": f"{__package__}.weight_loader.WeightLoader",
        "return_sampling_mask": setup.returns_sampling_masks,
        "enable_return_routed_experts": setup.returns_routes,
        "additional_config": {
            "stop_ids": setup.stop_ids,
            "stop_strings": setup.stop_strings,
            "banned_ids": setup.banned_ids,
        },
    }
    if setup.device == "cuda" and "FLASHINFER" not in (setup.vllm.attention_backend or ""):
        worker = "gpu_worker.GpuWorker" if setup.vllm.against_bursts else "burst_worker.BurstWorker"
        own["worker_cls"] = f"{__package__}.{worker}"
    given = setup.vllm.model_dump(exclude_none=True, exclude={"max_num_seqs", "max_num_batched_tokens"})
    if setup.device == "cpu":
        given.pop("enforce_eager", None)  # A CPU has no graphs to turn on.
    return stock_engine_arguments(setup) | given | own


def stock_engine_arguments(setup: RolloutSetup) -> dict[str, Any]:
    """Returns the arguments that need none of our classes, so that stock vLLM can take them too."""
    folder = model_folder(setup.model, with_weights=False)
    config = read_config(setup.model, folder)
    sequences = min(setup.max_sequences, setup.vllm.max_num_seqs or setup.max_sequences)
    prefill = setup.vllm.max_num_batched_tokens or PREFILL_TOKENS
    common = {
        "model": str(folder),
        "hf_config_path": config_folder(setup.model, folder),
        "config_format": "hf",  # Mistral's folders hold a second config, for other tensor names.
        "hf_overrides": _as_in_transformers,
        "language_model_only": is_language_model_only(config),
        "dtype": setup.precision,
        "load_format": "dummy",  # Even version 0 comes from the trainer, so the disk's weights never serve.
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # A model's own file may ask for top-p or a repetition penalty.
        "logprobs_mode": "processed_logprobs",  # after the temperature
        "tensor_parallel_size": setup.tensor,
        "distributed_executor_backend": "uni" if setup.tensor == 1 else "mp",
        "max_model_len": setup.max_length,
        "max_num_seqs": sequences,
        # It also sizes the encoder's cache, which must hold any one image or video.
        "max_num_batched_tokens": max(prefill, sequences, setup.largest_visual),
        "kv_cache_memory_bytes": setup.cache_bytes,
        "gpu_memory_utilization": 0.01,  # With the cache's size given, this is only a start-up check.
        "enable_prefix_caching": True,
        "scheduling_policy": "priority",
        "disable_log_stats": True,
    }
    if getattr(config.get_text_config(), "attn_temperature_tuning", False):  # Llama 4's
        common["override_generation_config"] = {"attn_temperature_tuning": True}  # Else it is off up to 32K.
    if vlm_architecture_of(config):
        # Its processor needs the tokenizer to size the encoder's cache. Its trial run would take huge images.
        common |= {"skip_tokenizer_init": False, "skip_mm_profiling": True}
        common["mm_device_do_normalize"] = False  # Else some models would normalise our pixels once more.
    if setup.device == "cpu":
        if getattr(config, "kv_lora_rank", None):
            common["attention_backend"] = "CPU_MLA"  # The one for AMX repacks weights, and refuses float32.
        return common | {"enforce_eager": True}
    return common | {
        "enable_sleep_mode": setup.can_sleep,
        "compilation_config": dict(GPU_GRAPHS),
        "moe_backend": "triton",  # The others reorder the experts' weights, which defeats verification.
        "gdn_prefill_backend": "triton",  # On Hopper it would need FlashInfer's compiled kernels.
    }


def _as_in_transformers(config: Any) -> Any:
    """vLLM calls this on its own copy of the config."""
    # It picks a class by this list. Where a config has none, it would build an embedding model.
    classes = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if config.model_type in classes:
        config.architectures = [classes[config.model_type]]
    for part in (config, text := config.get_text_config()):  # The weights arrive widened.
        vars(part).pop(CONFIG_KEY, None)
    rope = getattr(text, "rope_parameters", None) or {}
    if beta := rope.get("llama_4_scaling_beta"):  # For Ministral 3, vLLM reads this under Mistral's own name.
        start = rope["original_max_position_embeddings"]
        text.llama_4_scaling = {"beta": beta, "original_max_position_embeddings": start}
    if config.model_type == "qwen3_vl_moe":
        text.norm_topk_prob = True  # transformers always does so, and no longer saves the key.
    if config.model_type == "cohere2" and config.sliding_window:
        config.sliding_window -= 1  # vLLM widens this model's window by one.
    return config


def sampling_parameters(
    request: SampleRequest, seed: int, setup: RolloutSetup, in_bursts: bool, stop: tuple[str, ...] = ()
) -> SamplingParams:
    drawn = {"temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k}
    return SamplingParams(
        max_tokens=request.max_new_tokens,
        **(drawn if request.temperature else _greedy(setup)),
        seed=seed,
        stop_token_ids=setup.stop_ids,
        logit_bias=dict.fromkeys(setup.banned_ids, BAN) or None,
        ignore_eos=True,  # `stop_ids` alone decide, as for every rollout engine.
        logprobs=0,  # the sampled token's only
        flat_logprobs=True,
        detokenize=False,
        skip_clone=True,
        output_kind=RequestOutputKind.FINAL_ONLY,
        # A burst draws from all tokens.
        extra_args={IN_BURSTS: in_bursts and request.top_p == 1 and not request.top_k, STOP_STRINGS: stop},
    )


def _greedy(setup: RolloutSetup) -> dict[str, Any]:
    """An engine that returns sampling masks refuses a temperature of 0."""
    return {"temperature": 1, "top_k": 1} if setup.returns_sampling_masks else {"temperature": 0}


class VllmEngine:
    advice = ". If vLLM cannot serve this model, set `rollout.engine: transformers`"

    def __init__(self, setup: RolloutSetup, **engine_options: Any) -> None:
        self._setup = setup
        options = engine_arguments(setup) | engine_options
        arguments = AsyncEngineArgs(**options)
        try:
            self.llm = AsyncLLM.from_engine_args(arguments)
        except Exception as error:
            raise RuntimeError(f"vLLM did not start: {str(error).rstrip('. ')}{self.advice}") from error
        config = read_config(setup.model, Path(arguments.model))
        self._architecture = vlm_architecture_of(config)
        shape = ModelShape.of(config)
        self._may_flip_experts = setup.precision == "bfloat16" and bool(shape.experts)
        self._routed_layers, self._routes_dtype = routed_layers(shape), routes_dtype(shape)
        self._in_flight, self._paused = 0, False
        self._asleep: set[str] = set()  # vLLM's tags
        self._why_no_bursts = None if "worker_cls" in options else "bursts need a GPU"
        if setup.device == "cuda" and (key := setup.vllm.against_bursts):
            self._why_no_bursts = f"rollout.vllm.{key} is set"
        self._has_checked_decoding = False

    @property
    def is_dead(self) -> bool:
        return self.llm.errored

    @property
    def decoding(self) -> str:
        if self._why_no_bursts:
            return f"vLLM decodes one step at a time, because {self._why_no_bursts}"
        return "vLLM decodes in bursts"

    async def sample(self, request: SampleRequest) -> AsyncIterator[FinishedGroups]:
        pending = {asyncio.create_task(self._sample_group(request, group)) for group in request.groups}
        self._in_flight += 1
        try:
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                yield dict(task.result() for task in done)
        finally:
            self._in_flight -= 1
            for task in pending:
                task.cancel()

    async def join_sync(self, join: JoinSync) -> None:
        self._probe_ids = join.source.probe_ids
        await self.llm.collective_rpc("exit_with_process", args=(os.getpid(),))
        if not self._why_no_bursts:
            self._why_no_bursts = next(filter(None, await self.llm.collective_rpc("burst_refusal")), None)
        refusals = await self.llm.collective_rpc("join_sync", args=(join.model_dump_json(),))
        if refusal := next(filter(None, refusals), None):
            raise SyncError(refusal + self.advice)

    async def receive_weights(self, version: int, wake_cache: bool = True) -> list[ShardChecksum]:
        await self._wake({"weights", "kv_cache"} if wake_cache else {"weights"})
        self._version = version
        if self._in_flight:
            await self.pause()
        ranks = await self.llm.collective_rpc("receive_weights")
        if None in ranks:  # It stays paused, with parts of two versions, until the next sync.
            raise SyncAborted("another member of the weight-update group was lost")
        if not self._asleep:
            await self._start_over()
        return [shard for rank in ranks for shard in SHARD_CHECKSUMS.validate_json(rank)]

    async def wake_cache(self) -> None:
        if self._asleep:
            await self._wake({"kv_cache"})
            await self._start_over()

    async def probe(self, ids: list[int]) -> list[float]:
        """A paused engine resumes only once the probe is queued, or its samples could take every slot."""
        parameters = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, **_greedy(self._setup))
        parameters.output_kind = RequestOutputKind.FINAL_ONLY
        queued = await self.llm.add_request(uuid.uuid4().hex, tokens_input(ids), parameters, priority=-1)
        if self._paused:
            await self.llm.resume_generation()
            self._paused = False
        output: Any = await queued.get()
        scored = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
        prefilled = [logprobs[token].logprob for token, logprobs in scored]
        if not self._has_checked_decoding:
            await self._check_decoding(prefilled)
        if self._why_no_bursts:
            return prefilled
        tolerance = PROBE_TOLERANCE[self._setup.precision]
        if fault := logprob_disagreement(
            self._burst_probe, prefilled, tolerance, trims=self._may_flip_experts
        ):
            raise SyncError(f"with version {self._version}, {fault}")
        return self._burst_probe

    async def pause(self) -> None:
        self._paused = True
        await self.llm.pause_generation(mode="keep", clear_cache=False)

    async def sleep(self) -> None:
        await self.llm.sleep(level=2)
        self._asleep = {"weights", "kv_cache"}

    async def close(self) -> None:
        self.llm.shutdown()

    async def _wake(self, tags: set[str]) -> None:
        if tags := tags & self._asleep:
            await self.llm.wake_up(None if len(tags) > 1 else list(tags))  # None wakes all.
            self._asleep -= tags

    async def _start_over(self) -> None:
        # Running requests start their caches over too, so each token comes from one version alone.
        if not await self.llm.reset_prefix_cache(reset_running_requests=self._paused):
            raise RuntimeError("vLLM kept keys and values that older weights computed")
        if self._architecture:
            await self.llm.reset_encoder_cache()
        if not self._why_no_bursts:  # This probe needs an empty KV cache, which it finds only now.
            self._burst_probe, *_ = await self.llm.collective_rpc("score_in_bursts", args=(self._probe_ids,))
        await self.llm.update_weight_version(str(self._version))

    async def _check_decoding(self, prefilled_probe: list[float]) -> None:
        """This is the start-up check. It needs real weights, as vLLM's dummy ones would hide a fault."""
        if not self._why_no_bursts:
            self._why_no_bursts = await self._burst_disagreement(prefilled_probe)
            if self._why_no_bursts:
                await self.llm.collective_rpc("give_up_bursts")
        if self._why_no_bursts and (fault := await self._route_disagreement(in_bursts=False)):
            raise SyncError(fault + _NO_REPLAY)
        self._has_checked_decoding = True

    async def _burst_disagreement(self, prefilled_probe: list[float]) -> str | None:
        tolerance = BURST_TOLERANCE[self._setup.precision]

        async def samples(in_bursts: bool) -> list[Completion]:
            return [self._completion(each.outputs[0]) for each in await self._trial_group(in_bursts)]

        return (
            logprob_disagreement(self._burst_probe, prefilled_probe, tolerance)
            or sample_disagreement(await samples(True), await samples(False), tolerance)
            or await self._route_disagreement(in_bursts=True)
        )

    async def _route_disagreement(self, in_bursts: bool) -> str | None:
        """Decoding runs in CUDA graphs, where a route that goes unrecorded would raise no error."""
        if not self._setup.returns_routes:
            return None
        decoded, prefilled = [], []
        for trial in await self._trial_group(in_bursts):
            prompt, (sample,) = trial.prompt_token_ids, trial.outputs
            ids = [*prompt, *sample.token_ids[:-1]]
            parameters = SamplingParams(
                max_tokens=1, detokenize=False, skip_reading_prefix_cache=True, **_greedy(self._setup)
            )
            (again,) = (await self._generate(tokens_input(ids), parameters)).outputs
            decoded.append(self._routes(sample, len(prompt))[len(prompt) :])
            prefilled.append(self._routes(again, len(ids))[len(prompt) :])
        return route_disagreement(np.concatenate(decoded), np.concatenate(prefilled))

    async def _trial_group(self, in_bursts: bool) -> list[Any]:
        setup = self._setup
        prompt = self._probe_ids[: setup.max_length // 2]
        tokens = min(BURST_TOKENS + 4, setup.max_length - len(prompt))
        top_k = 50 if setup.returns_sampling_masks else 0  # Such an engine refuses to draw from all tokens.
        request = SampleRequest(groups=[], max_new_tokens=tokens, temperature=0.9, top_k=top_k)
        group = [sampling_parameters(request, seed, setup, in_bursts) for seed in range(4)]
        return await asyncio.gather(*(self._generate(tokens_input(prompt), each) for each in group))

    async def _sample_group(
        self, request: SampleRequest, group: GroupRequest
    ) -> tuple[int, list[Completion]]:
        if group.max_new_tokens:
            request = request.model_copy(update={"max_new_tokens": group.max_new_tokens})
        setup, ids = self._setup, list(group.prompt_ids)
        whole = bare = tokens_input(ids)
        if self._architecture and group.visuals:
            dtype = getattr(torch, setup.precision)
            whole, bare = multimodal_prompts(self._architecture, ids, group.visuals, dtype)

        wants_routes = setup.returns_routes and request.wants_routes

        async def sample(prompt: Any, seed: int, is_first: bool) -> Completion:
            parameters = sampling_parameters(request, seed, setup, not self._why_no_bursts, group.stop)
            routed = len(group.prompt_ids) - group.routes_from if wants_routes and is_first else 0
            if setup.returns_routes:
                parameters.routed_experts_prompt_start = len(group.prompt_ids) - routed
            (output,) = (await self._generate(prompt, parameters, request.priority)).outputs
            if prompt is not whole and output.finish_reason == "error":  # vLLM has dropped the pixels.
                return await sample(whole, seed, is_first)
            completion = self._completion(output)
            return completion._replace(routes=self._routes(output, routed)) if wants_routes else completion

        completions = await asyncio.gather(
            *(sample(bare if i else whole, seed, not i) for i, seed in enumerate(group.seeds))
        )
        return group.key, completions

    async def _generate(self, prompt: Any, parameters: SamplingParams, priority: int = 0) -> Any:
        outputs = self.llm.generate(prompt, parameters, uuid.uuid4().hex, priority=priority)
        try:
            return [output async for output in outputs][-1]
        except EngineGenerateError as error:  # It has no text, and Ray does not carry an error's cause.
            raise RuntimeError(f"vLLM failed a request: {error.__cause__!r}") from error

    def _routes(self, output: Any, prompt_tokens: int) -> np.ndarray:
        """`prompt_tokens` is how many of the prompt's were asked for."""
        routes, expected = output.routed_experts, prompt_tokens + len(output.token_ids) - 1
        if (given := None if routes is None else len(routes)) != expected:
            raise RuntimeError(f"vLLM gave the experts of {given} tokens, and not of {expected}{_NO_REPLAY}")
        return routes.take(self._routed_layers, 1).astype(self._routes_dtype)

    def _completion(self, output: Any) -> Completion:
        ids = list(output.token_ids)
        if output.finish_reason not in ("stop", "length") or output.logprobs.token_ids != ids:
            raise RuntimeError(f"vLLM ended a request with '{output.finish_reason}', or left out log-probs")
        versions = [int(span.version) for span in output.weight_versions for _ in range(span.start, span.end)]
        masks = None
        if self._setup.returns_sampling_masks:
            masks = [np.array(mask, np.int32) for mask in output.sampling_mask.token_ids]
            if len(masks) != len(ids):
                raise RuntimeError(f"vLLM gave {len(masks)} sampling masks for {len(ids)} tokens")
        return Completion(ids, output.logprobs.logprobs, versions, output.finish_reason == "length", masks)
