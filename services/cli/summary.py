"""A job's plan, as `paceline check` prints it."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

import numpy as np
from rich.table import Column, Table

from paceline.protocol.config.engines import MAX_RANKS
from paceline.protocol.errors import BadInput
from paceline.services.cli.text import plain
from paceline.services.data.large_sets import LargePromptSet
from paceline.services.data.prompt_set import PromptSet
from paceline.services.plan.layout import device_of, make_layout
from paceline.services.plan.limits.cluster import GIB, H100_GIB, Cluster, this_machine
from paceline.services.plan.memory.budget import host_bytes, plan_memory
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.models import TITLES
from paceline.services.plan.plan import Plan
from paceline.services.plan.pretrained import Pretrained
from paceline.services.plan.rewards import trial_call
from paceline.services.plan.search.advice import plan_cluster
from paceline.services.plan.search.layouts import Choice
from paceline.services.run.folder import RunFolder
from paceline.services.run.resume import find_resume
from paceline.workers.runtime.hardware import free_host_bytes, inspect_gpus, visible_gpus

Lines = list[tuple[str, str]]
_ANY_ANSWER = "The answer is 42."


def plan_summary(plan: Plan, gpus: int | None = None, gpu_gib: float | None = None) -> Table:
    """Plans for a cluster if `gpus` or `gpu_gib` is given, and otherwise for this machine."""
    job, folder = plan.job, RunFolder.of(plan.job)
    rows, resume = len(plan.train.prompts), find_resume(folder, plan)
    machine, warnings = _on_cluster(plan, gpus, gpu_gib) if gpus or gpu_gib else _on_this_machine(plan)
    episode, episode_warnings = _trial_episode(plan, is_for_this_machine=not (gpus or gpu_gib))
    warnings = [*warnings, *episode_warnings]
    start = f"resumes after step {resume.position.step}" if resume.checkpoint else "starts at step 0"
    batch = f"{job.prompts_per_step} rows"
    if job.algorithm.is_online:
        batch = f"{job.prompts_per_step} prompts x {job.algorithm.samples_per_prompt} samples"
    epochs = f"{plan.steps * job.prompts_per_step / rows:.3g} over the training rows"
    if job.algorithm.refills:
        epochs += f", or up to {job.algorithm.refills + 1} times that with dynamic sampling"
    lines = [
        ("model", _describe(plan.model)),
        *((TITLES[role], _describe(other.pretrained)) for role, other in plan.others.items()),
        ("data", f"{rows:,} training and {len(plan.held_out.prompts):,} held-out rows"),
        *_source_lines(plan),
        ("duplicates", _describe_duplicates(plan)),
        ("prompt tokens" if job.algorithm.is_online else "row tokens", _describe_lengths(plan.train)),
        *(_prompt_lines(plan) if job.algorithm.is_online else _example_lines(plan)),
        *episode,
        ("steps", f"{plan.steps:,} of {job.algorithm.name}, {batch}"),
        ("learning rate", f"{job.optimizer.lr:g}, {job.optimizer.schedule}"),
        ("epochs", epochs),
        ("output", f"{folder.path} ({'finished' if resume.is_finished else start})"),
        *machine,
        *(("changed", change) for change in resume.changes),
        *(("warning", warning) for warning in (*plan.warnings, *warnings, *resume.damaged.values())),
    ]
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, text in lines:
        table.add_row(name, plain(text, "yellow" if name == "warning" else "", limit=600))
    return table


def _describe(model: Pretrained) -> str:
    size = f"{model.shape.parameters / 1e6:,.1f}M parameters, context {model.shape.context:,}"
    return f"{model.source.name} ({size})"


def _source_lines(plan: Plan) -> Lines:
    lines, job = [], plan.job
    for title, prompts in (("training source", plan.train), ("held-out source", plan.held_out)):
        for number, (name, rows, dropped) in enumerate(prompts.sources):
            text = f"{name}: {rows:,} rows"
            if dropped:
                text += f", {dropped:,} more dropped"
            if prompts.mixture:
                share = float(prompts.mixture.shares[number])
                passes = share * plan.steps * job.prompts_per_step / rows
                text += f", {share:.1%} of draws, {passes:.3g} epochs"
            lines.append((title, text))
    return lines


def _describe_duplicates(plan: Plan) -> str:
    what = "prompt" if plan.job.algorithm.is_online else "text"
    return f"{plan.train.duplicates:,} training rows repeat an earlier one's {what}"


def _describe_lengths(prompts: PromptSet) -> str:
    lengths, ranks = prompts.measured, (50, 90, 99)
    figures = np.percentile(lengths, ranks, method="inverted_cdf")
    text = ", ".join(f"p{rank} {figure:,.0f}" for rank, figure in zip(ranks, figures, strict=True))
    if len(lengths) < len(prompts.prompts):
        return f"{text}, in a sample of {len(lengths):,} rows"
    return f"{text}, max {max(lengths):,}"


def _at_most(plan: Plan) -> str:
    is_estimated = any(isinstance(prompts, LargePromptSet) for prompts in (plan.train, plan.held_out))
    return "at most " if is_estimated else ""


def _prompt_lines(plan: Plan) -> Lines:
    job, longest = plan.job, f"{_at_most(plan)}{plan.longest_prompt:,}"
    return [
        ("longest prompt", f"{longest} tokens, and up to {job.rollout.max_new_tokens:,} new ones"),
        ("first prompt", _readable(plan, plan.train.prompts[0].ids)),
        ("reward", ", ".join(f"{reward.name} x {reward.weight:g}" for reward in job.reward) or "none"),
        *_trial_lines(plan),
        *([("tools", ", ".join(job.rollout.tools))] if job.rollout.tools else []),
        *([("environment", job.rollout.environment)] if job.rollout.environment else []),
        *([("agent", job.rollout.agent.name)] if job.rollout.agent else []),
    ]


def _trial_lines(plan: Plan) -> Lines:
    """Scores the first row's own answer as a completion, which should score well."""
    row = plan.train.prompts[0].row
    completion = row.answer or _ANY_ANSWER
    ids = plan.model.tokenizer.encode(completion, add_special_tokens=False)
    scores = ", ".join(f"{name} {text}" for name, text in trial_call(plan.job, row, completion, ids))
    return [("trial call", f"{scores}, for the completion {completion!r:.80}")] if scores else []


