"""Warnings about what would otherwise ruin a run in silence."""

import math
from collections import Counter
from collections.abc import Iterator

from protocol.job import Precision
from protocol.records import StepMetrics

# Equal weights give a gap of about 1e-5 in float32, and 0.01 to 0.03 in bfloat16.
GAP_LIMIT: dict[Precision, float] = {"float32": 0.005, "bfloat16": 0.1}
NO_SIGNAL_STEPS = 5
_REPEAT_STEPS = 50
_SKIP_REASONS = {
    "no_tokens": "every sample was unscored or masked",
    "non_finite_gradient": "the gradient was not finite",
}


class Alarms:
    def __init__(self, precision: Precision) -> None:
        self._gap_limit = GAP_LIMIT[precision]
        self._streaks: Counter[str] = Counter()

    def check(self, metrics: StepMetrics, reward_errors: list[str]) -> Iterator[tuple[str, str]]:
        """(kind, message) of each warning that this step raises."""
        if metrics.skipped:
            yield "skipped_update", f"skipped the update: {_SKIP_REASONS[metrics.skipped]}"
        if self._rings("reward_error", bool(reward_errors)):
            yield "reward_error", f"{len(reward_errors)} samples are unscored: {reward_errors[0]}"
        if self._rings("no_signal", metrics.no_signal_share == 1, after=NO_SIGNAL_STEPS):
            steps = self._streaks["no_signal"]
            yield (
                "no_signal",
                f"no reward signal for {steps} steps: within every group, all rewards are equal",
            )
        gap = metrics.logprob_gap or 0.0
        is_wide = gap > self._gap_limit or math.isnan(gap)
        if self._rings("logprob_gap", is_wide and metrics.staleness == 0):
            yield (
                "logprob_gap",
                f"the sampler's log-probs differ from the trainer's by {gap:.3g} on equal weights",
            )

    def _rings(self, kind: str, holds: bool, after: int = 1) -> bool:
        """When it has held for `after` steps in a row, and now and then while it goes on."""
        self._streaks[kind] = self._streaks[kind] + 1 if holds else 0
        return self._streaks[kind] >= after and (self._streaks[kind] - after) % _REPEAT_STEPS == 0
