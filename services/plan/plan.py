"""All that can be known of a job without a cluster. Whatever is wrong with it fails here, as `BadInput`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from paceline.protocol.config.algorithms import PpoSpec
from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.errors import BadInput, suggestion
from paceline.protocol.messages import DistillationSetup, LoraSetup, Row
from paceline.protocol.records import PinnedModel
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.chat.template import read_template
from paceline.services.data.media.processor import MultimodalProcessor
from paceline.services.data.media.warnings import multimodal_warnings
from paceline.services.data.prompt_set import Lengths, PromptSet
from paceline.services.data.rows.examples import joined
from paceline.services.data.tokenized_examples import ExampleEncoder, Overlong
from paceline.services.plan.data import JobRows, encode_job_rows, read_job_rows
from paceline.services.plan.episodes import check_episodes, tool_schemas
from paceline.services.plan.limits.feasibility import check_layouts
from paceline.services.plan.lora import resolve_lora
from paceline.services.plan.models import RoleModel, classifier_class, distillation_setup, open_others
from paceline.services.plan.pretrained import Pretrained, open_pretrained, policy_source
from paceline.services.plan.user_code import UserCode, read_code, with_users_files
from paceline.services.plan.vision import (
    check_encoder_is_frozen,
    check_roles_are_vlms,
    open_processor,
    with_engine_for_media,
)
from paceline.workers.algorithms.contract import check_contract

_PROBE_TEXT = "The river rose in spring, and by May it had covered 12 of the 30 fields along the old road."


@dataclass(frozen=True)
class Plan:
    job: JobSpec
    model: Pretrained
    chat: ChatFormat
    train: PromptSet
    held_out: PromptSet
    steps: int
    warnings: list[str]
    lora: LoraSetup | None = None
    others: dict[EngineRole, RoleModel] = field(default_factory=dict)  # roles that are no copy of the policy
    distillation: DistillationSetup | None = None
    observations: ObservationEncoder | None = None  # for episodes
    multimodal: MultimodalProcessor | None = None  # for a VLM
    eval_is_held_out: bool = True  # It is False if `data.eval` names a training source.
    code: UserCode = field(default_factory=UserCode)  # as it was when the job started
    datasets: dict[str, str] = field(default_factory=dict)  # Hub commits, by name and asked revision
    apply_changes: bool = False  # whether a resume may change what is learnt
    layout_keys: dict[str, Any] = field(default_factory=dict)  # the checkpoint's, until the job is laid out

    @property
    def trains_vision_encoder(self) -> bool:
        return self.job.vision.train_tower is not False

    @property
    def banned_ids(self) -> list[int]:
        """A sampled placeholder would have no picture behind it."""
        return list(self.model.shape.placeholders) if self.job.algorithm.is_online else []

    def model_of(self, role: EngineRole) -> RoleModel:
        return self.others.get(role) or RoleModel(self.model, self.lora if role == "trainer" else None)

    @property
    def longest_prompt(self) -> int:
        return max(self.train.longest, self.held_out.longest)

    @property
    def evaluated(self) -> PromptSet:
        """Only `paceline eval` takes the training rows where none are held out."""
        return self.held_out if self.held_out.prompts else self.train

    @property
    def longest_sampled(self) -> int:
        """No sample with its prompt is longer, in training or in evaluation."""
        job = self.job
        return max(
            self.train.longest + job.rollout.max_new_tokens, self.evaluated.longest + job.eval_new_tokens
        )

    @property
    def largest_visual(self) -> int:
        """It is counted in placeholders. A file of a dropped row may be larger than any prompt."""
        sizes = (each.features for each in (self.multimodal.met if self.multimodal else ()))
        return max((size for size in sizes if size <= self.longest_prompt), default=0)

    @cached_property
    def longest_trained(self) -> int:
        """No sample or pair takes more tokens of a micro-batch."""
        job = self.job
        if job.algorithm.is_online:
            # A teacher also reads held-out samples.
            sample = self.longest_sampled if job.teacher else self.train.longest + job.rollout.max_new_tokens
            return max(sample - 1, len(self.probe_ids))
        longest = Lengths.greatest([self.train.lengths, self.held_out.lengths])
        if job.algorithm.row_kind == "labelled":  # KTO's baseline gives each prompt another row's completion.
            return min(longest.prompt + longest.completion, job.data.max_tokens or self.model.shape.context)
        if job.algorithm.row_kind == "pair" and not job.trainer.share_prompts:
            return longest.sequence
        return longest.packed

    @property
    def probe_ids(self) -> list[int]:
        """Ordinary text has the least bfloat16 noise. It is no longer than a sample can be."""
        ids = self.model.tokenizer(_PROBE_TEXT)["input_ids"]
        return ids[: max(2, min(self.train.longest + self.job.rollout.max_new_tokens - 1, 32))]

    @property
    def critic_warmup(self) -> int:
        return self.job.algorithm.critic_warmup if isinstance(self.job.algorithm, PpoSpec) else 0


def make_plan(
    job: JobSpec,
    revision: str | None = None,
    adapter_revision: str | None = None,
    *,
    with_weights: bool = True,
    pins: Mapping[str, PinnedModel] | None = None,
    trains: bool = True,
) -> Plan:
    """The cheap checks come first. A plan without weights can be described, but not run."""
    code = read_code(job := with_users_files(job))
    check_contract(job.algorithm)
    if job.rollout.has_episodes:  # They are conversations.
        job = _with_chat(job, True)
    tools = tool_schemas(job)
    rows = read_job_rows(job, trains=trains)
    _check_columns(job, rows)

    source, scalar_head = policy_source(job, revision), job.algorithm.trains_scalar_head
    model = open_pretrained(source, with_weights=with_weights, scalar_head=scalar_head)
    others = open_others(job, model, pins or {}, with_weights=with_weights)
    check_layouts(job, model.shape, {role: other.pretrained.shape for role, other in others.items()})
    multimodal = open_processor(job, model)
    if multimodal and (rows.train.has_media or rows.held_out.has_media):
        check_roles_are_vlms(job, model, others)
    lora = lora_setup(job, model, adapter_revision)
    distillation = distillation_setup(job, model, others["reference"].pretrained) if job.teacher else None

    chat = open_chat(job, model, multimodal)
    if not chat.template.source and (rows.train.implies_chat or rows.held_out.implies_chat):
        job = _with_chat(job, False)
        rows = read_job_rows(job, trains=trains)
    observations = None
    if job.rollout.has_episodes:
        observations = ObservationEncoder(chat, tools, has_environment=job.rollout.rewards_itself)
    readers = [model, *(other.pretrained for role, other in others.items() if role != "reward_model")]
    train, held_out, warnings = encode_job_rows(
        job, rows, chat, min(reader.shape.context for reader in readers), tools or None, multimodal
    )
    if multimodal:
        job, notes = with_engine_for_media(job, multimodal)
        warnings += notes
    train.shuffles = job.data.shuffle
    steps = job.steps or math.ceil((job.data.epochs or 1) * len(train.prompts) / job.prompts_per_step)
    plan = Plan(
        job,
        model,
        chat,
        train,
        held_out,
        steps,
        warnings,
        lora,
        others,
        distillation,
        observations,
        multimodal,
        rows.is_held_out,
        code,
    )
    _check_sizes(plan)
    warnings += [
        *_check_chat(plan),
        *_check_reward_model(plan, rows),
        *multimodal_warnings(job, rows.checked, multimodal),
        *_classifier_warnings(model),
        *_dropout_warnings(job),
        *_top_p_warnings(job, model.shape.vocabulary),
    ]
    return plan


def lora_setup(job: JobSpec, model: Pretrained, adapter_revision: str | None) -> LoraSetup | None:
    if job.lora is None:
        return None
    in_full = list(job.lora.train_in_full or ())
    if job.vision.train_tower:
        in_full += model.shape.vision_encoder
    changes: dict[str, object] = {"train_in_full": in_full}
    if job.algorithm.is_online and job.lora.dropout is None:
        changes["dropout"] = 0.0  # A starting adapter's dropout would be noise in the probability ratio.
    lora = resolve_lora(job.lora.model_copy(update=changes), model.shape, adapter_revision)
    check_encoder_is_frozen(job, lora, model.shape.vision_encoder)
    return lora


def _with_chat(job: JobSpec, chat: bool) -> JobSpec:
    return job.model_copy(update={"data": job.data.model_copy(update={"chat": chat})})


def open_chat(job: JobSpec, model: Pretrained, multimodal: MultimodalProcessor | None) -> ChatFormat:
    processor = multimodal.processor if multimodal else None
    if job.chat_template:
        source = read_template(Path(job.chat_template))
        for holder in filter(None, (model.tokenizer, processor)):  # The export saves it with these.
            holder.chat_template = source
        # transformers would parse replies by the response template of the one that is replaced.
        model.tokenizer.response_template = None
    return ChatFormat(
        model.tokenizer,
        model.stop_ids,
        job.data.chat_options,
        processor=processor,
        stop_strings=job.rollout.stop,
    )


def _check_chat(plan: Plan) -> Iterator[str]:
    job = plan.job
    if not _has_only_text(plan.train):
        if not job.algorithm.trains_scalar_head:
            plan.chat.check_turn_end()
        if job.is_rewarded:
            plan.chat.parser.check_reasoning()
    elif any(source.system for source in job.data.sources()):
        raise BadInput("data.system has no effect on prompts that are plain text; it needs a chat template")
    elif job.data.chat_options:
        raise BadInput("data.chat_options has no effect on prompts that are plain text; set data.chat: true")
    elif job.chat_template:
        yield "the prompts are plain text, so chat_template only goes into the export; see data.chat"


def _has_only_text(rows: PromptSet) -> bool:
    """The first row of each source decides."""
    firsts = accumulate((source.rows for source in rows.sources[:-1]), initial=0)
    return all(rows.prompts[min(row, len(rows.prompts) - 1)].row.is_raw_text for row in firsts)


def _check_sizes(plan: Plan) -> None:
    job = plan.job
    longest = plan.longest_trained
    if job.algorithm.row_kind == "pair":  # One that no row can hold is trained in two passes.
        longest = max(plan.train.lengths.sequence, plan.held_out.lengths.sequence)
    for role, engine in job.engines().items():
        if role != "reward_model" and (engine.token_budget or math.inf) < longest:
            raise BadInput(
                f"{role}.token_budget: {engine.token_budget} cannot hold the longest sample, "
                f"which may take {longest} tokens"
            )
    if (policy_steps := plan.steps - plan.critic_warmup) < 1:
        raise BadInput(
            f"algorithm.critic_warmup: {plan.critic_warmup} takes all of the job's {plan.steps} steps"
        )
    steps = {
        "optimizer.warmup_steps": (job.optimizer.warmup_steps, policy_steps),
        "critic.optimizer.warmup_steps": (job.critic.optimizer.warmup_steps, plan.steps),
        "trainer.profile_step": (job.trainer.profile_step, plan.steps),
    }
    for key, (step, most) in steps.items():
        if (step or 0) > most:
            raise BadInput(f"{key}: {step} exceeds the job's {most} steps")
    if (job.trainer.profile_step or math.inf) <= plan.critic_warmup:
        raise BadInput("trainer.profile_step lies within algorithm.critic_warmup, where the policy rests")


def _check_columns(job: JobSpec, rows: JobRows) -> None:
    check_episodes(job, rows.checked)
    where, row = rows.train[0]
    for name in job.show_columns:
        if name not in row.column_names():
            raise BadInput(
                f"show_columns: {where} has no column '{name}'; {suggestion(name, row.column_names())}"
            )


def _check_reward_model(plan: Plan, rows: JobRows) -> list[str]:
    if not (judge := plan.others.get("reward_model")):
        return []
    context, checked = judge.pretrained.shape.context, rows.checked
    encoder = ExampleEncoder(chat := ChatFormat(judge.pretrained.tokenizer), context)
    if plan.observations and plan.observations.tools:
        chat.template.check_tool_use("the reward model")

    def fits(where: str, row: Row) -> bool:
        try:
            example = joined(row.prompt, ["."], chat=row.chat or plan.job.rollout.has_episodes)
            (ids,) = encoder.sequences(example, f"the reward model, on {where}")
        except Overlong:
            return False
        return len(ids) <= context

    too_long = [where for where, row in checked if not fits(where, row)]
    problem = f"of {len(checked):,} prompts leave no room in the reward model's context of {context:,} tokens"
    if len(too_long) == len(checked):
        raise BadInput(f"all {problem}")
    return [f"{len(too_long):,} {problem}, first at {where}" for where in too_long[:1]]


def _top_p_warnings(job: JobSpec, vocabulary: int) -> Iterator[str]:
    """One rare token's nucleus may hold most of the vocabulary, so refusing it would end sound runs."""
    if job.rollout.top_k is None and 0 < (most := job.rollout.kept_tokens) < vocabulary:
        yield (
            f"rollout.top_p is taken among the {most:,} likeliest tokens, the most that the trainer scores; "
            f"set rollout.top_k to {most} or less to say so"
        )


def _classifier_warnings(model: Pretrained) -> Iterator[str]:
    if model.shape.scalar_head and not classifier_class(model):
        yield (
            f"transformers has no sequence classifier for a '{model.shape.architecture}' model, "
            "so only Paceline can load the export, as another job's reward"
        )


def _dropout_warnings(job: JobSpec) -> Iterator[str]:
    if job.algorithm.is_online and job.lora and job.lora.dropout:
        yield "lora.dropout is noise in the trainer's log-probs: it raises logprob_gap, and may be clipped"