def _trial_episode(plan: Plan, *, is_for_this_machine: bool) -> tuple[Lines, list[str]]:
    """Plays the first row. What fails here may work with a real model or on the cluster, so it only warns."""
    job, prompt = plan.job, plan.train.prompts[0]
    if not plan.observations or job.pools.episodes:
        return [], []
    from paceline.services.controller.rollout.episodes.scripted import trial_episode  # It imports Ray.

    reply = prompt.row.answer or _ANY_ANSWER
    episode = asyncio.run(trial_episode(job, plan.observations, plan.model.shape.vocabulary, prompt, reply))
    if episode.error and not episode.calls and job.rollout.agent and is_for_this_machine:
        trace = episode.failure.traceback if episode.failure else None
        raise BadInput(
            f"the trial episode failed before its first reply: {episode.error}\n{trace or ''}".rstrip()
        )
    branches = len({call.branch for call in episode.calls} - {None})
    text = f"turns {len(episode.calls)}, branches {branches}"
    if job.rollout.rewards_itself:
        text += f", reward {episode.own_reward().total}"
    warnings = [f"in the trial episode, {episode.error}"] if episode.error else []
    warnings += sorted(episode.warnings)
    return [("trial episode", f"{text}, for a model that always says {reply!r:.80}")], warnings


