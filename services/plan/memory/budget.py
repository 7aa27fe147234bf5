"""The budget divides a GPU's memory between the roles, or a host's in a job on the CPU.

Where everything fits, everything stays on the GPU. Otherwise vLLM sleeps while the trainer works. If its
KV cache is then too small, the optimizer's moments move to the host, and next the weights wait there while it
samples. If the trainer's rows are too short, it recomputes whole blocks.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from paceline.protocol.config.algorithms import DistillSpec
from paceline.protocol.config.engines import Checkpointing, EngineSpec, LearnerSpec, Offload, Precision
from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.errors import BadInput
from paceline.services.plan.layout import Layout, Role, compiles, pauses_rollout, precision_of
from paceline.services.plan.limits.cluster import GIB
from paceline.services.plan.memory.engine_estimate import EngineEstimate, value_bytes
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.memory.rollout_estimate import RolloutEstimate
from paceline.services.plan.plan import Plan

GPU_BUDGET, _CPU_BUDGET = 16384, 2048  # Longer rows are no faster,
LINEAR_ATTENTION_BUDGET = 32768  # but for layers whose many small kernels leave the GPU waiting for the host.
_GOOD_BUDGET = 8192  # Shorter rows are worth a sleep to avoid,
_FAIR_BUDGET = 4096  # and shorter ones than these a second forward pass.
_BUDGET_STEP = 256
_GOOD_CACHE_SHARE = 0.25  # of the GPU; a smaller KV cache is worth a sleep or an offload to avoid
_CPU_CACHE = 2 * GIB
_CPU_PROCESS = 0.3 * GIB  # Python with torch and transformers
_PROCESS = 0.8 * GIB  # a CUDA context with its libraries
_NCCL = 0.5 * GIB  # the buffers of a rank that has peers
_BESIDE_ENGINE = 4 * GIB  # about what the processes and buckets take on an engine's GPU
_HOST_PER_GPU = 4 * GIB  # what the processes of a GPU take of the host's memory
CPU_ADVICE = "Free some memory, or take LoRA, a smaller model, shorter samples or smaller images"


class DoesNotFit(BadInput):
    def __init__(self, message: str, peak_bytes: float = math.inf) -> None:
        super().__init__(message)
        self.peak_bytes = peak_bytes  # on the fullest GPU, where that is the cause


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
    other_budgets: dict[EngineRole, int] = field(default_factory=dict)  # of a critic and a reward model
    critic_checkpointing: Checkpointing = "none"
    # Estimates, on GPUs only. Roles that take turns do not peak together.
    gpu_bytes: dict[Role, int] = field(default_factory=dict)  # each role's peak, with its CUDA context
    peak_bytes: int = 0  # on the fullest GPU
    trainer_tensor_bytes: int = 0  # what a step's `peak_memory_gib` measures
    shortages: int = 0  # one for short micro-batches, and one for a small KV cache
    cpu_bytes: dict[Role, int] = field(
        default_factory=dict
    )  # on the CPU, the peak of each role's ranks together

    @property
    def offloading(self) -> Offload:
        return "all" if self.offload_weights else "optimizer" if self.offload else "none"

    def budget_of(self, role: EngineRole) -> int:
        budgets = {"trainer": self.trainer_budget, "reference": self.reference_budget, **self.other_budgets}
        return budgets[role]

    def with_half_budget(self, role: EngineRole, longest_sample: int) -> "MemoryPlan":
        budget = min(self.budget_of(role), max(self.budget_of(role) // 2, longest_sample))
        if role == "trainer":
            return replace(self, trainer_budget=budget)
        if role == "reference":
            return replace(self, reference_budget=budget)
        return replace(self, other_budgets=self.other_budgets | {role: budget})

    def describe_cpu_bytes(self) -> str:
        roles = ", ".join(f"{role} {size / GIB:.1f}" for role, size in self.cpu_bytes.items())
        return f"{sum(self.cpu_bytes.values()) / GIB:.1f} GiB ({roles})"

    def describe(self) -> str:
        parts = [f"{self.trainer_budget:,} tokens per micro-batch"]
        if self.max_sequences:
            parts[0] += f", {self.cache_bytes / GIB:.2f} GiB of KV cache"
        if self.checkpointing != "none":
            parts.append(f"{self.checkpointing} activation checkpointing")
        if self.sleep:
            parts.append("the rollout engine sleeps during training")
        if self.offload_weights:
            parts.append("weights and optimizer are offloaded")
        elif self.offload:
            parts.append("the optimizer is offloaded")
        return "; ".join(parts)


def usable(gpu_capacity: int) -> float:
    """The rest is left to fragmentation, and to errors of the estimate."""
    return 0.98 * gpu_capacity - GIB


def plan_memory(
    plan: Plan, layout: Layout, gpu_capacity: int | None, host_capacity: float = math.inf
) -> MemoryPlan:
    """The capacities are what is free now. `gpu_capacity` is None on the CPU."""
    inputs = MemoryInputs.of(plan)
    if gpu_capacity is None:
        return budget_cpu(inputs, layout, host_capacity)
    try:
        return budget_gpu(inputs, layout, gpu_capacity, host_capacity)
    except DoesNotFit as error:
        raise DoesNotFit(
            f"{error}. Other processes may hold memory: end them, or choose GPUs by CUDA_VISIBLE_DEVICES"
        ) from None


def shortfall(inputs: MemoryInputs, spec: EngineSpec, gpu_capacity: int) -> float:
    """Estimate quickly what an engine would lack on GPUs of its own, with micro-batches of a fair length."""
    estimate = EngineEstimate(inputs, spec, precision_of(inputs.job, "cuda"))
    tokens = _tokens(inputs, spec, _FAIR_BUDGET)
    need = estimate.training(tokens, "full") if isinstance(spec, LearnerSpec) else estimate.scoring(tokens)
    return max(0, need + _BESIDE_ENGINE - usable(gpu_capacity))


def holds_rollout(inputs: MemoryInputs, gpu_capacity: int) -> bool:
    """Tell quickly whether a replica could fit GPUs of its own."""
    estimate = RolloutEstimate(inputs, precision_of(inputs.job, "cuda"))
    return estimate.awake + estimate.least_cache < usable(gpu_capacity)


def budget_cpu(inputs: MemoryInputs, layout: Layout, host_capacity: float) -> MemoryPlan:
    job, rollout = inputs.job, RolloutEstimate(inputs, layout.precision)
    usual = max(_CPU_BUDGET, inputs.longest_trained)
    if inputs.largest_visual:  # Each row that holds a part of a group encodes its images again.
        usual = max(usual, min(inputs.longest_group, _GOOD_BUDGET))
    memory = MemoryPlan(
        trainer_budget=job.trainer.token_budget or usual,
        reference_budget=job.reference.token_budget or usual,
        cache_bytes=int(max(min(rollout.full_cache, _CPU_CACHE), rollout.least_cache)),
        max_sequences=rollout.max_sequences,
        max_length=inputs.max_length,
        checkpointing=_checkpointings(inputs, layout)[0],
        other_budgets={role: spec.token_budget or usual for role, spec in _extras(inputs).items()},
        critic_checkpointing=_checkpointings(inputs, layout, "critic")[0],
    )
    while True:
        memory = replace(memory, cpu_bytes=_cpu_bytes(inputs, layout, memory))
        if sum(memory.cpu_bytes.values()) <= host_capacity:
            return memory
        if (smaller := shrunk_on_cpu(inputs, layout, memory, keeps_keys=True)) == memory:
            raise DoesNotFit(
                f"the job does not fit {host_capacity / GIB:.1f} GiB of free host memory: it needs "
                f"{memory.describe_cpu_bytes()} with {memory.describe()}. {CPU_ADVICE}"
            )
        memory = smaller


def shrunk_on_cpu(
    inputs: MemoryInputs, layout: Layout, memory: MemoryPlan, *, keeps_keys: bool = False
) -> MemoryPlan:
    """Return the next smaller plan, or an equal one. All roles shrink, as they share their host's memory.

    Blocks are recomputed before rows are halved, because shorter rows repeat prompts and their images.
    With `keeps_keys`, what the job file sets stays as it is.
    """
    job, rollout = inputs.job, RolloutEstimate(inputs, layout.precision)
    least_cache = min(memory.cache_bytes, int(rollout.least_cache))
    smaller = memory
    if not keeps_keys or job.trainer.activation_checkpointing == "auto":
        smaller = replace(smaller, checkpointing="full")
    if job.has_critic and (not keeps_keys or job.critic.activation_checkpointing == "auto"):
        smaller = replace(smaller, critic_checkpointing="full")
    if smaller == memory:
        for role, spec in job.engines().items():
            if not (keeps_keys and spec.token_budget):
                smaller = smaller.with_half_budget(role, inputs.longest_trained)
    if smaller == memory:  # Only the KV cache is left.
        return replace(memory, cache_bytes=least_cache)
    return replace(smaller, cache_bytes=max(memory.cache_bytes // 2, least_cache))


def _cpu_bytes(inputs: MemoryInputs, layout: Layout, memory: MemoryPlan) -> dict[Role, int]:
    """The peaks add up, since a process on the CPU keeps the memory that it has once used."""
    job, precision = inputs.job, layout.precision
    step_tokens = job.groups_in_flight * job.algorithm.samples_per_prompt * inputs.longest_trained
    buckets = _bucket_bytes(inputs, precision)
    ranks: dict[Role, float] = {}
    for role, spec in job.engines().items():
        estimate = EngineEstimate(inputs.of_role(role), spec, precision, "cpu")
        budget = min(memory.budget_of(role), step_tokens)
        if role == "trainer":
            teacher = value_bytes(precision) * _teacher_values(inputs)
            ranks[role] = estimate.training(budget, memory.checkpointing) + buckets + teacher
        elif role == "critic":
            ranks[role] = estimate.training(budget, memory.critic_checkpointing)
        else:
            ranks[role] = estimate.scoring(budget)
    encoder = value_bytes(precision) * inputs.shape.encoder_values(0, inputs.cpu_chunk)
    rollout = RolloutEstimate(inputs, precision).awake + memory.cache_bytes + buckets + encoder
    ranks["rollout"] = job.rollout.tensor * rollout
    pixels = 2 * job.groups_in_flight * inputs.longest_prompt * inputs.pixel_bytes  # as they arrive, and read
    return {
        role: int(count * (_CPU_PROCESS + pixels + size))
        for role, size in ranks.items()
        if (count := len(layout.assignments[role]))
    }


def _bucket_bytes(inputs: MemoryInputs, precision: Precision) -> float:
    """Each side of a weight sync has two buckets."""
    job, value = inputs.job, value_bytes(precision)
    bucket = max(job.sync.bucket_mib * 2**20, value * inputs.parameter_counts.largest_piece)
    return job.algorithm.is_online * 2 * min(bucket, value * inputs.shape.parameters)


def budget_gpu(
    inputs: MemoryInputs, layout: Layout, gpu_capacity: int, host_capacity: float = math.inf
) -> MemoryPlan:
    job = inputs.job
    if not layout.assignments["trainer"]:
        return _GpuBudget(inputs, layout, gpu_capacity, []).plan_without_trainer()
    # The fullest node holds this share of what is offloaded.
    share = layout.widest_bundle / max(spec.parallel.ranks for spec in job.engines().values())
    needs = {each: min(1, share) * host_bytes(inputs, layout.precision, each) for each in _offloads(job)}
    host_room = max(0, host_capacity - _HOST_PER_GPU * layout.widest_bundle)
    offloads = [each for each, need in needs.items() if need <= host_room]
    host = ""
    if too_large := [need for need in needs.values() if need > host_room]:
        host = (
            f"offloading needs {too_large[0] / GIB:,.1f} GiB of host memory on one node, "
            f"and {host_room / GIB:,.1f} are usable"
        )
    if not offloads:
        raise DoesNotFit(host)
    # What the other roles get, the most first.
    choices: list[tuple[int, Checkpointing]] = [(tokens, "none") for tokens in (GPU_BUDGET, _FAIR_BUDGET)]
    if job.has_critic:
        fast, *slow = _checkpointings(inputs, layout, "critic")
        choices = [(_GOOD_BUDGET, fast), (_FAIR_BUDGET, fast), *product((_FAIR_BUDGET, 0), slow or [fast])]
    fair = _tokens(inputs, job.trainer, _FAIR_BUDGET)

    def plans_with(allowed: list[Offload]) -> list[MemoryPlan]:
        gpu = _GpuBudget(inputs, layout, gpu_capacity, allowed)
        return [gpu.plan(own, *choice) for own in _checkpointings(inputs, layout) for choice in choices]

    def merit(plan: MemoryPlan) -> int:
        return min(plan.trainer_budget, fair) if plan.peak_bytes <= usable(gpu_capacity) else 0

    plans = plans_with(offloads)
    if max(map(merit, plans)) < fair and offloads[1:]:  # Streamed moments leave room for longer rows.
        plans += [plan for plan in plans_with(offloads[1:]) if plan.sleep]
    if merit(best := max(plans, key=merit)):  # the first, of equals
        return best
    least = plans[-1]
    roles = ", ".join(f"{role} {size / GIB:.1f}" for role, size in least.gpu_bytes.items())
    raise DoesNotFit(
        f"the job does not fit {gpu_capacity / GIB:.3g} GiB of free GPU memory, of which "
        f"{max(0, usable(gpu_capacity)) / GIB:.1f} are usable: with {least.trainer_budget:,} tokens per "
        f"micro-batch and trainer.parallel at {job.trainer.parallel.describe()}, its fullest GPU needs "
        f"{least.peak_bytes / GIB:.1f} GiB (each role's peak: {roles}){host and f'; {host}'}",
        least.peak_bytes,
    )


def host_bytes(inputs: MemoryInputs, precision: Precision, offload: Offload) -> int:
    """Add up all offloaded state. LoRA's base, like a reference, is one frozen copy of the model."""
    total = 0.0
    for role, spec in inputs.job.engines().items():
        own = inputs.of_role(role)
        trained = own.parameter_counts.trained if isinstance(spec, LearnerSpec) else 0
        has_frozen = not trained or own.parameter_counts.is_adapted
        frozen = value_bytes(precision) * own.shape.parameters if has_frozen else 0
        if spec.cpu_offload:  # FSDP pins the weights and their gradients, but not the moments.
            size = _pinning(own, spec) * (8 * trained + frozen) + 8 * trained
        elif role == "trainer":
            size = {"none": 0, "optimizer": 8 * trained, "all": 12 * trained + frozen}[offload]
        else:
            size = 0
        total += spec.parallel.replicate * size
    return int(total)


