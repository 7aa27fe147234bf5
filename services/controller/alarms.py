"""Warnings about what would otherwise ruin a run in silence."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from protocol.job import Precision
from protocol.records import StepMetrics

# Equal weights give a gap of about 1e-5 in float32, and 0.01 to 0.03 in bfloat16.
GAP_LIMIT: dict[Precision, float] = {"float32": 0.005, "bfloat16": 0.1}
STALE_GAP_LIMIT = 0.5  # Past this, importance weights are mostly at their cap or near 0.
NO_SIGNAL_STEPS = 5
_REPEAT_STEPS = 50
_SKIP_REASONS = {
    "no_tokens": "every sample was unscored or masked, or its group was filtered",
    "non_finite_gradient": "the gradient was not finite",
}


class Alarms:
    def __init__(self, precision: Precision) -> None:
        self._gap_limit = GAP_LIMIT[precision]
        self._streaks: Counter[str] = Counter()

    def check(self, metrics: StepMetrics, reward_errors: Sequence[str]) -> Iterator[tuple[str, str]]:
        """(kind, message) of each warning that this step raises."""
        if metrics.skipped in _SKIP_REASONS:
            yield "skipped_update", f"skipped an update: {_SKIP_REASONS[metrics.skipped]}"
        if self._rings("reward_error", bool(reward_errors)):
            yield "reward_error", f"{len(reward_errors)} samples are unscored: {reward_errors[0]}"
        if self._rings("no_signal", metrics.no_signal_share == 1, after=NO_SIGNAL_STEPS):
            steps = self._streaks["no_signal"]
            yield (
                "no_signal",
                f"no reward signal for {steps} steps: within every group, all rewards are equal",
            )
        gap = metrics.logprob_gap
        if gap is None:  # Either nothing was sampled or trained, or it was not finite.
            is_idle = metrics.probe_gap is None or metrics.skipped in ("no_tokens", "critic_warmup")
            gap = 0.0 if is_idle else math.inf
        limit = STALE_GAP_LIMIT if metrics.staleness else self._gap_limit
        if self._rings("logprob_gap", gap > limit):
            weights = (
                f"weights up to {metrics.staleness} steps apart" if metrics.staleness else "equal weights"
            )
            yield (
                "logprob_gap",
                f"the sampler's log-probs differ from the trainer's by {gap:.3g} on {weights}",
            )

    def _rings(self, kind: str, holds: bool, after: int = 1) -> bool:
        """When it has held for `after` steps in a row, and now and then while it goes on."""
        self._streaks[kind] = self._streaks[kind] + 1 if holds else 0
        return self._streaks[kind] >= after and (self._streaks[kind] - after) % _REPEAT_STEPS == 0
