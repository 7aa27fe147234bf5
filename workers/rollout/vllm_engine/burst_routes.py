"""A burst's routes reach vLLM's connector for routed experts as those of one step with several tokens.

The connector knows such steps from speculative decoding: what a row did not draw counts as rejected.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from paceline.workers.rollout.vllm_engine.scheduler import Burst


class BurstRoutes:
    def __init__(self, connector: Any, request_ids: list[str], burst: Burst) -> None:
        """Without a connector, it does nothing."""
        self._connector, self._request_ids, self._burst = connector, request_ids, burst
        self._steps: list[torch.Tensor] = []
        self._pending: Any = None

    def keep_step(self) -> None:
        """The routers write into one buffer, which the next step overwrites."""
        if self._connector:
            self._steps.append(self._connector._capturer.device_buffer[: len(self._request_ids)].clone())

    def start_copy(self, drawn: torch.Tensor) -> None:
        if not self._connector:
            return
        steps = len(self._steps)
        batch = SimpleNamespace(
            req_ids=self._request_ids,
            query_start_loc_np=steps * np.arange(len(self._request_ids) + 1),
            num_computed_tokens_np=np.array(self._burst.positions),
        )
        self._pending = self._connector.prepare_output(batch)
        if self._pending:  # Only the first tensor-parallel rank reports.
            routes = torch.stack(self._steps, 1).flatten(0, 1)  # [rows * steps, layers, K]
            self._pending.routed_experts_gpu = routes.to(self._connector._capturer.output_dtype)
            counts = torch.stack([drawn, steps - drawn]).to("cpu", non_blocking=True).numpy()
            self._pending.enqueue_cpu_copy(num_sampled=counts[0], num_rejected=counts[1])

    def output(self) -> Any:
        """The copy must have ended."""
        return self._pending.process_output() if self._pending else None
