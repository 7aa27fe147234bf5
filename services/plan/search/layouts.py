"""One search derives the layout keys that a job leaves unset, from its models and the cluster's GPUs.

For a number of GPUs, it tries the layouts that use them all, those that communicate least first. It takes
the first that leaves room for long micro-batches and a good KV cache, or else the best that fits.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from paceline.protocol.config.engines import MAX_RANKS, ParallelSpec
from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.config.rollout import MAX_REPLICAS, RolloutSpec
from paceline.protocol.config.spec import Spec
from paceline.protocol.errors import BadInput
from paceline.services.plan.layout import Layout, make_layout, placements
from paceline.services.plan.limits.cluster import Cluster, count_gpus, describe_supply, fits, total_gpus
from paceline.services.plan.limits.feasibility import check_engine, check_rollout_tensor
from paceline.services.plan.memory.budget import DoesNotFit, MemoryPlan, budget_gpu, holds_rollout, shortfall
from paceline.services.plan.memory.inputs import MemoryInputs

Section = TypeVar("Section", bound=Spec)
Parallels = dict[EngineRole, ParallelSpec]
# Unless a job names a number of GPUs, it gets one of these.
GPU_COUNTS = (*range(1, 9), *range(16, 81, 8), 96, 128, 192, 256, 384, 512)
_DEGREES = (1, 2, 4, 8)
# A rank reads this many parameters in a millisecond, which is about what a token's all-reduces take.
_LEAST_ROLLOUT_SHARD = 2 * 10**9
_SHORTER_ROWS_SAVE = 1 / 4  # of a GPU, at the very most
_TRAINING_PASSES = 3  # Forward and backward take as long as this many forward passes.
_SMALL_STATE = 1 / 8  # of a GPU; state that is no larger is not worth sharding beyond a node


class Choice(NamedTuple):
    job: JobSpec  # with the derived values, which still count as unset
    layout: Layout
    memory: MemoryPlan


class _Option(NamedTuple):
    parallel: ParallelSpec
    shortfall: float
    may_fit: bool


def layout_keys(job: JobSpec, layout: Layout) -> dict[str, Any]:
    """A checkpoint records these, so that a resume can keep its layout."""
    placement = "colocated" if layout.colocated else "separate"
    overlaps = job.rollout.max_staleness > 0
    own = {"device": layout.device, "placement": placement, "overlaps": overlaps, "given": _given_keys(job)}
    return job.layout_keys() | own


def _given_keys(job: JobSpec) -> list[str]:
    return [*filter(job.is_set, job.layout_keys()), *([] if job.placement == "auto" else ["placement"])]


class Search:
    def __init__(self, inputs: MemoryInputs, cluster: Cluster, *, has_trainer: bool = True) -> None:
        self._inputs, self._job, self._cluster = inputs, inputs.job, cluster
        self._has_trainer = has_trainer
        self._engines = self._job.engines()
        self._roles = [role for role in self._engines if has_trainer or role != "trainer"]
        self._degrees = [degree for degree in _DEGREES if degree <= cluster.node_gpus]
        self._options = cache(self._find_options)
        self._refusals: dict[int, list[BadInput]] = {}  # by the number of GPUs

    def choose(self, recorded: Mapping[str, Any] | None = None) -> Choice:
        """A resume keeps the recorded layout if the job still allows it, and it fits."""
        if not self._cluster.gpus:
            raise BadInput("the number of GPUs is 0, and the job asks for some; see 'gpus' and 'device'")
        if recorded and recorded["device"] != "cpu" and (kept := self._kept(recorded)):
            return kept
        allowed, counts = placements(self._job), self._counts()
        # Overlapped rollouts are worth more GPUs. Otherwise roles part only if they must.
        attempts = list(product(counts, allowed))
        if self._job.rollout.max_staleness:
            attempts = [(gpus, colocated) for colocated in allowed for gpus in counts]
        for gpus, colocated in attempts:
            if choice := self._best(gpus, colocated):
                return choice
        raise self._refusal(max(counts))

    def _counts(self) -> list[int]:
        job, cluster = self._job, self._cluster
        if job.gpus != "auto":
            gpus = cluster.offered_gpus if job.gpus == "all" else job.gpus
            # The number was chosen for training, so an evaluation may take fewer.
            return [gpus] if self._has_trainer else list(range(gpus, 0, -1))
        # A job that gives the trainer's size has said how many GPUs it wants.
        if not cluster.is_shared and not job.is_set("trainer.parallel.fsdp"):
            return list(range(cluster.gpus, 0, -1))
        counts = {*GPU_COUNTS, min(cluster.gpus, GPU_COUNTS[-1]), *map(self._gpus_as_written, (True, False))}
        return sorted(gpus for gpus in counts if gpus <= cluster.gpus)

    def _kept(self, recorded: Mapping[str, Any]) -> Choice | None:
        job, own = self._job, self._job.layout_keys()
        if own.keys() - recorded.keys() or any(job.is_set(key) and own[key] != recorded[key] for key in own):
            return None
        if set(recorded.get("given", ())).difference(_given_keys(job)):  # The user has removed one.
            return None
        overlaps = job.rollout.max_staleness > 0
        if recorded.get("overlaps", overlaps) != overlaps:  # Another placement may now be better.
            return None
        parallels = {
            role: _derived(spec.parallel, **{a: recorded[f"{role}.parallel.{a}"] for a, _ in spec.parallel})
            for role, spec in self._engines.items()
        }
        sizes = {key: recorded.get(f"rollout.{key}", 1) for key in ("replicas", "tensor")}
        if sizes["tensor"] not in self._rollout_widths():
            return None
        for colocated in placements(job):
            if recorded["placement"] == ("separate" if colocated else "colocated"):
                continue
            choice = self._attempt(0, parallels, _derived(job.rollout, **sizes), colocated)
            if choice and job.gpus in ("auto", choice.layout.gpus):
                return choice
            if choice and job.gpus == "all" and choice.layout.gpus >= self._cluster.offered_gpus:
                return choice
        return None

    def _best(self, gpus: int, colocated: bool) -> Choice | None:
        if gpus > self._cluster.gpus:
            return None
        found = []
        for parallels, rollout in self._colocated(gpus) if colocated else self._separate(gpus):
            choice = self._attempt(gpus, parallels, rollout, colocated)
            if choice and choice.layout.gpus == gpus:
                if not any(_drawbacks(choice)):
                    return choice
                found.append(choice)
        return min(found, key=_drawbacks, default=None)

    def _attempt(
        self, gpus: int, parallels: Parallels, rollout: RolloutSpec, colocated: bool
    ) -> Choice | None:
        engines = {role: _derived(self._engines[role], parallel=own) for role, own in parallels.items()}
        job, cluster = _derived(self._job, rollout=rollout, **engines), self._cluster
        try:
            shape = self._inputs.shape
            layout = make_layout(
                job,
                cluster,
                architecture=shape.architecture,
                has_experts=bool(shape.experts),
                colocated=colocated,
                has_trainer=self._has_trainer,
            )
            if not fits(layout.bundles, cluster.nodes):
                supply = describe_supply(layout.bundles, cluster.nodes)
                raise DoesNotFit(f"{supply}; each bracket of the job must fit on one node")
            memory = budget_gpu(replace(self._inputs, job=job), layout, cluster.gpu_bytes, cluster.host_bytes)
        except BadInput as error:
            self._refusals.setdefault(gpus, []).append(error)
            return None
        return Choice(job, layout, memory)

    def _refusal(self, gpus: int) -> BadInput:
        needed = max(gpus, min(map(self._gpus_as_written, placements(self._job))))
        given = ", ".join(f"{key}: {self._job.value_of(key)}" for key in _given_keys(self._job))
        if needed > (supply := min(gpus, self._cluster.gpus)):
            cause = f" for {given}" if given and needed > gpus else ""
            return DoesNotFit(f"the number of GPUs is {supply}, and the job needs {needed}{cause}")
        if most := max(self._refusals, default=0):
            return min(self._refusals[most], key=lambda error: getattr(error, "peak_bytes", math.inf))
        return DoesNotFit(f"no layout of this model uses {count_gpus(gpus)} with {given}")

    def _gpus_as_written(self, colocated: bool) -> int:
        rollout = self._job.rollout
        sizes = [self._engines[role].parallel.ranks for role in self._roles]
        sizes.append(rollout.replicas * rollout.tensor if self._job.algorithm.is_online else 0)
        return max(sizes) if colocated else sum(sizes)

    def _colocated(self, gpus: int) -> Iterator[tuple[Parallels, RolloutSpec]]:
        """The other roles span the trainer's GPUs, and split as it does, if their keys allow that."""
        if self._gpus_as_written(colocated=True) > gpus:
            return
        ranks = gpus
        if self._has_trainer and not self._options("trainer", gpus):  # Its keys fix its size.
            ranks = self._job.trainer.parallel.ranks
        options = {
            role: [option.parallel for option in self._options(role, ranks)] or [self._engines[role].parallel]
            for role in self._roles
        }
        for wanted, rollout in product(options.get("trainer", [None]), self._rollouts(ranks)):
            yield {r: own[own.index(wanted) if wanted in own else 0] for r, own in options.items()}, rollout

    def _separate(self, gpus: int) -> Iterator[tuple[Parallels, RolloutSpec]]:
        """The other engines get a small share. The trainer and the rollout engines halve what is left."""
        pool = self._engine_gpus(gpus)
        others = {role: self._apart(role, gpus, pool) for role in self._roles if role != "trainer"}
        taken = sum(parallel.ranks for parallel in others.values())
        left = gpus - taken
        for ranks in self._trainer_sizes(left, pool - taken):
            trainer: Parallels = {}
            if ranks:
                option = self._options("trainer", ranks)[0]
                if not option.may_fit and gpus in self._refusals:
                    continue
                trainer["trainer"] = option.parallel
            for rollout in self._rollouts(left - ranks):
                if rollout.replicas * rollout.tensor == left - ranks or not self._job.algorithm.is_online:
                    yield trainer | others, rollout

    def _engine_gpus(self, gpus: int) -> int:
        """Where their pools do not allow the usual shares, return all engines' GPUs together, or else 0."""
        pools = self._job.pools
        if not (pools.are_apart and self._has_trainer):
            return 0
        most = total_gpus(self._cluster.nodes_in(pools.trainer))
        least = gpus - total_gpus(self._cluster.nodes_in(pools.rollout))
        if least > gpus / 2:
            return least
        return most if most < gpus * 3 / 4 else 0

    def _trainer_sizes(self, gpus: int, rest_of_pool: int) -> Iterator[int]:
        """Whole nodes, and even parts of one, come first."""
        if not self._has_trainer:
            yield 0
            return
        node, sizes = self._cluster.node_gpus, {gpus}
        if self._job.algorithm.is_online:
            rollout, parallel = self._job.rollout, self._job.trainer.parallel
            sizes = {*range(1, 16), *range(16, min(gpus, MAX_RANKS), 8)}
            sizes |= {parallel.ranks, rest_of_pool, gpus - rollout.replicas * rollout.tensor}
        for size in sorted(sizes, key=lambda n: (n % node > 0 and node % n > 0, abs(2 * n - gpus), n)):
            if 0 < size <= gpus and self._options("trainer", size):
                yield size

    def _apart(self, role: EngineRole, gpus: int, pool: int) -> ParallelSpec:
        """A critic trains, and so has more work than a model that only scores."""
        least, counts = gpus // (4 if role == "critic" else 8), list(GPU_COUNTS)
        if pool:
            work = {each: _TRAINING_PASSES if each in ("trainer", "critic") else 1 for each in self._roles}
            least, counts = pool * work[role] // sum(work.values()), list(range(1, pool))
        if not self._job.is_set(f"{role}.parallel.fsdp"):
            for ranks in (count for count in counts if least <= count < gpus):
                if (options := self._options(role, ranks)) and not options[0].shortfall:
                    return options[0].parallel
        return self._engines[role].parallel

    def _rollouts(self, gpus: int) -> list[RolloutSpec]:
        """Replicas are as narrow as they can be, but a group goes to one, so more than groups would idle.

        They then get wider, unless the model is too small to decode any faster that way.
        """
        job, rollout = self._job, self._job.rollout
        if not job.algorithm.is_online:
            return [rollout]
        found = []
        for tensor in self._rollout_widths():
            replicas = rollout.replicas if job.is_set("rollout.replicas") else gpus // tensor
            try:
                check_rollout_tensor(tensor, self._inputs.shape)
            except BadInput:
                continue
            if 0 < replicas <= MAX_REPLICAS and replicas * tensor <= gpus:
                found.append(_derived(rollout, replicas=replicas, tensor=tensor))
        holding = [
            own
            for own in found
            if holds_rollout(replace(self._inputs, job=_derived(job, rollout=own)), self._cluster.gpu_bytes)
        ]
        useful_width = max(1, self._inputs.shape.parameters // _LEAST_ROLLOUT_SHARD)

        def useful_gpus(own: RolloutSpec) -> int:
            return min(own.replicas, job.groups_in_flight) * min(own.tensor, useful_width)

        # If none can fit, the widest stays, for a refusal's numbers.
        return sorted(holding or found[-1:], key=useful_gpus, reverse=True)

    def _rollout_widths(self) -> list[int]:
        job = self._job
        if job.is_set("rollout.tensor"):
            return [job.rollout.tensor]
        may_use_vllm = (
            self._cluster.has_vllm and job.rollout.engine != "transformers" and not job.deterministic
        )
        return self._degrees if may_use_vllm else [1]

    def _find_options(self, role: EngineRole, ranks: int) -> list[_Option]:
        """Those with room come first. If none can fit, the smallest stays, for a refusal's numbers."""
        spec, inputs, options = self._engines[role], self._inputs.of_role(role), []
        for axes in self._splits(role, ranks):
            try:
                ParallelSpec(**axes)
                own = _derived(spec, parallel=_derived(spec.parallel, **axes))
                check_engine(role, own, inputs.shape)
            except (BadInput, ValidationError):
                continue
            if own.parallel.ranks == ranks:
                lacking = shortfall(inputs, own, capacity := self._cluster.gpu_bytes)
                options.append(_Option(own.parallel, lacking, lacking < _SHORTER_ROWS_SAVE * capacity))
        options.sort(key=lambda option: option.shortfall)
        return options[:1] + [option for option in options[1:] if option.may_fit]

    def _splits(self, role: EngineRole, ranks: int) -> Iterator[dict[str, int]]:
        """FSDP alone comes first, but experts are spread where they can be: gathering them all costs most."""
        written, inputs = self._engines[role].parallel, self._inputs.of_role(role)
        given = {axis: getattr(written, axis) for axis in written.model_fields_set}
        degrees = self._degrees if inputs.shape.on_torchtitan else [1]
        choices = ([given[axis]] if axis in given else degrees for axis in ("pipeline", "context", "tensor"))
        for pipeline, context, tensor in sorted(product(*choices), key=lambda each: (math.prod(each), each)):
            data, left_over = divmod(ranks, pipeline * context * tensor)
            if left_over:
                continue
            replicate = given.get("replicate", self._copies(role, ranks, data))
            fsdp = given.get("fsdp", data // replicate)
            pool = math.gcd(fsdp * context * tensor, inputs.shape.experts or 1)
            expert = given.get("expert", max(degree for degree in degrees if not pool % degree))
            within = {"tensor": tensor, "context": context, "pipeline": pipeline, "expert": expert}
            yield {"fsdp": fsdp, "replicate": replicate} | within

    def _copies(self, role: EngineRole, ranks: int, data_ranks: int) -> int:
        """A small model is sharded within each node, so that only its gradients cross the network."""
        if self._job.is_set(f"{role}.parallel.fsdp"):
            return max(1, data_ranks // self._engines[role].parallel.shards)
        node, inputs = self._cluster.node_gpus, self._inputs.of_role(role)
        state = 2 * inputs.shape.parameters + 14 * inputs.parameter_counts.trained
        nodes, left_over = divmod(ranks, node)
        is_small = state / node <= _SMALL_STATE * self._cluster.gpu_bytes
        return nodes if is_small and node > 1 and not left_over and not data_ranks % nodes else 1


def _drawbacks(choice: Choice) -> tuple[int, int, int]:
    return choice.layout.waiting_gpus, choice.layout.split_engines, choice.memory.shortages


def _derived(section: Section, **values: Any) -> Section:
    """The values stay out of the stored job, which another cluster may then lay out anew."""
    copy = section.model_copy(update=values)
    copy.model_fields_set.intersection_update(section.model_fields_set)
    return copy
