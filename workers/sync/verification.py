"""Weight verification shows that a replica's live model is the trainer's.

Checksums catch any wrong bit in the weights. One real update is smaller than bfloat16's noise, so no
comparison of log-probs could. The probe catches what a rollout engine derives from its weights and has not
renewed.
"""

import math
from collections.abc import Sequence
from statistics import fmean

from paceline.protocol.config.engines import Precision
from paceline.protocol.messages import ExpectedWeights, ShardChecksum, Verification
from paceline.workers.sync.checksums import mismatches
from paceline.workers.sync.transfer import SyncError, list_names

# This bounds the mean difference of the probe's log-probs. Equal weights give about 1e-5 and 0.03.
PROBE_TOLERANCE: dict[Precision, float] = {"float32": 2e-3, "bfloat16": 0.25}
# In a mixture of experts, rounding sends some tokens to other experts. How much that changes depends on the
# model, so the tolerance is a multiple of the trainer's own noise, within bounds.
_NOISE_MULTIPLE, _LEAST_TOLERANCE, _MOST_TOLERANCE = 4, 0.15, 1.0


def mean_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def trimmed_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The mean difference leaves out the worst eighth, since one flipped routing can move a token by nats."""
    gaps = sorted(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    return fmean(gaps[: len(gaps) - len(gaps) // 8]) if all(map(math.isfinite, gaps)) else math.nan


def tolerance_for(noise: float) -> float:
    return min(max(_LEAST_TOLERANCE, _NOISE_MULTIPLE * noise), _MOST_TOLERANCE)


def verify_weights(
    expected: ExpectedWeights, shards: Sequence[ShardChecksum], probe: Sequence[float], precision: Precision
) -> Verification:
    if wrong := mismatches(expected.checksums, shards):
        raise SyncError(f"version {expected.version} differs from the trainer's in {list_names(wrong)}")
    if not expected.probe_logprobs:  # A model folder has no trainer to score the probe.
        return Verification(tensors=len(expected.checksums), probe_gap=0.0)
    gap = mean_gap(probe, expected.probe_logprobs)
    judged, tolerance, cause = gap, PROBE_TOLERANCE[precision], "the two compute different models"
    if (noise := expected.probe_noise) is not None:
        judged, tolerance = trimmed_gap(probe, expected.probe_logprobs), tolerance_for(noise)
        if tolerance == _MOST_TOLERANCE:
            cause = f"rounding alone moves them by {noise:.3g} in this model, so set precision: float32"
    if not judged <= tolerance:
        raise SyncError(
            f"version {expected.version} has the trainer's weights, but its log-probs of fixed tokens "
            f"differ by {judged:.3g} (at most {tolerance:.3g}): {cause}"
        )
    return Verification(tensors=len(expected.checksums), probe_gap=gap)
