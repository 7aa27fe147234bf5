"""This estimates the bytes of tensors on one rank of a rollout engine. An offline job has none."""

import math

from paceline.protocol.config.engines import Precision
from paceline.protocol.errors import BadInput
from paceline.services.plan.limits.cluster import GIB
from paceline.services.plan.memory.engine_estimate import value_bytes
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.workers.rollout.engine import PREFILL_TOKENS

_CACHE_BLOCK = 128  # tokens; the largest of vLLM's defaults
_GPU_SPARE_TOKENS = 64  # for each sample, where blocks hold 16 tokens and a burst books ahead
_MAX_SEQUENCES = 512
_FULL_BATCH = 256  # sequences; with fewer, a decoding step mostly waits for the weights
_GRAPHS = 0.5 * GIB


class RolloutEstimate:
    def __init__(
        self, inputs: MemoryInputs, precision: Precision, *, on_gpu: bool = False, pauses: bool = False
    ) -> None:
        job, shape, value = inputs.job, inputs.shape, value_bytes(precision)
        if not job.algorithm.is_online:
            self.max_sequences = 0
            self._states = self.least_cache = self.full_cache = self.asleep = self.weights = self.awake = 0.0
            return
        rollout, held_out = job.rollout, inputs.held_out_prompts
        groups = math.ceil(job.groups_in_flight / rollout.replicas)
        in_flight = groups * job.algorithm.samples_per_prompt
        # Rollout batches that all run at once also end together, and the trainer's GPUs wait in between.
        # With room for half of them, the newer fill the rows that the older leave. An engine that pauses
        # for the trainer leaves no GPU idle, so its fullest batch is its fastest.
        running = in_flight * max(1, (rollout.max_staleness + 1) // 2) // (rollout.max_staleness + 1)
        running = in_flight if pauses else max(running, min(in_flight, _FULL_BATCH))
        self.max_sequences = min(_MAX_SEQUENCES, max(running, min(held_out * job.eval.samples, 128)))

        per_token = shape.kv_cache_values * value / max(1, min(rollout.tensor, shape.kv_heads))
        prompts = min(max(groups, held_out), self.max_sequences)
        spare = _GPU_SPARE_TOKENS if on_gpu and not shape.state_values else _CACHE_BLOCK
        spare = max(spare, 2 * (rollout.vllm.block_size or 0))  # Its first and last block are partly filled.
        tokens = prompts * inputs.longest_prompt + self.max_sequences * (rollout.max_new_tokens + spare)
        # For linear attention, vLLM keeps two float32 states of a sequence, and makes every block that large.
        self._states = 2 * 4 * shape.layers * shape.state_values / rollout.tensor
        self.least_cache = (inputs.max_length + 2 * _CACHE_BLOCK) * per_token + 2 * self._states
        self.full_cache = max(tokens * per_token + self.max_sequences * self._states, self.least_cache)
        if rollout.cache_gib is not None:
            if rollout.cache_gib * GIB < self.least_cache:
                raise BadInput(
                    f"rollout.cache_gib must be {self.least_cache / GIB:.3g} or more to hold one sample"
                )
            self.least_cache = self.full_cache = rollout.cache_gib * GIB

        # Sleep frees the weights, the KV cache and what the allocator has cached. CUDA graphs stay, with the
        # logits of a burst.
        logits = self.max_sequences * shape.vocabulary
        self.asleep = _GRAPHS + (4 + value) * logits
        # A prefill's activations, and a full batch's logits with their float32 copies.
        prefill_tokens = rollout.vllm.max_num_batched_tokens or PREFILL_TOKENS
        prefill = 2 * max(prefill_tokens, inputs.largest_visual) * value * inputs.block_values
        self.weights = shape.parameters * value / rollout.tensor
        self.awake = self.asleep + self.weights + prefill + (12 - value) * logits

    def sequences_in(self, cache_bytes: float) -> int:
        """vLLM refuses to start for more sequences than it has states for."""
        return (
            min(self.max_sequences, int(cache_bytes // self._states)) if self._states else self.max_sequences
        )
