"""Dividing a card's memory between the roles, so that a job needs no tuning.

Where everything fits, everything stays on the card. Otherwise vLLM sleeps while the trainer works, and
if that still leaves it too little, the optimizer's moments wait on the host while it samples.
"""

import math
from dataclasses import dataclass

from protocol.errors import BadInput
from protocol.job import EngineSpec
from services.controller.layout import Layout
from services.plan import Plan

GIB = 2**30
GPU_BUDGET, _CPU_BUDGET = 16384, 2048  # Longer rows are no faster.
_GOOD_BUDGET = 8192  # Shorter rows are worth a sleep to avoid.
_GOOD_CACHE_SHARE = 0.25  # of the card; likewise
_CPU_CACHE = 2 * GIB
_USABLE_SHARE = 0.94
_PROCESS = 0.8 * GIB  # a CUDA context with its libraries
_HEAD_CHUNK = 1.25 * GIB
_CACHE_BLOCK = 128  # tokens; the largest of vLLM's defaults
_MAX_SEQUENCES = 512


@dataclass(frozen=True)
class MemoryPlan:
    trainer_budget: int
    reference_budget: int
    cache_bytes: int
    max_sequences: int
    max_length: int
    sleep: bool = False
    offload: bool = False

    def describe(self) -> str:
        turns = (
            "; the sampler sleeps during training" * self.sleep
            + "; the optimizer is offloaded" * self.offload
        )
        cache = f"{self.cache_bytes / GIB:.2f} GiB of cache"
        return f"{self.trainer_budget:,} tokens per micro-batch, {cache}{turns}"


class Needs:
    """Estimates in bytes, for one rank of each role."""

    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._job, self._shape = job, shape = plan.job, plan.model.shape
        self._value = value = 4 if layout.precision == "float32" else 2
        self._table = shape.vocabulary * shape.hidden
        self._buckets = 3 * max(job.sync.bucket_mib * 2**20, self._table * value)
        rollout = job.rollout
        groups = math.ceil(job.prompts_per_step * (rollout.max_staleness + 1) / rollout.replicas)
        samples = groups * job.algorithm.group_size
        self.max_sequences = min(_MAX_SEQUENCES, max(samples, min(len(plan.held_out.prompts), 128)))
        self.max_length = max(plan.longest_prompt + rollout.max_new_tokens, len(plan.probe_ids) + 1)

        per_token = shape.cache_values * value / min(rollout.tensor, shape.kv_heads)
        prompts = max(min(groups, self.max_sequences), min(len(plan.held_out.prompts), self.max_sequences))
        tokens = prompts * plan.longest_prompt + self.max_sequences * (rollout.max_new_tokens + _CACHE_BLOCK)
        self.least_cache = (self.max_length + 2 * _CACHE_BLOCK) * per_token
        self.full_cache = max(tokens * per_token, self.least_cache)
        if rollout.cache_gib is not None:
            if rollout.cache_gib * GIB < self.least_cache:
                raise BadInput(
                    f"rollout.cache_gib must be {self.least_cache / GIB:.3g} or more to hold one sample"
                )
            self.least_cache = self.full_cache = rollout.cache_gib * GIB

        # Weights, then a prefill's activations and the logits of a full batch with their float32 copies.
        self.sampler_asleep = (
            _PROCESS + 2 * 8192 * self._block_activations + 16 * self.max_sequences * shape.vocabulary
        )
        self.sampler_asleep += 0 if layout.transport == "ipc" else self._buckets
        self.sampler = self.sampler_asleep + shape.parameters * value / rollout.tensor
        self.moments = 8 * shape.parameters / job.trainer.parallel.fsdp
        # Between steps: master weights and moments, and the probe's cast or gathered weights.
        self.trainer_idle = (
            _PROCESS + 1.5 * self.moments + self._buckets + self._gathered(job.trainer, cast=True)
        )

    def trainer(self, budget: int) -> float:
        gradients = self.moments / 2 + 2 * self._value * self._table
        return self.trainer_idle + gradients + _HEAD_CHUNK + 4 * self._table + budget * self._trainer_token

    def trainer_budget(self, room: float) -> int:
        return int((room - self.trainer(0)) / self._trainer_token) // 256 * 256

    def reference(self, budget: int) -> float:
        if not self._job.needs_reference:
            return 0
        weights = self._shape.parameters * self._value / self._job.reference.parallel.fsdp
        activations = _HEAD_CHUNK + budget * self._block_activations
        return _PROCESS + weights + self._gathered(self._job.reference, cast=False) + activations

    def _gathered(self, engine: EngineSpec, *, cast: bool) -> float:
        if engine.parallel.fsdp > 1:
            return 2 * self._value * (self._table + 2 * self._shape.block_parameters)
        return self._shape.parameters * self._value if cast and self._value < 4 else 0

    @property
    def _block_activations(self) -> int:
        """All that one block makes of one token."""
        shape = self._shape
        attention = 3 * (shape.heads + shape.kv_heads) * shape.head_dim
        return self._value * (4 * shape.hidden + attention + 3 * shape.feed_forward)

    @property
    def _trainer_token(self) -> float:
        shape, trainer = self._shape, self._job.trainer
        if trainer.compile is False or trainer.kernels == "torch":
            return (shape.layers + 2) * self._block_activations * 1.3
        # A compiled block keeps its input, and the results of matrix products and attention.
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        kept = self._value * (2 * shape.hidden + attention + 2 * shape.feed_forward)
        return shape.layers * kept + 2 * self._block_activations


