"""A job that leaves GPUs unused is told so, and one that does not fit is told which overrides would."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from pydantic import ValidationError

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput
from paceline.services.plan.limits.cluster import GIB, Cluster, count_gpus
from paceline.services.plan.memory.budget import DoesNotFit, host_bytes
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.search.layouts import GPU_COUNTS, Choice, Search

Changes = dict[str, Any]  # by dotted key; None unsets it
_MEMORY_KEYS = {"token_budget": None, "activation_checkpointing": "auto", "reshard_after_forward": None}


def plan_cluster(inputs: MemoryInputs, cluster: Cluster, recorded: Mapping[str, Any] | None = None) -> Choice:
    try:
        choice = Search(inputs, cluster).choose(recorded)
    except DoesNotFit as error:
        raise BadInput(f"{error}. {_advice(inputs, cluster)}{cluster.advice}") from None
    if inputs.job.gpus == "auto" and (taken := choice.layout.gpus) < cluster.offered_gpus:
        reason = "as its settings ask"
        if recorded and choice.job.layout_keys().items() <= recorded.items():
            reason = "as it did before"
        elif cluster.is_shared:
            reason = "the fewest that fit, as others may need the rest"
        choice.layout.warnings.append(
            f"the job takes {taken} of the {cluster.offered_gpus} GPUs, {reason}; 'gpus' sets their number"
        )
    return choice


def _advice(inputs: MemoryInputs, cluster: Cluster) -> str:
    job, most = inputs.job, GPU_COUNTS[-1]
    eased, options = _eased(job), []
    if found := _suggest(inputs, cluster, eased, _wanted_gpus(job, cluster)) or _suggest(
        inputs, cluster, eased
    ):
        return f"It would fit {count_gpus(found[0].layout.gpus)} with `{_overrides(found[1])}`"
    more = Cluster.of(most, job.pools, node_gpus=max(cluster.node_gpus, 8))
    if found := _suggest(inputs, replace(cluster, nodes=more.nodes), eased):
        options.append(f"{count_gpus(found[0].layout.gpus)} with `{_overrides(found[1])}`")
    if found := _suggest(inputs, cluster, eased | {f"{role}.cpu_offload": True for role in job.engines()}):
        slow, layout, memory = found[0]
        host = host_bytes(replace(inputs, job=slow), layout.precision, memory.offloading) / GIB
        means = f"{count_gpus(layout.gpus)} and {host:,.0f} GiB of host memory"
        options.append(f"{means}, more slowly, with `{_overrides(found[1])}`")
    if not options:
        return (
            f"No layout of up to {most} such GPUs fits; "
            "lower rollout.max_new_tokens, or take a smaller model or larger GPUs"
        )
    return f"It would fit {', or '.join(options)}"


def _wanted_gpus(job: JobSpec, cluster: Cluster) -> int | None:
    """None stands for the fewest that fit."""
    if isinstance(job.gpus, int):
        return min(job.gpus, cluster.gpus)
    return None if job.gpus == "auto" and cluster.is_shared else cluster.offered_gpus


def _eased(job: JobSpec) -> Changes:
    """These changes leave all that bears on memory to the planner."""
    automatic: Changes = {"placement": "auto", "trainer.idle_offload": "auto", "rollout.cache_gib": None}
    for role, spec in job.engines().items():
        automatic |= {f"{role}.{key}": value for key, value in _MEMORY_KEYS.items() if hasattr(spec, key)}
    changes = {key: value for key, value in automatic.items() if job.value_of(key) != value}
    return changes | dict.fromkeys(filter(job.is_set, job.layout_keys()))


def _suggest(
    inputs: MemoryInputs, cluster: Cluster, changes: Changes, count: int | None = None
) -> tuple[Choice, Changes] | None:
    """Take `count` GPUs or the fewest that fit, and keep the job's own settings that are not in the way."""
    if not (found := _fitting(inputs, replace(cluster, is_shared=True), changes | {"gpus": count or "auto"})):
        return None
    gpus = {"gpus": found.layout.gpus}
    for key in list(changes):
        fewer = {other: value for other, value in changes.items() if other != key}
        if trimmed := _fitting(inputs, cluster, fewer | gpus):
            found, changes = trimmed, fewer
    return found, gpus | changes


def _fitting(inputs: MemoryInputs, cluster: Cluster, changes: Changes) -> Choice | None:
    settings = inputs.job.model_dump()
    for key, value in changes.items():
        *sections, name = key.split(".")
        section = reduce(dict.__getitem__, sections, settings)
        section[name] = value
        if value is None:
            del section[name]
    try:
        return Search(replace(inputs, job=JobSpec.model_validate(settings)), cluster).choose()
    except (BadInput, ValidationError):
        return None


def _overrides(changes: Changes) -> str:
    """The command line takes the changes in this form."""
    words = {"None": "null", "True": "true"}
    return " ".join(f"{key}={words.get(str(value), value)}" for key, value in changes.items())
