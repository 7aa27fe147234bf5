"""`paceline eval` samples and scores rows. Only a checkpoint or a starting adapter needs a trainer."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from paceline.protocol.config.algorithms import GrpoSpec
from paceline.protocol.config.engines import CriticSpec, EngineSpec
from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.errors import BadInput
from paceline.services.cluster.connection import ray_cluster
from paceline.services.controller.evaluation.held_out import Evaluation, Evaluator
from paceline.services.controller.groups.faults import RestartBudget
from paceline.services.controller.groups.placement import lay_out, reserve
from paceline.services.controller.groups.roles import start_roles
from paceline.services.controller.groups.trainers import PolicyAndCritic
from paceline.services.controller.rollout.model_folder import ModelFolder
from paceline.services.controller.rollout.service import RolloutService, WeightProvider
from paceline.services.controller.rollout.update_group import WeightUpdateGroup
from paceline.services.controller.rollout_source import GroupGenerator
from paceline.services.controller.scoring.group_scorer import (
    GroupScorer,
)
from paceline.services.controller.scoring.reward_failures import TracebackLog
from paceline.services.plan.memory.budget import plan_memory
from paceline.services.plan.plan import Plan, make_plan
from paceline.services.run.changes import is_of_model
from paceline.services.run.checkpoints import MANIFEST
from paceline.services.run.export.contents import has_merged
from paceline.services.run.folder import RunFolder
from paceline.services.run.pins import revision_of, saved_at, with_kept_defaults, with_kept_exports
from paceline.workers.hf.files import KEPT_EXPORT


def plan_evaluation(job: JobSpec, checkpoint: Path | None) -> Plan:
    """Of the job, only what samples and scores is kept."""
    if not job.algorithm.is_online or not job.is_rewarded:
        raise BadInput(
            "eval needs a job with prompts and a reward; add overrides such as algorithm=grpo reward=exact"
        )
    group_size = max(2, job.eval.samples)
    bare = {
        "algorithm": GrpoSpec(group_size=group_size),
        "optimizer": OptimizerSpec(),
        "trainer": job.trainer.model_copy(update={"profile_step": None}),
        "reference": EngineSpec(),
        "critic": CriticSpec(),
        "prompts_per_step": max(1, 256 // group_size),
    }
    job = job.model_copy(update=bare)
    if checkpoint is None:
        return _plan_of_model(job)
    if not (checkpoint / MANIFEST).is_file():
        raise BadInput(
            f"{checkpoint} is no checkpoint, such as RUN/checkpoints/step-000050; for an export, set model="
        )
    saved = saved_at(checkpoint, job)
    job = with_kept_exports(with_kept_defaults(job, saved), saved, apply_changes=False)
    revisions = (
        revision_of(saved.model, job.model),
        revision_of(saved.adapter, job.lora.adapter if job.lora else None),
    )
    plan = make_plan(job, *revisions, trains=False)
    if not is_of_model(saved, plan):
        raise BadInput(f"{checkpoint} is of another 'model' or other 'lora' settings than this job's")
    return plan


def _plan_of_model(job: JobSpec) -> Plan:
    """An export holds the job's starting adapter already, and must not get it twice."""
    model, folder = Path(job.model).resolve(), RunFolder.of(job)
    is_kept = model.parent == folder.path.resolve() and re.fullmatch(f"model{KEPT_EXPORT}", model.name)
    if is_kept or model == folder.model.resolve():
        job = job.model_copy(update={"lora": None})
    plan = make_plan(job, trains=False)
    if plan.lora and plan.lora.adapter:
        if has_merged(plan.model.folder, plan.lora.adapter):
            raise BadInput(f"{job.model} is an export that holds lora.adapter already; set lora=null")
        plan.warnings.append(  # People rewrite a model's card.
            "lora.adapter is added to 'model'; if that is an export of this job, set lora=null"
        )
    return plan


def evaluate(plan: Plan, checkpoint: Path | None, say: Callable[[str], None]) -> Evaluation:
    with ray_cluster() as is_shared, plan.code.shared():
        return asyncio.run(_evaluate(plan, checkpoint, say, is_shared))


async def _evaluate(
    plan: Plan, checkpoint: Path | None, say: Callable[[str], None], is_shared: bool
) -> Evaluation:
    job = plan.job
    has_trainer = bool(checkpoint or (plan.lora and plan.lora.adapter))
    plan, layout = await lay_out(plan, say, is_shared=is_shared, has_trainer=has_trainer)
    logs = _new_log_folder(job)
    async with reserve(layout.bundles, job.timeouts.start, say) as reservation:
        memory = plan_memory(plan, layout, reservation.gpu_capacity, reservation.host_capacity)
        budget = RestartBudget(job.recovery)
        async with start_roles(
            plan, layout, memory, reservation, logs, budget, lambda *news: say(news[-1])
        ) as roles:
            if checkpoint:
                await PolicyAndCritic(plan, roles).load(checkpoint)
            weights: WeightProvider
            if has_trainer:
                weights = WeightUpdateGroup(plan, layout, memory, roles.trainer, roles.replicas)
            else:
                weights = ModelFolder(roles.replicas, plan.probe_ids, job.timeouts.start)
            rollout = RolloutService(roles.replicas, weights, is_deterministic=job.deterministic)
            generator = GroupGenerator(plan, roles, rollout, GroupScorer(plan, roles))
            await rollout.update_weights(0)
            evaluator = Evaluator(plan, generator.held_out_groups, roles.trainer, TracebackLog(logs))
            evaluation = await evaluator.evaluate(0)
    if errors := evaluation.reward_errors:
        say(f"{len(errors)} samples failed to score (see {logs}): {errors[0]}")
    return evaluation


def _new_log_folder(job: JobSpec) -> Path:
    """Several evaluations of one job may run at once."""
    (parent := RunFolder.of(job).logs / "eval").mkdir(parents=True, exist_ok=True)
    (folder := parent / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}").mkdir()
    return folder
