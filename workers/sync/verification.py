"""Weight verification shows that a replica's live model is the trainer's.

Checksums catch any wrong bit in the weights. One real update is smaller than bfloat16's noise, so no
comparison of log-probs could. The probe catches what a rollout engine derives from its weights and has not
renewed.
"""

from collections.abc import Sequence

from paceline.protocol.config.job import Precision
from paceline.protocol.messages import ExpectedWeights, ShardChecksum, Verification
from paceline.workers.sync.checksums import mismatches
from paceline.workers.sync.transfer import SyncError, list_names

# This bounds the mean difference of the probe's log-probs. Equal weights give about 1e-5 and 0.03.
PROBE_TOLERANCE: dict[Precision, float] = {"float32": 2e-3, "bfloat16": 0.25}


def verify_weights(
    expected: ExpectedWeights, shards: Sequence[ShardChecksum], probe: Sequence[float], precision: Precision
) -> Verification:
    if wrong := mismatches(expected.checksums, shards):
        raise SyncError(f"version {expected.version} differs from the trainer's in {list_names(wrong)}")
    if not expected.probe_logprobs:  # A model folder has no trainer to score the probe.
        return Verification(tensors=len(expected.checksums), probe_gap=0.0)
    gap = sum(abs(a - b) for a, b in zip(probe, expected.probe_logprobs, strict=True)) / len(probe)
    if not gap <= PROBE_TOLERANCE[precision]:
        raise SyncError(
            f"version {expected.version} has the trainer's weights, but its log-probs of fixed tokens "
            f"differ by {gap:.3g} (at most {PROBE_TOLERANCE[precision]}): the two compute different models"
        )
    return Verification(tensors=len(expected.checksums), probe_gap=gap)