def plan_memory(plan: Plan, layout: Layout, card_bytes: int | None) -> MemoryPlan:
    """`card_bytes` is None on the CPU."""
    job, needs = plan.job, Needs(plan, layout)
    usual = max(GPU_BUDGET if card_bytes else _CPU_BUDGET, plan.longest_trained)
    reference_budget = job.reference.token_budget or usual
    if card_bytes is None:
        cache = max(min(needs.full_cache, _CPU_CACHE), needs.least_cache)
        budget = job.trainer.token_budget or usual
        return MemoryPlan(budget, reference_budget, int(cache), needs.max_sequences, needs.max_length)

    room = card_bytes * _USABLE_SHARE
    least_budget = job.trainer.token_budget or plan.longest_trained
    good_budget = job.trainer.token_budget or max(_GOOD_BUDGET, least_budget)
    good_cache = max(min(needs.full_cache, card_bytes * _GOOD_CACHE_SHARE), needs.least_cache)

    def budget_within(free: float) -> int:
        return job.trainer.token_budget or max(min(usual, needs.trainer_budget(free)), least_budget)

    sleep = offload = False
    if not layout.colocated:
        trainer_room, budget = room, budget_within(room)
        cache_room = room - needs.sampler
    else:
        room -= needs.reference(reference_budget)
        fits_awake = needs.trainer(good_budget) + needs.sampler + good_cache <= room
        # Overlapped sampling never pauses, and the transformers sampler keeps its weights.
        sleep = not fits_awake and not job.rollout.max_staleness and layout.sampler == "vllm"
        trainer_room = room - (needs.sampler_asleep if sleep else needs.sampler + needs.least_cache)
        budget = budget_within(trainer_room if sleep else room - needs.sampler - good_cache)
        cache_room = room - needs.sampler - (needs.trainer_idle if sleep else needs.trainer(budget))
        offload = sleep and cache_room < good_cache
        cache_room += needs.moments * offload
    if needs.trainer(budget) > trainer_room or cache_room < needs.least_cache:
        raise BadInput(
            f"the job does not fit {card_bytes / GIB:.0f} GiB of free GPU memory: a trainer rank needs about "
            f"{needs.trainer(budget) / GIB:.0f} GiB for {budget:,} tokens, the reference "
            f"{needs.reference(reference_budget) / GIB:.0f} and the sampler "
            f"{(needs.sampler + needs.least_cache) / GIB:.0f}; raise trainer.parallel.fsdp, "
            "lower rollout.max_new_tokens, or use placement: separate"
        )
    cache = int(min(needs.full_cache, cache_room))
    return MemoryPlan(budget, reference_budget, cache, needs.max_sequences, needs.max_length, sleep, offload)
