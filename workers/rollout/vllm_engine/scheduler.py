"""vLLM's scheduler, which here also ends samples at stop strings, and lengthens decoding steps to bursts."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.request import Request, RequestStatus

from paceline.workers.rollout.stop_strings import StopStrings
from paceline.workers.rollout.vllm_engine.attention_plan import Prefix

# Longer bursts spare the host. Shorter ones let new requests in sooner, and drop finished rows sooner.
BURST_TOKENS = 8
# A step that admits requests has no graph, and gives each running one a single token. Where requests keep
# arriving, as the turns of episodes do, a few therefore wait for so many bursts, and then enter together.
_BURSTS_BETWEEN_ADMISSIONS = 2
_FEW_ARRIVALS = 0.25  # of the running requests
# These are keys of a request's `extra_args`: whether it may decode in bursts, and its own stop strings.
IN_BURSTS, STOP_STRINGS = "bursts", "stop_strings"


class Burst(NamedTuple):
    """Each list has an entry for each request."""

    positions: list[int]  # of its last token, which has yet to pass through the model
    lengths: list[int]  # tokens to draw, unless a stop token comes first
    prefixes: list[Prefix | None]


@dataclass
class BurstOutput(SchedulerOutput):
    burst: Burst = field(kw_only=True)  # in the order of `scheduled_cached_reqs`


def _extra(request: Request, key: str) -> Any:
    return (request.sampling_params.extra_args or {}).get(key)


class RolloutScheduler(AsyncScheduler):
    """Its base class also serves an engine that runs one step at a time, as on a CPU."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = self.vllm_config
        self._stop_strings = StopStrings(config.model_config.model, config.additional_config["stop_strings"])
        specs = [group.kv_cache_spec for group in self.kv_cache_config.kv_cache_groups]
        self._prefix_group = next((i for i, spec in enumerate(specs) if type(spec) is FullAttentionSpec), 0)
        self._bursts_in_a_row = 0

    def schedule(self, *arguments: Any, **options: Any) -> SchedulerOutput:
        """A step in which every request only decodes becomes a burst."""
        may_burst = bool(self.running) and all(
            _extra(request, IN_BURSTS) and not request.is_prefill_chunk for request in self.running
        )
        self.num_lookahead_tokens = BURST_TOKENS - 1 if may_burst else 0  # vLLM then allocates their blocks.
        self.max_num_active_reqs = 0 if may_burst and self._defers_admission() else self.max_num_running_reqs
        output = super().schedule(*arguments, **options)
        if may_burst and output.num_scheduled_tokens and not output.scheduled_new_reqs:
            self._bursts_in_a_row += 1
            return self._lengthened(output)
        self._bursts_in_a_row = 0
        return output

    def _defers_admission(self) -> bool:
        running = len(self.running)
        arrivals = min(len(self.waiting), self.max_num_running_reqs - running)
        return self._bursts_in_a_row < _BURSTS_BETWEEN_ADMISSIONS and arrivals < _FEW_ARRIVALS * running

    def _lengthened(self, output: SchedulerOutput) -> BurstOutput:
        """A request gets all the tokens that are booked for it here, or else it has ended."""
        burst, decoding = Burst([], [], []), output.scheduled_cached_reqs
        for request_id, position in zip(decoding.req_ids, decoding.num_computed_tokens, strict=True):
            request = self.requests[request_id]
            limit = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
            # vLLM has booked one token, even where the step in flight reaches the limit.
            more = max(0, min(BURST_TOKENS, limit - position - 1) - 1)
            request.num_computed_tokens += more
            request.num_in_flight_tokens += more
            request.num_output_placeholders += more
            output.num_scheduled_tokens[request_id] += more
            output.total_num_scheduled_tokens += more
            burst.positions.append(position)
            burst.lengths.append(1 + more)
            burst.prefixes.append(self._shared_prefix(request_id, position))
        return BurstOutput(**vars(output), burst=burst)

    def _shared_prefix(self, request_id: str, position: int) -> Prefix | None:
        """Finds the whole blocks that the prefix cache has given to other requests too."""
        manager = self.kv_cache_manager.coordinator.single_type_managers[self._prefix_group]
        blocks, size = manager.req_to_blocks[request_id], manager.block_size
        count = bisect_left(blocks, True, hi=position // size, key=lambda block: block.ref_cnt < 2)
        if count and not blocks[count - 1].is_null:
            return Prefix(blocks[count - 1].block_id, count * size)
        return None

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        stop_strings = self._stop_strings.with_strings(_extra(request, STOP_STRINGS))
        end = stop_strings.end(request.output_token_ids, new_token_ids)
        kept, stopped = super()._update_request_with_output(request, new_token_ids[:end], is_stale)
        if len(kept) == end:  # It is shorter if a stop token or the length cap came first.
            request.status, stopped = RequestStatus.FINISHED_STOPPED, True
        return kept, stopped
