"""Alarms warn of what would otherwise ruin a run in silence."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from paceline.protocol.config.engines import Precision
from paceline.protocol.errors import JobFailed
from paceline.protocol.records import EventKind, StepMetrics
from paceline.services.controller.scoring.reward_failures import NO_VALUE, TRACEBACK_LOG

# Equal weights give a gap of about 1e-5 in float32, and 0.01 to 0.03 in bfloat16.
GAP_LIMIT: dict[Precision, float] = {"float32": 0.005, "bfloat16": 0.1}
STALE_GAP_LIMIT = 0.5  # Past this, importance weights are mostly at their cap or near 0.
NO_SIGNAL_STEPS = 5
BASELINE_STEPS = 10  # A trend compares this many of the newest steps with as many of the run's first.
_TRUNCATED_STEPS = 5
_SHORTEST_FREE_LENGTH = 16  # A lower limit is meant to cut, as when only a first word is graded.
_SKIPPED_STEPS = 3
_FAILING_TOOL_STEPS = 3
MAX_SKIPPED_STEPS = 20
_REPEAT_STEPS = 50
_SKIP_REASONS = {
    "no_tokens": "every sample was unscored or masked, or its group was filtered",
    "non_finite_gradient": "the gradient was not finite",
}


class Alarms:
    def __init__(
        self, precision: Precision, max_new_tokens: int = 512, first: Iterable[StepMetrics] = ()
    ) -> None:
        """`first` are the run's first steps, if it resumes."""
        self._gap_limit, self._max_new_tokens = GAP_LIMIT[precision], max_new_tokens
        self._first, self._newest = list(first), deque[StepMetrics](maxlen=BASELINE_STEPS)
        self._streaks: Counter[str] = Counter()

    def check(self, metrics: StepMetrics, reward_errors: Sequence[str]) -> Iterator[tuple[EventKind, str]]:
        """Yield the kind and message of each warning of this step. Endless skipped updates fail the job."""
        if reason := _SKIP_REASONS.get(metrics.skipped or ""):
            if metrics.unscored and metrics.reward_mean is None and not reward_errors:
                reason = NO_VALUE
            yield "skipped_update", f"skipped an update: {reason}"
        has_stalled = not metrics.updates or (
            metrics.value_mean is not None and metrics.value_grad_norm is None
        )
        if self._should_warn("stalled", bool(reason) and has_stalled, after=MAX_SKIPPED_STEPS):
            problem = f"{MAX_SKIPPED_STEPS} steps in a row have skipped their update: {reason}"
            if metrics.no_signal_share == 1 and metrics.reward_mean is not None:
                problem += f". If the model has learnt all that it can, steps={metrics.step} exports it"
            raise JobFailed(problem)
        if self._should_warn("repeated_skips", metrics.skipped in _SKIP_REASONS, after=_SKIPPED_STEPS):
            yield "repeated_skips", f"{self._streaks['repeated_skips']} steps in a row have skipped an update"
        is_cut = (metrics.truncated_share or 0) > 0.5 and self._max_new_tokens >= _SHORTEST_FREE_LENGTH
        if self._should_warn("truncation", is_cut, after=_TRUNCATED_STEPS):
            limit_text = f"rollout.max_new_tokens: {self._max_new_tokens}"
            yield "truncation", f"{metrics.truncated_share:.0%} of the samples are cut off, at {limit_text}"
        if self._should_warn(
            "tool_failures", (metrics.tool_failure_share or 0) > 0.5, after=_FAILING_TOOL_STEPS
        ):
            yield (
                "tool_failures",
                f"{metrics.tool_failure_share:.0%} of the tool calls fail (see logs/environment-0.log)",
            )
        yield from self._trends(metrics)
        if self._should_warn("reward_error", bool(reward_errors)):
            summary = f"{len(reward_errors)} samples failed to score (see logs/{TRACEBACK_LOG})"
            yield "reward_error", f"{summary}: {reward_errors[0]}"
        if self._should_warn("no_signal", metrics.no_signal_share == 1, after=NO_SIGNAL_STEPS):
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
        if self._should_warn("logprob_gap", gap > limit):
            weights = (
                f"weights up to {metrics.staleness} steps apart" if metrics.staleness else "equal weights"
            )
            yield (
                "logprob_gap",
                f"the rollout engine's log-probs differ from the trainer's by {gap:.3g} on {weights}",
            )

    def _trends(self, metrics: StepMetrics) -> Iterator[tuple[EventKind, str]]:
        (self._first if len(self._first) < BASELINE_STEPS else self._newest).append(metrics)
        if len(self._newest) < BASELINE_STEPS or metrics.probe_gap is None:  # It is None offline.
            return
        then, now = self._means("entropy")
        if self._should_warn("entropy_collapse", now < min(then / 10, 0.1)):
            yield (
                "entropy_collapse",
                f"entropy has fallen from {then:.3g} to {now:.3g} nats; samples hardly differ",
            )
        then, now = self._means("logprob_gap")
        noise = (STALE_GAP_LIMIT if metrics.staleness else self._gap_limit) / 5
        if self._should_warn("growing_gap", now > max(3 * then, noise)):
            yield (
                "growing_gap",
                f"the log-prob gap between rollout and trainer has grown from {then:.3g} to {now:.3g}",
            )

    def _means(self, key: str) -> list[float]:
        """Where there are no values the mean is NaN, which compares false."""
        values = ([getattr(step, key) for step in steps] for steps in (self._first, self._newest))
        return [fmean([value for value in each if value is not None] or [math.nan]) for each in values]

    def _should_warn(self, kind: str, holds: bool, after: int = 1) -> bool:
        """An alarm warns when it has held for `after` steps in a row, and now and then while it goes on."""
        self._streaks[kind] = self._streaks[kind] + 1 if holds else 0
        return self._streaks[kind] >= after and (self._streaks[kind] - after) % _REPEAT_STEPS == 0
