"""Dividing a card's memory between the roles.

Where everything fits, everything stays on the card. Otherwise vLLM sleeps while the trainer works. If its
cache is then too small, the optimizer's moments and next the weights wait on the host while it samples.
If the trainer's rows are too short, it recomputes whole blocks.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from protocol.engines import Checkpointing, EngineSpec, Offload
from protocol.errors import BadInput
from services.controller.layout import Layout, Role, compiles
from services.controller.memory.demand import GIB, Demand
from services.controller.memory.engine_needs import EngineNeeds, value_bytes
from services.controller.memory.sampler_needs import SamplerNeeds

GPU_BUDGET, _CPU_BUDGET = 16384, 2048  # Longer rows are no faster.
_GOOD_BUDGET = 8192  # Shorter rows are worth a sleep to avoid,
_FAIR_BUDGET = 4096  # and shorter ones than these a second forward pass.
_BUDGET_STEP = 256
_GOOD_CACHE_SHARE = 0.25  # of the card; a smaller cache is worth a sleep or an offload to avoid
_CPU_CACHE = 2 * GIB
_PROCESS = 0.8 * GIB  # a CUDA context with its libraries
_NCCL = 0.5 * GIB  # the buffers of a rank that has peers


class DoesNotFit(BadInput):
    pass


@dataclass(frozen=True)
class MemoryPlan:
    trainer_budget: int
    reference_budget: int
    cache_bytes: int
    max_sequences: int
    max_length: int
    sleep: bool = False
    offload: bool = False  # the optimizer's moments
    offload_weights: bool = False  # too
    checkpointing: Checkpointing = "none"
    # Estimates, on GPUs only. Roles that take turns do not peak together.
    gpu_bytes: dict[Role, int] = field(default_factory=dict)  # each role's peak, with its CUDA context
    peak_bytes: int = 0  # on the fullest GPU
    trainer_tensor_bytes: int = 0  # what a step's `peak_memory_gib` measures

    @property
    def offloading(self) -> Offload:
        return "all" if self.offload_weights else "optimizer" if self.offload else "none"

    def describe(self) -> str:
        moved = {"optimizer": "the optimizer is offloaded", "all": "weights and optimizer are offloaded"}
        parts = [
            f"{self.trainer_budget:,} tokens per micro-batch, {self.cache_bytes / GIB:.2f} GiB of cache",
            f"{self.checkpointing} activation checkpointing" * (self.checkpointing != "none"),
            "the sampler sleeps during training" * self.sleep,
            moved.get(self.offloading),
        ]
        return "; ".join(filter(None, parts))


def usable(card_bytes: int) -> float:
    """The rest is left to fragmentation, and to errors of the estimate."""
    return 0.98 * card_bytes - GIB


def divide_host(demand: Demand, layout: Layout) -> MemoryPlan:
    job, sampler = demand.job, SamplerNeeds(demand, layout.precision)
    usual = max(_CPU_BUDGET, demand.longest_trained)
    return MemoryPlan(
        trainer_budget=job.trainer.token_budget or usual,
        reference_budget=job.reference.token_budget or usual,
        cache_bytes=int(max(min(sampler.full_cache, _CPU_CACHE), sampler.least_cache)),
        max_sequences=sampler.max_sequences,
        max_length=demand.max_length,
        checkpointing=_checkpointings(demand, layout)[0],
    )


def divide_card(demand: Demand, layout: Layout, card_bytes: int) -> MemoryPlan:
    job, card = demand.job, _Card(demand, layout, card_bytes)
    plans = [
        card.plan(checkpointing, card.budget(job.reference, tokens))
        for checkpointing in _checkpointings(demand, layout)
        for tokens in (GPU_BUDGET, _FAIR_BUDGET)
    ]
    if fitting := [plan for plan in plans if plan.peak_bytes <= usable(card_bytes)]:
        fair = card.budget(job.trainer, _FAIR_BUDGET)
        return max(fitting, key=lambda plan: min(plan.trainer_budget, fair))  # the first, of equals
    least = plans[-1]
    roles = ", ".join(f"{role} {size / GIB:.1f}" for role, size in least.gpu_bytes.items())
    raise DoesNotFit(
        f"the job does not fit {card_bytes / GIB:.3g} GiB of free GPU memory, of which "
        f"{max(0, usable(card_bytes)) / GIB:.1f} are usable: with {least.trainer_budget:,} tokens per "
        f"micro-batch and trainer.parallel at {job.trainer.parallel.describe()}, its fullest GPU needs "
        f"{least.peak_bytes / GIB:.1f} GiB (each role's peak: {roles})"
    )


def host_bytes(demand: Demand, layout: Layout, memory: MemoryPlan) -> int:
    """Of all offloaded state together. LoRA's base, like a reference, is one frozen copy of the model."""
    job, frozen = demand.job, value_bytes(layout.precision) * demand.shape.parameters
    per_trained = 16 if job.trainer.cpu_offload else {"none": 0, "optimizer": 8, "all": 12}[memory.offloading]
    trainer = per_trained * demand.census.trained + bool(job.lora and per_trained > 8) * frozen
    reference = job.reference.cpu_offload * frozen
    return job.trainer.parallel.replicate * trainer + job.reference.parallel.replicate * reference


def _checkpointings(demand: Demand, layout: Layout) -> list[Checkpointing]:
    """The fastest first."""
    trainer = demand.job.trainer
    if trainer.activation_checkpointing != "auto":
        return [trainer.activation_checkpointing]
    return ["selective" if compiles(trainer, demand.shape, layout.device) else "none", "full"]


