"""The plan, the layout and the memory budget become the message that starts each engine."""

from pathlib import Path

from paceline.protocol.config.engines import EngineSpec, LearnerSpec
from paceline.protocol.config.job import EngineRole
from paceline.protocol.messages import (
    DistillationSetup,
    EngineSetup,
    Message,
    RolloutSetup,
    TrainerSetup,
)
from paceline.services.plan.layout import Layout, compiles, pauses_rollout
from paceline.services.plan.memory.budget import MemoryPlan
from paceline.services.plan.plan import Plan
from paceline.services.run.folder import RunFolder


def role_setup(plan: Plan, layout: Layout, memory: MemoryPlan, role: EngineRole) -> Message:
    job, spec = plan.job, plan.job.engines()[role]
    engine = engine_setup(plan, layout, spec, memory.budget_of(role), role)
    if not isinstance(spec, LearnerSpec):
        return engine
    own = {
        "checkpointing": memory.checkpointing if role == "trainer" else memory.critic_checkpointing,
        "reshard_after_forward": spec.reshard_after_forward,
    }
    return TrainerSetup(
        engine=engine.model_copy(update=own),
        algorithm=job.algorithm,
        optimizer=job.optimizer if role == "trainer" else job.critic.optimizer,
        max_new_tokens=job.rollout.max_new_tokens,
        offloads_optimizer=role == "trainer" and memory.offload,
    )


def engine_setup(
    plan: Plan, layout: Layout, spec: EngineSpec, token_budget: int, role: EngineRole = "reference"
) -> EngineSetup:
    on_gpu, model = layout.device == "cuda", plan.model_of(role)
    return EngineSetup(
        model=model.pretrained.source,
        parallel=spec.parallel,
        device=layout.device,
        precision=layout.precision,
        token_budget=token_budget,
        stretches_budget=role == "reward_model",
        temperature=plan.job.rollout.temperature,
        share_prompts=spec.share_prompts,
        compile=compiles(spec, model.pretrained.shape, layout.device),
        cpu_offload=spec.cpu_offload,
        lora=model.lora,
        scalar_head=model.pretrained.shape.scalar_head,
        distillation=None if role == "reward_model" else _distillation_setup(plan),
        trains_vision_encoder=plan.trains_vision_encoder,
        banned_ids=[] if role == "reward_model" else plan.banned_ids,
        replays_routes=layout.replays_routes and role == "trainer",
        seed=plan.job.seed,
        kernels="triton" if on_gpu and spec.kernels == "auto" else "torch",
        deterministic=plan.job.deterministic,
    )


def _distillation_setup(plan: Plan) -> DistillationSetup | None:
    return (
        plan.distillation.model_copy(update={"folder": teacher_folder(plan)}) if plan.distillation else None
    )


def teacher_folder(plan: Plan) -> Path:
    return RunFolder.of(plan.job).path / ".teacher"


def rollout_setup(plan: Plan, layout: Layout, memory: MemoryPlan) -> RolloutSetup:
    return RolloutSetup(
        model=plan.model.source,
        engine=layout.rollout_engine,
        device=layout.device,
        precision=layout.precision,
        tensor=plan.job.rollout.tensor,
        max_length=memory.max_length,
        max_sequences=memory.max_sequences,
        cache_bytes=memory.cache_bytes,
        can_sleep=memory.sleep,
        pauses=pauses_rollout(plan.job, layout),
        stop_ids=plan.chat.stop_ids,
        stop_strings=plan.job.rollout.stop,
        banned_ids=plan.banned_ids,
        largest_visual=plan.largest_visual,
        returns_sampling_masks=plan.job.rollout.kept_tokens > 0,
        returns_routes=layout.replays_routes,
        vllm=plan.job.rollout.vllm,
    )
