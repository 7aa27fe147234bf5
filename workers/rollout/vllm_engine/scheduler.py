"""vLLM's scheduler, which here also ends samples at stop strings."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.request import Request, RequestStatus

from workers.rollout.stop_strings import StopStrings


class RolloutScheduler(AsyncScheduler):
    """Its base class also serves an engine that runs one step at a time, as on a CPU."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        config = self.vllm_config
        self._stop_strings = StopStrings(config.model_config.model, config.additional_config["stop_strings"])

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        end = self._stop_strings.end(request.output_token_ids, new_token_ids)
        kept, stopped = super()._update_request_with_output(request, new_token_ids[:end], is_stale)
        if len(kept) == end:  # It is shorter if a stop token or the length cap came first.
            request.status, stopped = RequestStatus.FINISHED_STOPPED, True
        return kept, stopped