def _example_lines(plan: Plan) -> Lines:
    """Shows what is trained, as the model will see it."""
    decode, tokenized = plan.model.tokenizer.decode, plan.train.prompts[0].tokenized_examples[0]
    completions = (
        tokenized.completions if tokenized.trained is None else [tokenized.completions[0][tokenized.trained]]
    )
    names = ("its chosen", "its rejected") if len(completions) == 2 else ("its trained part",)
    return [
        ("longest row", f"{_at_most(plan)}{plan.longest_trained:,} tokens in a micro-batch"),
        ("first prompt", _readable(plan, tokenized.prompt)),
        *zip(names, map(decode, completions), strict=True),
    ]


def _readable(plan: Plan, ids: Iterable[int]) -> str:
    """An image's run of placeholder tokens is shown once, with its length."""
    decode, placeholders, parts = plan.model.tokenizer.decode, plan.model.shape.placeholders, []
    for is_placeholder, run in groupby(map(int, ids), placeholders.__contains__):
        own = list(run)
        parts.append(f"[{len(own):,} x {decode(own[:1])}]" if is_placeholder else decode(own))
    return "".join(parts)


def _on_cluster(plan: Plan, gpus: int | None, gpu_gib: float | None) -> tuple[Lines, list[str]]:
    if plan.job.device == "cpu":
        raise BadInput("--gpus and --gpu-gib have no effect on a job with device: cpu")
    if gpus is None and plan.job.gpus == "all":
        raise BadInput("with gpus: all, --gpus must say how many the cluster has")
    cluster = replace(
        Cluster.of(gpus or MAX_RANKS, plan.job.pools), gpu_bytes=int((gpu_gib or H100_GIB) * GIB)
    )
    if gpus is None:
        cluster = replace(cluster, offered_gpus=0, is_shared=True)
    choice = plan_cluster(MemoryInputs.of(plan), cluster, plan.layout_keys)
    unread = [("weights", "not read; check without --gpus and --gpu-gib to verify them")]
    return _lines("on the cluster", plan, choice, cluster.gpu_bytes) + unread, choice.layout.warnings


def _on_this_machine(plan: Plan) -> tuple[Lines, list[str]]:
    """A job may be meant for a cluster, so not fitting here is no error."""
    job, gpu_capacity = plan.job, None
    try:
        cluster = this_machine(job)
        if device_of(job, cluster.gpus > 0) == "cpu":
            shape = plan.model.shape
            layout = make_layout(
                job, cluster, architecture=shape.architecture, has_experts=bool(shape.experts)
            )
            memory = plan_memory(plan, layout, None, free_host_bytes())
        else:
            job, layout, _ = plan_cluster(MemoryInputs.of(plan), cluster, plan.layout_keys)
            free = inspect_gpus(visible_gpus()[: layout.gpus])
            gpu_capacity = free.gpu_bytes
            memory = plan_memory(replace(plan, job=job), layout, gpu_capacity, free.host_bytes)
    except BadInput as error:
        return [("on this machine", "it cannot run")], [
            f"on this machine, {error}; --gpus N checks it for a cluster"
        ]
    return _lines("on this machine", plan, Choice(job, layout, memory), gpu_capacity), layout.warnings


def _lines(where: str, plan: Plan, choice: Choice, gpu_capacity: int | None) -> Lines:
    job, layout, memory = choice
    lines = [(where, f"{layout.describe(job)}; {memory.describe()}")]
    if gpu_capacity is None:
        return [*lines, ("host memory", f"{memory.describe_cpu_bytes()} at its peak, by estimate")]
    for role, size in memory.gpu_bytes.items():
        lines.append((f"{role} memory", f"{size / GIB:.1f} GiB per GPU"))
    fullest = f"{memory.peak_bytes / GIB:.1f} of {gpu_capacity / GIB:.1f} GiB at its peak, by estimate"
    lines.append(("fullest GPU", fullest))
    if host := host_bytes(replace(MemoryInputs.of(plan), job=job), layout.precision, memory.offloading):
        lines.append(("host memory", f"{host / GIB:,.1f} GiB of offloaded state, over all nodes"))
    return lines