def _pinning(inputs: MemoryInputs, spec: EngineSpec) -> float:
    """FSDP pins each shard by itself, and torch rounds a pinned block up to a power of two."""
    ranks = spec.parallel.ranks // (spec.parallel.replicate * spec.parallel.pipeline)
    shards = [math.ceil(math.prod(dims) / ranks) for dims in inputs.shape.shapes.values()]
    return sum(1 << (size - 1).bit_length() for size in shards) / sum(shards)


def _offloads(job: JobSpec) -> list[Offload]:
    """List what the trainer may move to the host while a rollout engine samples, the least first."""
    if job.trainer.idle_offload != "auto":
        return [job.trainer.idle_offload]
    if job.trainer.cpu_offload or job.rollout.max_staleness or not job.algorithm.is_online:
        return ["none"]
    return ["none", "optimizer"] if job.trainer_scores_during_rollout else ["none", "optimizer", "all"]


def _tokens(inputs: MemoryInputs, spec: EngineSpec, tokens: int) -> int:
    """Give each rank `tokens` of a row, unless the job or its longest sample says otherwise."""
    return spec.token_budget or max(tokens * spec.parallel.context, inputs.longest_trained)


def _checkpointings(
    inputs: MemoryInputs, layout: Layout, role: EngineRole = "trainer"
) -> list[Checkpointing]:
    """The fastest comes first."""
    spec = inputs.job.trainer if role == "trainer" else inputs.job.critic
    if spec.activation_checkpointing != "auto":
        return [spec.activation_checkpointing]
    return [
        "selective" if compiles(spec, inputs.of_role(role).shape, layout.device) else "none",
        "full",
    ]


