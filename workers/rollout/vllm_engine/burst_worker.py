"""vLLM's GPU worker, which hands the scheduler's bursts to a `BurstDecoder`."""

from copy import copy
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.utils import torch_utils
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from paceline.workers.rollout.vllm_engine.burst_decoder import BurstDecoder
from paceline.workers.rollout.vllm_engine.burst_layers import why_not_in_bursts
from paceline.workers.rollout.vllm_engine.burst_routes import BurstRoutes
from paceline.workers.rollout.vllm_engine.draw_kernels import BurstState
from paceline.workers.rollout.vllm_engine.gpu_worker import GpuWorker
from paceline.workers.rollout.vllm_engine.scheduler import BurstOutput

logger = init_logger("vllm.paceline")  # vLLM prints only its own loggers.


class BurstWorker(GpuWorker):
    """vLLM's own decoding graphs would go unused, so they are captured only once bursts are ruled out."""

    _scheduled: BurstOutput | None = None

    def compile_or_warm_up_model(self) -> Any:
        runner = self.model_runner
        self._capture_ordinary_graphs, runner.capture_model = runner.capture_model, self._capture_graphs
        return super().compile_or_warm_up_model()

    def burst_refusal(self) -> str | None:
        return self._refusal

    def give_up_bursts(self) -> None:
        self._capture_ordinary_graphs()

    @torch.inference_mode()
    def score_in_bursts(self, ids: list[int]) -> list[float]:
        return self._decoder.score(ids)

    def execute_model(self, scheduler_output: Any) -> Any:
        if not isinstance(scheduler_output, BurstOutput):
            return super().execute_model(scheduler_output)
        # Given no tokens, the model runner only drops finished requests and notes new blocks.
        without_tokens = copy(scheduler_output)
        without_tokens.total_num_scheduled_tokens = 0
        super().execute_model(without_tokens)
        self._scheduled = scheduler_output
        return None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        scheduled, self._scheduled = self._scheduled, None
        if scheduled is None:
            return super().sample_tokens(grammar_output)
        runner, request_ids = self.model_runner, scheduled.scheduled_cached_reqs.req_ids
        requests, sampling = runner.req_states, runner.sampler.sampling_states
        indices = np.array([requests.req_id_to_index[request_id] for request_id in request_ids])
        slots = torch_utils.async_tensor_h2d(indices, device=self.device)
        routes = BurstRoutes(runner.aux_output_connector, request_ids, scheduled.burst)
        mrope = getattr(runner.model_state, "rope_state", None)
        rows = self._decoder.decode(
            scheduled.burst,
            slots,
            requests.last_sampled_tokens[slots, 0],
            sampling.seeds.np[indices],
            sampling.temperature.np[indices],
            mrope.prefill_delta.np[indices] if mrope else 0,
            routes.keep_step,
        )
        # The runner takes rejected tokens from its count of computed ones, so a negative number adds to it.
        drawn = rows.drawn.int()
        runner.postprocess_sampled(slots, rows.ids, num_sampled=drawn, num_rejected=-drawn)
        return _BurstResult(request_ids, rows, routes)

    def _capture_graphs(self) -> int:
        """Stands in for the runner's `capture_model`, whose result is only logged."""
        self._refusal = why_not_in_bursts(self.model_runner) or self._start_decoder()
        return self._capture_ordinary_graphs() if self._refusal else 0

    @torch.inference_mode()
    def _start_decoder(self) -> str | None:
        own = self.vllm_config.additional_config
        try:
            self._decoder = BurstDecoder(self.model_runner, own["stop_ids"], own["banned_ids"])
        except Exception as error:  # Any of vLLM's models, on any GPU, may come here.
            logger.exception("Could not prepare decoding in bursts")
            return f"preparing bursts failed with {type(error).__name__}, as the replica's log shows"
        return None


class _BurstResult(AsyncModelRunnerOutput):
    """Its copies are queued at once, before the next burst overwrites the rows."""

    def __init__(self, request_ids: list[str], rows: BurstState, routes: BurstRoutes) -> None:
        self._request_ids, self._routes = request_ids, routes
        routes.start_copy(rows.drawn)
        self._copies = [
            each.to("cpu", non_blocking=True, copy=True) for each in (rows.ids, rows.logprobs, rows.drawn)
        ]
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record()

    def get_output(self) -> ModelRunnerOutput:
        self._copied.synchronize()
        ids, logprobs, drawn = (each.numpy() for each in self._copies)
        starts = list(range(0, ids.size + 1, ids.shape[1]))
        ranks = np.zeros(ids.size, np.int32)  # Nothing reads them.
        return ModelRunnerOutput(
            req_ids=self._request_ids,
            req_id_to_index={request_id: row for row, request_id in enumerate(self._request_ids)},
            sampled_token_ids=[row[:count] for row, count in zip(ids.tolist(), drawn.tolist(), strict=True)],
            logprobs=LogprobsLists(ids.reshape(-1, 1), logprobs.reshape(-1, 1), ranks, starts),
            aux_output_connector_output=self._routes.output(),
        )
