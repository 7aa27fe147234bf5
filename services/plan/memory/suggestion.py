"""A search finds the layout with the fewest GPUs that fits a job."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

from pydantic import ValidationError

from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput
from paceline.services.plan.feasibility import check_layouts
from paceline.services.plan.layout import Layout, count_gpus, make_layout
from paceline.services.plan.memory.budget import budget_gpu, host_bytes, usable
from paceline.services.plan.memory.engine_estimate import EngineEstimate
from paceline.services.plan.memory.inputs import GIB, MemoryInputs
from paceline.services.plan.memory.rollout_estimate import RolloutEstimate

Changes = dict[str, Any]  # by dotted key
_RANKS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_WITHIN_NODE = (1, 2, 4, 8)
_AUTOMATIC: Changes = {
    "trainer.token_budget": None,
    "trainer.activation_checkpointing": "auto",
    "trainer.idle_offload": "auto",
    "trainer.reshard_after_forward": None,
    "reference.token_budget": None,
    "critic.token_budget": None,
    "critic.activation_checkpointing": "auto",
    "critic.reshard_after_forward": None,
    "reward_model.token_budget": None,
    "rollout.cache_gib": None,
}


class Suggestion(NamedTuple):
    job: JobSpec
    gpus: int
    changes: Changes
    host_bytes: int

    @property
    def overrides(self) -> str:
        """The command line takes the changes in this form."""
        words = {None: "null", True: "true"}
        return " ".join(
            f"{key}={words[value] if value is None or value is True else value}"
            for key, value in self.changes.items()
        )


def advice(inputs: MemoryInputs, layout: Layout, gpu_capacity: int) -> str:
    best, options = suggest(inputs, layout, gpu_capacity), []
    if best:
        options.append(f"{count_gpus(best.gpus)} with `{best.overrides}`")
    if not best or best.gpus > layout.cluster_gpus:
        slow = suggest(inputs, layout, gpu_capacity, cpu_offload=True)
        if slow and slow.gpus <= layout.cluster_gpus:
            host = f"{slow.host_bytes / GIB:,.0f} GiB of host memory"
            options.append(f"{count_gpus(slow.gpus)} and {host}, more slowly, with `{slow.overrides}`")
    if not options:
        return (
            f"No layout of up to {_RANKS[-1]} such GPUs fits; "
            "lower rollout.max_new_tokens, or take a smaller model or larger GPUs"
        )
    return f"It would fit {', or '.join(options)}"


def suggest(
    inputs: MemoryInputs, layout: Layout, gpu_capacity: int, *, cpu_offload: bool = False
) -> Suggestion | None:
    """It takes more GPUs than the cluster has only if it must."""
    search, best = _Search(inputs, layout, gpu_capacity, cpu_offload), None
    own = (inputs.job.trainer.parallel.ranks, int(min(layout.cluster_gpus, _RANKS[-1])))
    if (same := search.attempt({})) and same.gpus <= layout.cluster_gpus:
        return search.trimmed(same)
    for ranks in sorted({*_RANKS, *own}):
        if best and ranks >= best.gpus:
            break
        for found in search.with_ranks(ranks):
            best = found if not best or found.gpus < best.gpus else best
    return search.trimmed(best) if best else None


class _Search:
    def __init__(self, inputs: MemoryInputs, layout: Layout, gpu_capacity: int, cpu_offload: bool) -> None:
        self._inputs, self._layout, self._gpu_capacity = inputs, layout, gpu_capacity
        self._job = job = inputs.job
        self._roles = roles = list(job.engines())
        self._eased = _AUTOMATIC | {f"{role}.cpu_offload": True for role in roles if cpu_offload}
        self._rollout_widths = [tensor for tensor in _WITHIN_NODE if self._holds_rollout(tensor)]

    def with_ranks(self, ranks: int) -> Iterator[Suggestion]:
        """Yield the simplest layout that fits, for each placement."""
        job = self._job
        if not self._rollout_widths:
            return
        parallels = [parallel for parallel in self._parallels(ranks) if self._holds_trainer(parallel)]
        for placement in (job.placement, "colocated" if job.placement == "separate" else "separate"):
            attempts = (
                self.attempt(
                    self._laid_out(parallel)
                    | {"rollout.tensor": tensor, "placement": placement}
                    | {"rollout.replicas": min(job.rollout.replicas, max(1, ranks // tensor))}
                )
                for parallel, tensor in product(parallels, self._rollout_widths)
            )
            if found := next(filter(None, attempts), None):
                yield found

    def _laid_out(self, parallel: ParallelSpec) -> Changes:
        """Another model than the policy may split differently, so it takes FSDP over as many ranks."""
        changes: Changes = {}
        for role in self._roles:
            is_like_policy = (
                not self._job.critic.model if role == "critic" else role not in self._inputs.others
            )
            own = parallel if is_like_policy else ParallelSpec(fsdp=parallel.ranks)
            changes |= {f"{role}.parallel.{axis}": degree for axis, degree in own}
        return changes

    def attempt(self, changes: Changes) -> Suggestion | None:
        return self._fitting(changes | self._eased)

    def trimmed(self, found: Suggestion) -> Suggestion:
        """Keep those of the job's own settings that are not in the way."""
        for key in self._eased:
            if key in found.changes:
                found = self._fitting({k: v for k, v in found.changes.items() if k != key}) or found
        return found

    def _fitting(self, changes: Changes) -> Suggestion | None:
        changes = {key: value for key, value in changes.items() if _setting(self._job, key) != value}
        try:
            job = _changed(self._job, changes)
            check_layouts(
                job, self._inputs.shape, {role: own[0] for role, own in self._inputs.others.items()}
            )
            gpus, has_vllm = self._layout.cluster_gpus, self._layout.rollout_engine == "vllm"
            layout = make_layout(
                job, gpus, architecture=self._inputs.shape.architecture, assume_vllm=has_vllm
            )
            inputs = replace(self._inputs, job=job)
            memory = budget_gpu(inputs, layout, self._gpu_capacity)
        except (BadInput, ValidationError):
            return None
        return Suggestion(job, layout.gpus, changes, host_bytes(inputs, layout, memory))

    def _parallels(self, ranks: int) -> Iterator[ParallelSpec]:
        """FSDP alone comes first, but experts are spread where they can be: gathering them all costs most."""
        shape = self._inputs.shape
        degrees = _WITHIN_NODE if shape.on_torchtitan else (1,)
        splits = sorted(product(degrees, repeat=3), key=lambda split: (split[0] * split[1] * split[2], split))
        for pipeline, context, tensor in splits:
            fsdp, left_over = divmod(ranks, pipeline * context * tensor)
            if not left_over:
                pool = ranks // pipeline
                expert = max(n for n in degrees if not pool % n and not (shape.experts or 1) % n)
                yield ParallelSpec(
                    fsdp=fsdp, tensor=tensor, context=context, pipeline=pipeline, expert=expert
                )

    # These two rule out most layouts before any is planned in full.

    def _holds_trainer(self, parallel: ParallelSpec) -> bool:
        if parallel.pipeline > self._inputs.shape.layers:
            return False
        offloads = self._job.trainer.cpu_offload or "trainer.cpu_offload" in self._eased
        update = {"parallel": parallel, "cpu_offload": offloads, "reshard_after_forward": None}
        estimate = EngineEstimate(
            self._inputs, self._job.trainer.model_copy(update=update), self._layout.precision
        )
        return estimate.training(self._inputs.longest_trained, "full") < usable(self._gpu_capacity)

    def _holds_rollout(self, tensor: int) -> bool:
        rollout = self._job.rollout.model_copy(update={"tensor": tensor, "cache_gib": None})
        inputs = replace(self._inputs, job=self._job.model_copy(update={"rollout": rollout}))
        estimate = RolloutEstimate(inputs, self._layout.precision)
        return estimate.awake + estimate.least_cache < usable(self._gpu_capacity)


def _setting(job: JobSpec, key: str) -> Any:
    return reduce(getattr, key.split("."), job)


def _changed(job: JobSpec, changes: Changes) -> JobSpec:
    settings = job.model_dump()
    for key, value in changes.items():
        *sections, name = key.split(".")
        reduce(dict.__getitem__, sections, settings)[name] = value
    return JobSpec.model_validate(settings)