def _ample_budget(inputs: MemoryInputs) -> int:
    return LINEAR_ATTENTION_BUDGET if inputs.shape.convolution else GPU_BUDGET


def _extras(inputs: MemoryInputs) -> dict[EngineRole, EngineSpec]:
    return {role: spec for role, spec in inputs.job.engines().items() if role in ("critic", "reward_model")}


def _teacher_values(inputs: MemoryInputs) -> float:
    """A student rank holds a copy of the teacher's head, and the teacher's hidden states for two rows."""
    job = inputs.job
    if not isinstance(job.algorithm, DistillSpec) or job.algorithm.top_k:
        return 0
    teacher, budget = (
        inputs.of_role("reference").shape,
        max(_ample_budget(inputs), inputs.longest_trained),
    )
    return teacher.hidden * (teacher.vocabulary / job.trainer.parallel.tensor + 2 * budget)


class _GpuBudget:
    def __init__(
        self, inputs: MemoryInputs, layout: Layout, gpu_capacity: int, offloads: list[Offload]
    ) -> None:
        self._offloads = offloads
        self._inputs, self._layout, self._room = inputs, layout, usable(gpu_capacity)
        self._job = job = inputs.job
        self._trainer = EngineEstimate(inputs, job.trainer, layout.precision)
        self._others: dict[EngineRole, tuple[EngineSpec, EngineEstimate]] = {
            role: (spec, EngineEstimate(inputs.of_role(role), spec, layout.precision))
            for role, spec in job.engines().items()
            if role != "trainer"
        }
        rollout = RolloutEstimate(inputs, layout.precision, on_gpu=True, pauses=pauses_rollout(job, layout))
        self._rollout = rollout
        self._good_cache = max(min(rollout.full_cache, gpu_capacity * _GOOD_CACHE_SHARE), rollout.least_cache)

        value, samples = value_bytes(layout.precision), job.algorithm.is_online
        self._buckets = _bucket_bytes(inputs, layout.precision)
        by_nccl = samples and layout.transport == "nccl"
        self._trainer_base = _process(job.trainer.parallel.ranks > 1 or by_nccl) + self._buckets
        self._trainer_base += value * _teacher_values(inputs)
        rollout_base = samples * _process(job.rollout.tensor > 1 or by_nccl) + by_nccl * self._buckets
        self._awake = rollout_base + rollout.awake
        self._asleep = rollout_base + rollout.asleep

    def budget(self, spec: EngineSpec, tokens: int) -> int:
        return _tokens(self._inputs, spec, tokens)

    def plan(
        self, checkpointing: Checkpointing, others_tokens: int, critic_checkpointing: Checkpointing
    ) -> MemoryPlan:
        """Return the best plan that fits the GPU or, if there is none, the smallest."""
        job, shared = self._job, self._layout.colocated
        others = {role: self._peak(role, others_tokens, critic_checkpointing) for role in self._others}
        room = self._room - shared * sum(others.values())
        sleep = shared and self._sleeps(checkpointing, room)
        frees_memory = sleep and self._layout.rollout_engine == "vllm"
        offloads = self._offloads if sleep else self._offloads[:1]

        def overflows(offload: Offload, budget: int) -> bool:
            is_spare = budget > self.budget(job.trainer, GPU_BUDGET)  # The KV cache then comes first.
            cache = max(self._good_cache, is_spare * self._rollout.full_cache)
            beside = self._asleep if frees_memory else self._awake + cache
            training = self._trainer.training(budget, checkpointing, offload)
            if self._trainer_base + training + shared * beside > room:
                return True
            # The trainer may score rows of this length beside a rollout engine that is awake.
            rollout = self._awake + self._rollout.least_cache
            return (
                shared
                and self._job.trainer_scores_during_rollout
                and self._waiting(offloads[-1], budget) + rollout > room
            )

        for offload in offloads:  # The last one stays if none suffices.
            budget = self._largest_budget(partial(overflows, offload))
            if self._suffices(offload, budget, room):
                break
        training = self._trainer_base + self._trainer.training(budget, checkpointing, offload)
        waiting = self._waiting(offload, budget) if frees_memory else training
        cache_room = int(room - self._awake - shared * waiting)
        cache = max(min(self._rollout.full_cache, cache_room), self._rollout.least_cache)
        sampling = self._awake + cache
        peak = max(training, sampling, *others.values())
        if shared:
            syncing = (
                self._trainer_base + self._trainer.sending(offload) + self._asleep + self._rollout.weights
            )
            peak = sum(others.values()) + max(training + self._asleep, waiting + sampling, syncing)
        roles: dict[Any, float] = {"trainer": training, **others, "rollout": sampling}
        return MemoryPlan(
            trainer_budget=budget,
            reference_budget=self.budget(job.reference, others_tokens),
            other_budgets={
                role: self.budget(spec, others_tokens) for role, spec in _extras(self._inputs).items()
            },
            critic_checkpointing=critic_checkpointing,
            cache_bytes=int(cache),
            max_sequences=self._rollout.sequences_in(cache),
            max_length=self._inputs.max_length,
            checkpointing=checkpointing,
            sleep=sleep,
            offload=offload != "none",
            offload_weights=offload == "all",
            gpu_bytes={role: int(size) for role, size in roles.items() if size},
            peak_bytes=int(peak),
            trainer_tensor_bytes=int(training - self._trainer_base + self._buckets),
            shortages=(budget < self.budget(job.trainer, _FAIR_BUDGET)) + (cache < int(self._good_cache)),
        )

    def plan_without_trainer(self) -> MemoryPlan:
        """The KV cache gets what the rollout engine and a reward model leave."""
        others = {role: self._peak(role, _FAIR_BUDGET, "none") for role in self._others}
        fixed = self._awake + self._buckets + (sum(others.values()) if self._layout.colocated else 0)
        cache = max(min(self._rollout.full_cache, self._room - fixed), self._rollout.least_cache)
        if (peak := max([fixed + cache, *others.values()])) > self._room:
            raise DoesNotFit(
                f"the evaluation needs {peak / GIB:.1f} GiB on its fullest GPU, and "
                f"{max(0, self._room) / GIB:.1f} are usable; raise 'gpus' or rollout.tensor, "
                "or lower rollout.max_new_tokens",
                peak,
            )
        return MemoryPlan(
            trainer_budget=0,
            reference_budget=0,
            other_budgets={role: self.budget(spec, _FAIR_BUDGET) for role, (spec, _) in self._others.items()},
            cache_bytes=int(cache),
            max_sequences=self._rollout.sequences_in(cache),
            max_length=self._inputs.max_length,
            peak_bytes=int(peak),
        )

    def _peak(self, role: EngineRole, tokens: int, checkpointing: Checkpointing) -> float:
        """These roles keep their memory throughout."""
        spec, estimate = self._others[role]
        budget = self.budget(spec, tokens)
        tensors = estimate.training(budget, checkpointing) if role == "critic" else estimate.scoring(budget)
        return _process(spec.parallel.ranks > 1) + tensors

    def _sleeps(self, checkpointing: Checkpointing, room: float) -> bool:
        if self._job.trainer.idle_offload in ("optimizer", "all"):
            return True
        # Samples that run ahead must not be dropped, and the transformers engine keeps its weights.
        if self._job.rollout.max_staleness or self._layout.rollout_engine != "vllm":
            return False
        training = self._trainer.training(self.budget(self._job.trainer, _GOOD_BUDGET), checkpointing)
        return self._trainer_base + training + self._awake + self._good_cache > room

    def _largest_budget(self, overflows: Callable[[int], bool]) -> int:
        least, most = (self.budget(self._job.trainer, tokens) for tokens in (0, _ample_budget(self._inputs)))
        budgets = [least, *range(least // _BUDGET_STEP * _BUDGET_STEP + _BUDGET_STEP, most + 1, _BUDGET_STEP)]
        return budgets[max(0, bisect_left(budgets, True, key=overflows) - 1)]

    def _suffices(self, offload: Offload, budget: int, room: float) -> bool:
        return self._waiting(offload, budget) + self._awake + self._good_cache <= room

    def _waiting(self, offload: Offload, budget: int) -> float:
        """Return the most that a trainer rank holds while the rollout engine has its KV cache."""
        # Only under `all` does the KV cache stay asleep until a sync ends.
        held = self._trainer.resting(offload) if offload == "all" else self._trainer.sending(offload)
        scoring = self._trainer.scoring(budget, offload) if self._job.trainer_scores_during_rollout else 0
        # A trainer that keeps its weights starts beside the rollout engine, before it has any buckets.
        starting = self._trainer.starting_offloaded() - self._buckets if offload == "optimizer" else 0
        return self._trainer_base + max(held, scoring, starting)


def _process(has_peers: bool) -> float:
    return _PROCESS + has_peers * _NCCL