class _Card:
    def __init__(self, demand: Demand, layout: Layout, card_bytes: int) -> None:
        self._demand, self._layout, self._room = demand, layout, usable(card_bytes)
        self._job = job = demand.job
        self._trainer = EngineNeeds(demand, job.trainer, layout.precision)
        self._reference = EngineNeeds(demand, job.reference, layout.precision)
        self._sampler = sampler = SamplerNeeds(demand, layout.precision)
        self._good_cache = max(min(sampler.full_cache, card_bytes * _GOOD_CACHE_SHARE), sampler.least_cache)

        value = value_bytes(layout.precision)
        bucket = max(job.sync.bucket_mib * 2**20, value * demand.census.largest_piece)
        self._buckets = 2 * min(bucket, value * demand.shape.parameters)
        by_nccl = layout.transport == "nccl"
        self._trainer_base = _process(job.trainer.parallel.ranks > 1 or by_nccl) + self._buckets
        sampler_base = _process(job.rollout.tensor > 1 or by_nccl) + by_nccl * self._buckets
        self._awake = sampler_base + sampler.awake
        self._asleep = sampler_base + sampler.asleep

    def budget(self, spec: EngineSpec, tokens: int) -> int:
        """What gives each rank `tokens` of a row, unless the job or its longest sample says otherwise."""
        return spec.token_budget or max(tokens * spec.parallel.context, self._demand.longest_trained)

    def plan(self, checkpointing: Checkpointing, reference_budget: int) -> MemoryPlan:
        """The best use of the card or, if there is none, the least."""
        job, shared = self._job, self._layout.colocated
        reference = 0.0
        if job.reference_ranks:
            reference = _process(job.reference_ranks > 1) + self._reference.scoring(reference_budget)
        room = self._room - shared * reference
        sleep = shared and self._sleeps(checkpointing, room)
        frees_memory = sleep and self._layout.sampler == "vllm"
        beside = self._asleep if frees_memory else self._awake + self._good_cache
        offloads = self._offloads(sleep)

        def overflows(budget: int) -> bool:
            if self._trainer_base + self._trainer.training(budget, checkpointing) + shared * beside > room:
                return True
            # As its own reference, the trainer scores rows of this length beside a sampler that is awake.
            sampler = self._awake + self._sampler.least_cache
            return shared and self._is_own_reference and self._waiting(offloads[-1], budget) + sampler > room

        budget = self._largest_budget(overflows)
        training = self._trainer_base + self._trainer.training(budget, checkpointing)

        offload = next((each for each in offloads if self._suffices(each, budget, room)), offloads[-1])
        waiting = self._waiting(offload, budget) if frees_memory else training
        cache_room = int(room - self._awake - shared * waiting)
        cache = max(min(self._sampler.full_cache, cache_room), self._sampler.least_cache)
        sampling = self._awake + cache
        peak = max(training, sampling, reference)
        if shared:
            syncing = (
                self._trainer_base + self._trainer.sending(offload) + self._asleep + self._sampler.weights
            )
            peak = reference + max(training + self._asleep, waiting + sampling, syncing)
        roles: dict[Role, float] = {"trainer": training, "reference": reference, "rollout": sampling}
        return MemoryPlan(
            trainer_budget=budget,
            reference_budget=reference_budget,
            cache_bytes=int(cache),
            max_sequences=self._sampler.max_sequences,
            max_length=self._demand.max_length,
            checkpointing=checkpointing,
            sleep=sleep,
            offload=offload != "none",
            offload_weights=offload == "all",
            gpu_bytes={role: int(size) for role, size in roles.items() if size},
            peak_bytes=int(peak),
            trainer_tensor_bytes=int(training - self._trainer_base + self._buckets),
        )

    def _sleeps(self, checkpointing: Checkpointing, room: float) -> bool:
        if self._job.trainer.offload in ("optimizer", "all"):
            return True
        # Overlapped sampling never pauses, and the transformers sampler keeps its weights.
        if self._job.rollout.max_staleness or self._layout.sampler != "vllm":
            return False
        training = self._trainer.training(self.budget(self._job.trainer, _GOOD_BUDGET), checkpointing)
        return self._trainer_base + training + self._awake + self._good_cache > room

    def _largest_budget(self, overflows: Callable[[int], bool]) -> int:
        least, most = (self.budget(self._job.trainer, tokens) for tokens in (0, GPU_BUDGET))
        budgets = [least, *range(least // _BUDGET_STEP * _BUDGET_STEP + _BUDGET_STEP, most + 1, _BUDGET_STEP)]
        return budgets[max(0, bisect_left(budgets, True, key=overflows) - 1)]

    def _offloads(self, sleep: bool) -> list[Offload]:
        """The least first."""
        job = self._job
        if job.trainer.offload != "auto":
            return [job.trainer.offload]
        if not sleep or job.trainer.cpu_offload:
            return ["none"]
        return ["none", "optimizer"] if self._is_own_reference else ["none", "optimizer", "all"]

    def _suffices(self, offload: Offload, budget: int, room: float) -> bool:
        return self._waiting(offload, budget) + self._awake + self._good_cache <= room

    def _waiting(self, offload: Offload, budget: int) -> float:
        """The most that a trainer rank holds while the sampler has its cache."""
        # Only under `all` does the cache stay asleep until a sync ends.
        held = self._trainer.resting(offload) if offload == "all" else self._trainer.sending(offload)
        scoring = self._trainer.scoring(budget, offload) if self._is_own_reference else 0
        return self._trainer_base + max(held, scoring)

    @property
    def _is_own_reference(self) -> bool:
        return self._job.needs_reference and not self._job.reference_ranks


def _process(has_peers: bool) -> float:
    return _PROCESS + has_peers * _NCCL
